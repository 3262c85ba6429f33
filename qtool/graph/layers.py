"""The weights and layers of a normalised graph, seen in one way whatever their operator."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.graph.operators import Channels, Operator, operator_of
from qtool.graph.query import (
    attribute,
    channel_vector,
    constant,
    input_at,
    is_constant,
    operand,
    other_input,
    rank,
    sole_consumer,
    weight_of,
)
from qtool.signature import Array

_FILTER_AXES = "goit"


class Slot(NamedTuple):
    """A node's input, by names that a copy of the model shares."""

    node: str
    input: int


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant factor of a node.

    Its `filters` have the axes (group, output in the group, input in the group, kernel tap).
    """

    node: ir.Node
    index: int
    tensor: ir.TensorProtocol

    @cached_property
    def name(self) -> str:
        """The node's name, even after a writer has passed it on to another node."""
        return str(self.node.name)

    @property
    def slot(self) -> Slot:
        return Slot(self.name, self.index)

    @property
    def value(self) -> ir.Value:
        return operand(self.node, self.index)

    @cached_property
    def operator(self) -> Operator:
        return operator_of(self.node)

    @cached_property
    def axes(self) -> str:
        """A letter for each stored axis, as in `Operator.weights`."""
        pattern, turn = self.operator.weights[self.index], self.operator.transposed_by
        repeats = len(self.tensor.shape) - len(pattern) + 2
        letters = re.sub(r"(.)\*", lambda found: found[1] * repeats, pattern)
        return letters[::-1] if turn and attribute(self.node, turn, 0) else letters

    @property
    def output_axis(self) -> int:
        return self.axes.rindex("o")

    @cached_property
    def filter_shape(self) -> tuple[int, ...]:
        split = self._split_axes
        return tuple(math.prod(n for axis, n in split if axis == x) for x in _FILTER_AXES)

    @property
    def inputs(self) -> int:
        return self.filter_shape[0] * self.filter_shape[2]

    @property
    def outputs(self) -> int:
        return self.filter_shape[0] * self.filter_shape[1]

    def filters(self) -> Array:
        return self.as_filters(self.tensor.numpy())

    def as_filters(self, stored: Array) -> Array:
        split = stored.reshape([size for _, size in self._split_axes])
        return split.transpose(self._order).reshape(self.filter_shape)

    def as_stored(self, filters: Array) -> Array:
        """The inverse of `as_filters`."""
        split = filters.reshape([self._split_axes[axis][1] for axis in self._order])
        return split.transpose(np.argsort(self._order)).reshape(self.tensor.shape.numpy())

    def along_outputs(self, vector: Array) -> Array:
        """A number for each output, shaped to broadcast against the stored weight."""
        sizes = zip(self.axes, self.tensor.shape.numpy(), strict=True)
        return vector.reshape([size if axis == "o" else 1 for axis, size in sizes])

    @cached_property
    def _split_axes(self) -> list[tuple[str, int]]:
        """The stored axes, with the groups split off the first."""
        groups, (first, *others) = attribute(self.node, "group", 1), self.tensor.shape.numpy()
        return list(zip("g" + self.axes, (groups, first // groups, *others), strict=True))

    @cached_property
    def _order(self) -> list[int]:
        places = [_FILTER_AXES.index(axis) for axis, _ in self._split_axes]
        return sorted(range(len(places)), key=places.__getitem__)


@dataclass(frozen=True, eq=False)
class Layer(Weight):
    """A weight that multiplies its node's first input, as in Conv, Gemm and MatMul."""

    bias_add: ir.Node | None = None
    """For an operator with no bias input, the Add that follows it."""

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def output(self) -> ir.Value:
        return (self.bias_add or self.node).outputs[0]

    @property
    def reads_rows(self) -> bool:
        """Each result comes from one row of channels, and not from a padded window."""
        return self.operator.channels is Channels.LAST

    @property
    def channel_axis(self) -> int:
        """Where the input and the output keep their channels, counted from the end."""
        return -1 if self.reads_rows else 1 - len(self.tensor.shape)

    @property
    def has_output_channels(self) -> bool:
        """False for a stack of matrices, whose outputs can have no scale or bias of their own."""
        return self.axes.count("o") == 1

    @property
    def is_padded(self) -> bool:
        is_same = attribute(self.node, "auto_pad", "NOTSET").startswith("SAME")
        return is_same or any(attribute(self.node, "pads", ()))

    @property
    def takes_correction(self) -> bool:
        """Whether every result meets all of its channel's weights, and a bias."""
        return self.has_output_channels and not self.operator.scatters

    def bias(self) -> Array | None:
        values = self.bias_add.inputs if self.bias_add else [_bias_input(self.node)]
        found = next((constant(value) for value in values if is_constant(value)), None)
        return None if found is None else np.broadcast_to(found.ravel(), self.outputs)


def find_layers(model: ir.Model) -> list[Layer]:
    return list(filter(None, map(_as_layer, _weights(model))))


def find_other_weights(model: ir.Model) -> list[Weight]:
    """Those that no integer operator can multiply, as in embedding tables and recurrent cells."""
    # A scale for each output must broadcast, which it cannot where groups share an axis.
    weights = (w for w in _weights(model) if not w.output_axis or w.filter_shape[0] == 1)
    return [weight for weight in weights if _as_layer(weight) is None]


def _weights(model: ir.Model) -> Iterator[Weight]:
    for node in model.graph.all_nodes():
        operator, groups = operator_of(node), attribute(node, "group", 1)
        for index in operator.weights if operator.applies(node) else ():
            tensor = weight_of(node, index)
            if tensor is None or groups < 1 or tensor.shape.numpy()[0] % groups:
                continue
            if len((weight := Weight(node, index, tensor)).axes) == len(tensor.shape):
                yield weight


def _bias_input(node: ir.Node) -> ir.Value | None:
    index = operator_of(node).bias
    return None if index is None else input_at(node, index)


def _as_layer(weight: Weight) -> Layer | None:
    node, layer = weight.node, Layer(weight.node, weight.index, weight.tensor)
    if not weight.operator.is_layer or is_constant(node.inputs[0]):
        return None
    if (bias := _bias_input(node)) is not None:
        is_vector = bias.const_value is not None and bias.const_value.shape == (layer.outputs,)
        return layer if is_vector else None
    add = sole_consumer(node.outputs[0], "Add")
    if add is None or layer.operator.bias is not None or not layer.has_output_channels:
        return layer
    addend = other_input(add, node.outputs[0])
    is_bias = channel_vector(addend, layer.outputs, -1, rank(layer.input) or 1) is not None
    return Layer(node, weight.index, weight.tensor, add) if is_bias else layer
