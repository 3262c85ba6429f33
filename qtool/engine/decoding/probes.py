"""Lowering a decoder at a few lengths, without running it, to see its shapes and its masks."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtool.engine.decoding.interface import MASK, NotFusable
from qtool.engine.graph import Graph
from qtool.engine.lower import lower_nodes
from qtool.engine.steps import Builder
from qtool.engine.view import Value
from qtool.kernels import Backend
from qtool.signature import TensorSpec

# A mask is checked for a text of this many tokens. Its arrays then take about 10 MB.
_LONGEST_TEXT = 1 << 15
_SHORTEST_TEXT = 16


class Probe(NamedTuple):
    tokens: int
    past: int
    values: dict[str, Value]
    """Every tensor. It is an array if it follows from the lengths alone."""


def is_known_as(found: Value, expected: Value) -> bool:
    if not isinstance(found, np.ndarray) or not isinstance(expected, np.ndarray):
        return False
    return np.array_equal(found, expected)


def constants_of(graph: Graph) -> dict[str, Value]:
    return {name: graph.array(name) for name in graph.constants}


def probe_lengths(graph: Graph, inputs: Mapping[str, TensorSpec], backend: Backend) -> list[Probe]:
    """The last has the longest text: a mask that is cut from a table has a limit of its own."""
    constants = constants_of(graph)

    def probe(tokens: int, past: int) -> Probe:
        builder, values = Builder(backend, graph.opset), dict(constants)
        for name in inputs:
            if not graph.readers(name) and len(inputs[name].shape or ()) == 4:
                continue  # a cache that only a fused operator read, whose sizes may be open
            values[name] = _stand_in(builder, inputs[name], tokens, past)
        lower_nodes(builder, graph.nodes, values)
        return Probe(tokens, past, values)

    probes, length = [probe(3, 4), probe(5, 0)], _LONGEST_TEXT
    while length >= _SHORTEST_TEXT:
        try:
            return [*probes, probe(2, length - 2)]
        except (IndexError, ValueError):
            length //= 2
    raise NotFusable("it takes only short texts")


def _stand_in(builder: Builder, spec: TensorSpec, tokens: int, past: int) -> Value:
    if spec.name == MASK:
        return np.ones((1, past + tokens), spec.dtype)
    if len(shape := spec.shape or ()) != 4:
        return builder.new((1, tokens), np.dtype(spec.dtype))
    if not isinstance(shape[1], int) or not isinstance(shape[3], int):
        raise NotFusable(f"the sizes of {spec} are open")
    return builder.new((1, shape[1], past, shape[3]), np.float32)
