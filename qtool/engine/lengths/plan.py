"""Lowering a region once, for one text of any length up to a capacity."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from qtool.engine.fusion import fuse
from qtool.engine.graph import Graph, Node
from qtool.engine.lengths.prefixes import ATTENTIONS, prefix_axes
from qtool.engine.lower import lower_nodes
from qtool.engine.region import Region
from qtool.engine.stage import SessionContext
from qtool.engine.steps import Builder, Lowered
from qtool.engine.view import Value, View
from qtool.graph.limits import OverLimit
from qtool.signature import Array

# Just under the usual sizes of a table of positions. Being prime, they tell the axes of tokens
# from all others.
_CAPACITIES = (509, 251, 127, 61, 31)
_SHORT_PROBES = (3, 8)


@dataclass(frozen=True)
class LengthPlan:
    capacity: int
    lowered: Lowered
    rest: Region | None
    """What cannot be done so, such as a mean over the tokens. It is lowered for each length."""
    passed: list[str]
    """The tensors that only `rest` needs."""

    @cached_property
    def output_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in self.lowered.outputs.values())


def plan_lengths(
    graph: Graph, like: Mapping[str, Array], context: SessionContext
) -> LengthPlan | None:
    """`like` gives the inputs' types, and their sizes after the axis of tokens."""

    def lower(tokens: int, nodes: list[Node]) -> tuple[Lowered, dict[str, Value]]:
        builder = Builder(context.backend, graph.opset)
        values: dict[str, Value] = {name: graph.array(name) for name in graph.constants}
        for name in graph.inputs:
            view = builder.new((1, tokens, *like[name].shape[2:]), like[name].dtype)
            values[name] = builder.lowered.inputs[name] = view
        lower_nodes(builder, nodes, values)
        return builder.lowered, values

    for capacity in _CAPACITIES:
        with suppress(IndexError, ValueError, OverLimit):
            probes = {capacity: lower(capacity, graph.nodes)}
            probes |= {tokens: lower(tokens, graph.nodes) for tokens in _SHORT_PROBES}
            break
    else:
        return None
    axes, others = prefix_axes(graph, {tokens: values for tokens, (_, values) in probes.items()})
    late = _needed_by(graph, graph.outputs, axes)
    if any(node.op in ATTENTIONS for node in others):
        return None
    lowered, values = probes[capacity]
    made = {name for node in late for name in node.outputs}
    reads = [name for node in late for name in node.reads if name in axes]
    passed = [name for name in dict.fromkeys(reads) if name not in (*graph.inputs, *graph.outputs)]
    if others:  # their work must not be counted twice
        early = _needed_by(graph, [name for name in (*graph.outputs, *passed) if name in axes], ())
        if not set(early).isdisjoint(others):
            return None
        lowered, values = lower(capacity, early)
    lowered.outputs = {name: values[name] for name in (*graph.outputs, *passed) if name in axes}
    fuse(lowered)
    operands = [x for s in lowered.steps for x in (*s.inputs.values(), *s.outputs.values())]
    if any(size % capacity == 0 and size > capacity for x in operands for size in x.shape):
        return None
    if any(capacity in x.shape for x in probes[_SHORT_PROBES[0]][1].values()):
        return None
    # NumPy's sums depend on the layout, which must therefore be the one that `rest` assumes.
    if not all(_is_in_order(values[name]) for name in reads):
        return None
    results = [name for name in graph.outputs if name in made]
    rest = Region(graph, late, results, context) if late else None
    return LengthPlan(capacity, lowered, rest, passed)


def _is_in_order(x: Value) -> bool:
    return isinstance(x, View) and x.memory_order == tuple(range(x.ndim))


def _needed_by(graph: Graph, wanted: list[str], given: Container[str]) -> list[Node]:
    needed, nodes = set(wanted), []
    for node in reversed(graph.nodes):
        if any(name in needed and name not in given for name in node.outputs if name):
            needed.update(node.reads)
            nodes.append(node)
    return nodes[::-1]
