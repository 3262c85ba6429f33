"""A region of a text model, which serves a new length without being lowered again."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qtool.engine.coverage import KnownWork, LayerWork
from qtool.engine.graph import Graph, Node
from qtool.engine.lengths.bound import Bound
from qtool.engine.lengths.plan import LengthPlan, plan_lengths
from qtool.engine.lengths.prefixes import ATTENTIONS
from qtool.engine.ops.float_layers import FLOAT_LAYERS
from qtool.engine.region import Region, needed_values
from qtool.engine.stage import SessionContext, Timing

# After this many calls in a row a length gets a plan of its own, which saves a little on each call.
_CALLS_BEFORE_OWN_PLAN = 100
# Such a plan writes large outputs straight to the caller, which pays from the second call.
_LARGE_OUTPUT_BYTES = 1 << 22


def takes_any_length(graph: Graph, nodes: Sequence[Node]) -> bool:
    """Whether these nodes attend, and read only inputs of the model whose second axis is open."""
    ops = {node.op for node in nodes}
    if ops.isdisjoint(ATTENTIONS) or not ops.isdisjoint(("qtool:Conv", *FLOAT_LAYERS)):
        return False
    made = {name for node in nodes for name in node.outputs}
    reads = {n for node in nodes for n in node.reads if n not in made and n not in graph.constants}
    shapes = [graph.declared[name].shape or () if name in graph.fixed else () for name in reads]
    if not reads or not reads.isdisjoint(needed_values(nodes)):
        return False
    return all(
        len(shape) > 1
        and not isinstance(shape[1], int)
        and all(isinstance(size, int) for size in shape[2:])
        for shape in shapes
    )


class _Work(NamedTuple):
    at_capacity: KnownWork
    capacity: int
    tokens: int

    @property
    def layers(self) -> Iterator[LayerWork]:
        for layer in self.at_capacity.layers:
            macs, times = layer.macs, 1
            while macs and macs % self.capacity == 0:
                macs, times = macs // self.capacity, times * self.tokens
            yield layer._replace(macs=macs * times)


class AnyLengthRegion:
    """Serves one text at a time. Batches and very long texts are lowered for their own shape."""

    def __init__(
        self, graph: Graph, nodes: Sequence[Node], outputs: Sequence[str], context: SessionContext
    ) -> None:
        made = {name for node in nodes for name in node.outputs}
        reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        self._graph = Graph([n for n in reads if n not in graph.constants], outputs, graph.opsets)
        self._graph.constants = {n: graph.array(n) for n in reads if n in graph.constants}
        self._graph.nodes = [Node(n.op, n.inputs, n.outputs, n.attrs, n.name) for n in nodes]
        self._context, self._exact = context, Region(self._graph, nodes, outputs, context)
        self._plans: list[LengthPlan | None] = []  # empty until the first text comes
        self._idle: list[Bound] = []
        self._streak = 0, 0

    def run(self, values: dict[str, Any], timings: list[Timing] | None) -> None:
        starts = {values[name].shape[:2] for name in self._graph.inputs}
        (batch, tokens), (last, calls) = max(starts), self._streak
        self._streak = tokens, calls + 1 if tokens == last else 1
        is_new = self._streak[1] <= _CALLS_BEFORE_OWN_PLAN and timings is None
        if not (is_new and len(starts) == batch == 1 and tokens > 1):
            return self._exact.run(values, timings)
        if not self._plans:
            self._plans.append(plan_lengths(self._graph, values, self._context))
        plan = self._plans[0]
        if plan is None or tokens > plan.capacity:
            return self._exact.run(values, timings)
        if tokens == last and tokens * plan.output_bytes > _LARGE_OUTPUT_BYTES * plan.capacity:
            return self._exact.run(values, timings)
        try:
            bound = self._idle.pop()
        except IndexError:
            bound = Bound(plan, self._context.backend)
        try:
            bound.run(values, tokens)
        finally:
            self._idle.append(bound)
        self._context.counter.count(_Work(plan.lowered.work, plan.capacity, tokens))
        if plan.rest:
            plan.rest.run(values, None)
        for name in plan.passed:
            del values[name]
