"""A plan for any length, bound to memory of its own."""

from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from qtool.engine.binding import bind_step
from qtool.engine.lengths.plan import LengthPlan
from qtool.engine.memory import aligned_bytes, place
from qtool.engine.steps import Step
from qtool.engine.view import Value, View
from qtool.kernels import Backend, Kernel
from qtool.signature import Array


class _Tensor(NamedTuple):
    whole: Array
    has_tokens: list[bool]
    """For each axis."""

    def first(self, tokens: int) -> Array:
        cut = [slice(tokens if has_tokens else None) for has_tokens in self.has_tokens]
        return self.whole[(*cut, ...)]


class _Rebound(NamedTuple):
    """A step whose kernel cannot be told the length, and is bound again for each."""

    step: Step
    inputs: dict[str, _Tensor]
    outputs: dict[View, _Tensor]

    def bind(self, backend: Backend, tokens: int) -> Kernel:
        inputs = {name: x.first(tokens) for name, x in self.inputs.items()}
        step = replace(self.step, inputs=dict(inputs))
        return bind_step(backend, step, lambda view: self.outputs[view].first(tokens))


class Bound:
    """One thread uses it at a time."""

    def __init__(self, plan: LengthPlan, backend: Backend) -> None:
        self._backend, self._capacity, lowered = backend, plan.capacity, plan.lowered
        layout = place(lowered, ())
        arena = aligned_bytes(layout.size, zeroed=True)

        def tensor(x: Value) -> _Tensor:
            whole = x.over(arena[layout.offsets[x.buffer] :]) if isinstance(x, View) else x
            return _Tensor(np.asarray(whole), [size == plan.capacity for size in x.shape])

        self._tokens = np.zeros(1, np.int64)
        self._inputs = {
            name: tensor(x) for name, x in lowered.inputs.items() if x.buffer in layout.offsets
        }
        self._outputs = {name: tensor(x) for name, x in lowered.outputs.items()}
        steps = [
            _Rebound(
                step,
                {name: tensor(x) for name, x in step.inputs.items()},
                {view: tensor(view) for view in step.outputs.values()},
            )
            for step in lowered.steps
        ]
        self._parts: list[Kernel | _Rebound] = []
        for _, alike in groupby(map(self._bound_once, steps), type):
            parts = list(alike)
            kernels = [part for part in parts if isinstance(part, Kernel)]
            self._parts += [backend.chain(kernels)] if kernels else parts
        self._kernels: list[Kernel] = []

    def run(self, values: dict[str, Any], tokens: int) -> None:
        if tokens != self._tokens[0]:
            self._kernels = [
                part if isinstance(part, Kernel) else part.bind(self._backend, tokens)
                for part in self._parts
            ]
            self._tokens[0] = tokens
        for name, x in self._inputs.items():
            x.whole[:, :tokens] = values[name]
        for kernel in self._kernels:
            kernel.run()
        for name, x in self._outputs.items():
            values[name] = x.first(tokens).copy()

    def _bound_once(self, part: _Rebound) -> Kernel | _Rebound:
        step, kernel = part.step, part.bind(self._backend, self._capacity)
        if not any(any(x.has_tokens) for x in (*part.inputs.values(), *part.outputs.values())):
            return kernel
        if step.kernel == "copy" and step.out.size <= self._capacity:
            return kernel  # doing all of it is quicker than binding it again
        shape = next(iter(part.outputs)).shape
        if step.kernel == "attention" or next((n for n in shape if n > 1), 1) == self._capacity:
            return self._backend.first_rows(kernel, self._tokens, self._capacity) or part
        return part
