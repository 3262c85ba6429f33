"""Half of a decoder's plan, bound to memory of its own and to a text's caches."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from qtool.engine.binding import bind_step
from qtool.engine.decoding.plans import DecoderPlans
from qtool.engine.memory import aligned_bytes, place
from qtool.engine.steps import Lowered, Step
from qtool.engine.view import View
from qtool.kernels import Kernel, KeyValueCache
from qtool.signature import Array

Pasts = tuple[str, str]
"""The names of the model's inputs for one layer's keys and values."""


class Bound:
    """Its inputs and outputs have their tokens first."""

    def __init__(
        self,
        plans: DecoderPlans,
        lowered: Lowered,
        rows: int,
        caches: Mapping[Pasts, KeyValueCache],
        span: Array,
    ) -> None:
        backend, axes = plans.backend, plans.axes
        layout = place(lowered, ())
        arena = aligned_bytes(layout.size, zeroed=True)  # spare rows may be computed on

        def array_of(view: View) -> Array:
            start = layout.offsets[view.buffer]
            return view.over(arena[start : start + lowered.buffer_bytes[view.buffer]])

        def kernel_of(step: Step) -> Kernel:
            if step.kernel == "cached_attention":
                spec = {**step.spec, "span": span}
                spec["cache"] = caches[spec.pop("pasts")]
                return bind_step(backend, replace(step, spec=spec), array_of)
            kernel = bind_step(backend, step, array_of)
            shape = next(iter(step.outputs.values())).shape
            if rows > 1 and next((size for size in shape if size > 1), 1) == rows:
                return backend.first_rows(kernel, span[1:], rows) or kernel
            return kernel

        self._backend, self._steps = backend, lowered.steps
        self.kernels = [kernel_of(step) for step in lowered.steps]
        self.inputs, self.outputs = (
            {
                name: np.moveaxis(array_of(view), axes[name], 0)
                for name, view in views.items()
                if isinstance(view, View) and view.buffer in layout.offsets
            }
            for views in (lowered.inputs, lowered.outputs)
        )

    @cached_property
    def whole(self) -> Kernel:
        return self._backend.chain(self.kernels)

    @cached_property
    def layers(self) -> list[tuple[Pasts, Kernel]]:
        """A body's kernels, cut before each attention. The first part also has what precedes it."""
        cuts = [i for i, step in enumerate(self._steps) if step.kernel == "cached_attention"]
        starts, ends = [0, *cuts[1:]], [*cuts[1:], len(self._steps)]
        return [
            (self._steps[cut].spec["pasts"], self._backend.chain(self.kernels[start:end]))
            for cut, start, end in zip(cuts, starts, ends, strict=True)
        ]
