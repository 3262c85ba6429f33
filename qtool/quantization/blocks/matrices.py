"""The weights that can be held in blocks, with all the nodes that use each."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qtool.graph.flow import reached
from qtool.graph.layers import Layer, Weight
from qtool.quantization.context import PlanningContext
from qtool.quantization.other_weights import is_table, why_float
from qtool.quantization.selection import is_safe_to_square
from qtool.signature import Array

LEAST_WIDTH = 32


@dataclass(eq=False)
class Matrix:
    """One set of values, which gets one set of codes. A tied table is a layer's and a lookup's."""

    users: list[Weight] = field(default_factory=list)

    @property
    def main(self) -> Weight:
        return self.users[0]

    @property
    def layers(self) -> list[Layer]:
        return [user for user in self.users if isinstance(user, Layer)]

    @property
    def tables(self) -> list[Weight]:
        return [user for user in self.users if not isinstance(user, Layer)]

    def rows(self) -> Array:
        """[outputs, inputs]"""
        return self.main.filters()[0, :, :, 0]


class Twins:
    """Finds a weight again by its values, since exporters write shared ones twice."""

    def __init__(self, weights: Iterable[Weight] = ()) -> None:
        self._known: dict[object, list[Weight]] = {}
        for weight in weights:
            self.add(weight)

    def add(self, weight: Weight) -> None:
        self._known.setdefault(_sample_of(weight), []).append(weight)

    def of(self, weight: Weight) -> Iterator[Weight]:
        for other in self._known.get(_sample_of(weight), ()):
            is_same = other.tensor is weight.tensor and other.axes == weight.axes
            if is_same or np.array_equal(other.filters(), weight.filters()):
                yield other


def _sample_of(weight: Weight) -> object:
    return weight.filter_shape, weight.filters()[0, -1, :64].tobytes()


def find_matrices(context: PlanningContext, excluded: Collection[ir.Node]) -> list[Matrix]:
    layers = [x for x in context.layers if x.reads_rows and x.has_output_channels]
    tables = [x for x, why in why_float(context, {}).items() if is_table(x) and not why]
    twins, by_main = Twins(), dict[Weight, Matrix]()
    for weight in (*layers, *tables):
        if weight.node in excluded or weight.inputs < LEAST_WIDTH:
            continue
        if twin := next(twins.of(weight), None):
            by_main[twin].users.append(weight)
        elif is_safe_to_square(weight.tensor.numpy()):
            twins.add(weight)
            by_main[weight] = Matrix([weight])
    return list(by_main.values())


def sharing_inputs(matrices: list[Matrix]) -> list[list[Matrix]]:
    """Those of a group read the same tensor, so they rescale it in the same way."""
    readers: dict[ir.Value, list[Matrix]] = {}
    for matrix in matrices:
        for layer in matrix.layers:
            readers.setdefault(layer.input, []).append(matrix)
    groups, done = [], set[Matrix]()
    for matrix in (matrix for matrix in matrices if matrix not in done):
        inputs = reached(
            (layer.input for layer in matrix.layers),
            lambda value: (layer.input for other in readers[value] for layer in other.layers),
        )
        members = {matrix, *(other for value in inputs for other in readers[value])}
        groups.append([each for each in matrices if each in members])
        done |= members
    return groups
