"""A run of nodes on qtool's kernels, lowered and bound once for each set of input shapes."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from qtool.engine.bands import cut_into_bands
from qtool.engine.binding import bind_step
from qtool.engine.formulas import join_formulas
from qtool.engine.fusion import fuse
from qtool.engine.graph import Graph, Node
from qtool.engine.lower import lower_nodes, must_be_known
from qtool.engine.memory import BufferLayout, Lender, aligned_bytes, place, without_loan
from qtool.engine.stage import SessionContext, Timing
from qtool.engine.steps import Builder, Lowered, Step
from qtool.engine.view import Value, View
from qtool.kernels import Kernel
from qtool.signature import Array

CACHED_SHAPES = 128
# From this size for each step that touches it, copying an input or an output costs more than
# binding those steps again. Measured on an AMD EPYC.
_DIRECT_BYTES = 1 << 21


@dataclass(eq=False)
class _Plan:
    lowered: Lowered
    placement: BufferLayout
    direct: dict[int, str]
    """The buffers that are the caller's own arrays, with their names."""
    kernels: list[Kernel] = field(default_factory=list)
    whole: Kernel | None = None
    inputs: list[tuple[str, Array]] = field(default_factory=list)
    outputs: list[tuple[str, Array]] = field(default_factory=list)


class _Workspace:
    """An arena and the plans bound to it. One thread uses it at a time."""

    def __init__(self) -> None:
        self.arena = aligned_bytes(0)
        self.plans: OrderedDict[Hashable, _Plan] = OrderedDict()
        self.direct: dict[int, Array] = {}
        """The bytes of a plan's direct buffers, during a call."""
        self.results: dict[str, Array] = {}
        self.lenders: defaultdict[str, Lender] = defaultdict(Lender)

    def reserve(self, size: int) -> None:
        if size > self.arena.size:
            for plan in self.plans.values():
                plan.kernels, plan.whole, plan.inputs, plan.outputs = [], None, [], []
            self.arena = aligned_bytes(max(size, self.arena.size * 3 // 2))

    def open(self, plan: _Plan, values: Mapping[str, Array]) -> None:
        for buffer, name in plan.direct.items():
            if name in plan.lowered.inputs:
                given = np.require(values[name], requirements=("C", "A"))
                self.direct[buffer] = given.ravel().view(np.uint8)
            elif isinstance(view := plan.lowered.outputs[name], View):
                lent = self.lenders[name].lend(plan.lowered.buffer_bytes[buffer])
                self.results[name] = view.over(lent)
                self.direct[buffer] = without_loan(lent)

    def close(self) -> None:
        self.direct.clear()
        self.results.clear()


class Region:
    def __init__(
        self, graph: Graph, nodes: Sequence[Node], outputs: Sequence[str], context: SessionContext
    ) -> None:
        self._context, self._opset, self._outputs = context, graph.opset, outputs
        used = {*outputs, *(name for node in nodes for name in node.inputs)}
        self._nodes = [
            Node(n.op, n.inputs, [o if o in used else "" for o in n.outputs], n.attrs, n.name)
            for n in nodes
        ]
        made = {name for node in nodes for name in node.outputs}
        reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        self._constants = {name: graph.array(name) for name in reads if name in graph.constants}
        self._inputs = [name for name in reads if name not in self._constants]
        needed = needed_values(nodes)
        self._known = [name for name in self._inputs if name in needed]
        self._idle: list[_Workspace] = []

    def run(self, values: dict[str, Any], timings: list[Timing] | None) -> None:
        key = (
            *[(values[name].shape, values[name].dtype) for name in self._inputs],
            *[values[name].tobytes() for name in self._known],
        )
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            self._run(self._plan(workspace, key, values), workspace, values, timings)
        finally:
            workspace.close()
            self._idle.append(workspace)

    def lower(self, values: Mapping[str, Array]) -> Lowered:
        builder = Builder(self._context.backend, self._opset)
        lowered = builder.lowered
        tensors: dict[str, Value] = dict(self._constants)
        for name in self._inputs:
            if name in self._known:
                tensors[name] = np.array(values[name])
            else:
                view = builder.new(values[name].shape, values[name].dtype)
                tensors[name] = lowered.inputs[name] = view
        lower_nodes(builder, self._nodes, tensors)
        lowered.outputs = {name: tensors[name] for name in self._outputs}
        fuse(lowered)
        join_formulas(lowered, only_convolutions=self._context.backend.compiles)
        if not self._context.backend.compiles:
            cut_into_bands(lowered)
        return lowered

    def _run(
        self,
        plan: _Plan,
        workspace: _Workspace,
        values: dict[str, Any],
        timings: list[Timing] | None,
    ) -> None:
        for name, array in plan.inputs:
            np.copyto(array, values[name])
        if timings is None and plan.whole:
            plan.whole.run()
        elif timings is not None:
            for step, kernel in zip(plan.lowered.steps, plan.kernels, strict=True):
                start = time.perf_counter()
                kernel.run()
                timings.append(
                    Timing(step.name, kernel.name, step.macs, time.perf_counter() - start)
                )
        for name, array in plan.outputs:
            values[name] = array.copy()
        values.update(workspace.results)
        self._context.counter.count(plan.lowered.work)

    def _plan(self, workspace: _Workspace, key: Hashable, values: Mapping[str, Array]) -> _Plan:
        plan = workspace.plans.get(key)
        if plan is None:
            lowered = self.lower(values)
            direct = {} if self._context.backend.compiles else _direct_buffers(lowered)
            plan = _Plan(lowered, place(lowered, direct), direct)
            workspace.plans[key] = plan
            if len(workspace.plans) > CACHED_SHAPES:
                workspace.plans.popitem(last=False)
        workspace.plans.move_to_end(key)
        workspace.open(plan, values)
        if plan.whole is None:
            self._bind(plan, workspace)
        return plan

    def _bind(self, plan: _Plan, workspace: _Workspace) -> None:
        workspace.reserve(plan.placement.size)
        backend, lowered, offsets = self._context.backend, plan.lowered, plan.placement.offsets
        arena, direct = workspace.arena, workspace.direct

        def array_of(view: View) -> Array:
            if view.buffer in direct:
                return view.over(direct[view.buffer])
            start = offsets.get(view.buffer, 0)
            return view.over(arena[start : start + lowered.buffer_bytes[view.buffer]])

        def kernel_of(step: Step) -> Kernel:
            bind = partial(bind_step, backend, step, array_of)
            kernel, moving = bind(), [b for b in step.reads + step.writes if b in direct]
            if not moving:
                return kernel
            # An output comes back to one of two places. An input must not be kept alive.
            kept = 0 if any(plan.direct[b] in lowered.inputs for b in moving) else 2
            bound_at = lru_cache(kept)(lambda *addresses: bind())
            return Kernel(
                kernel.name, lambda: bound_at(*(direct[b].ctypes.data for b in moving)).run()
            )

        plan.kernels = [kernel_of(step) for step in lowered.steps]
        plan.inputs = [(n, array_of(v)) for n, v in lowered.inputs.items() if v.buffer in offsets]
        plan.outputs = [
            (name, array_of(value) if isinstance(value, View) else np.asarray(value))
            for name, value in lowered.outputs.items()
            if name not in plan.direct.values()
        ]
        last = lowered.last_uses()
        readers = [max(last[buffer] for buffer in step.writes) for step in lowered.steps]
        plan.whole = backend.chain(plan.kernels, readers)


def needed_values(nodes: Sequence[Node]) -> set[str]:
    """The tensors whose values, and not only shapes, are needed to lower these nodes."""
    needed: set[str] = set()
    for node in reversed(nodes):
        needed.update(must_be_known(node))
        if node.op not in ("Shape", "Size") and not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
    return needed


def _direct_buffers(lowered: Lowered) -> dict[int, str]:
    ends = [*lowered.inputs.items(), *lowered.outputs.items()]
    views = [(name, x) for name, x in ends if isinstance(x, View)]
    names = Counter(view.buffer for _, view in views)
    users = Counter(buffer for step in lowered.steps for buffer in {*step.reads, *step.writes})
    return {
        view.buffer: name
        for name, view in views
        if names[view.buffer] == 1
        and lowered.covers(view)
        and 0 < users[view.buffer] <= lowered.buffer_bytes[view.buffer] // _DIRECT_BYTES
    }
