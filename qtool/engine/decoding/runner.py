"""One text's cache, and a decoder's plans bound to it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from qtool.engine.binding import bind_step
from qtool.engine.decoding.interface import IDS, LOGITS
from qtool.engine.decoding.plans import DecoderPlans
from qtool.engine.memory import aligned_bytes, place
from qtool.engine.steps import Lowered, Step
from qtool.engine.view import View
from qtool.kernels import Kernel, KeyValueCache
from qtool.signature import Array

# Growing a cache binds the kernels again. Room that is not used takes no memory.
_FIRST_CAPACITY = 2048


class _Bound:
    """A body or a head, in memory of its own. Its inputs and outputs have their tokens first."""

    def __init__(self, runner: "TokenRunner", lowered: Lowered, rows: int) -> None:
        backend, axes = runner.plans.backend, runner.plans.axes
        layout = place(lowered, ())
        arena = aligned_bytes(layout.size, zeroed=True)  # spare rows may be computed on

        def array_of(view: View) -> Array:
            start = layout.offsets[view.buffer]
            return view.over(arena[start : start + lowered.buffer_bytes[view.buffer]])

        def kernel_of(step: Step) -> Kernel:
            if step.kernel == "cached_attention":
                spec = {**step.spec, "span": runner.span}
                spec["cache"] = runner.caches[spec.pop("pasts")]
                return bind_step(backend, replace(step, spec=spec), array_of)
            kernel = bind_step(backend, step, array_of)
            shape = next(iter(step.outputs.values())).shape
            if rows > 1 and next((size for size in shape if size > 1), 1) == rows:
                return backend.first_rows(kernel, runner.span[1:], rows)
            return kernel

        self.kernels = [kernel_of(step) for step in lowered.steps]
        self.run = backend.chain(self.kernels).run
        self.inputs, self.outputs = (
            {
                name: np.moveaxis(array_of(view), axes[name], 0)
                for name, view in views.items()
                if isinstance(view, View) and view.buffer in layout.offsets
            }
            for views in (lowered.inputs, lowered.outputs)
        )


class TokenRunner:
    """One thread uses it at a time."""

    def __init__(self, plans: DecoderPlans) -> None:
        self.plans = plans
        self.span = np.zeros(2, np.int64)
        """What the kernels read on each call: the tokens in the cache, and the new ones."""
        self.caches: dict[tuple[str, str], KeyValueCache] = {}
        """By the names of the model's inputs for their keys and values."""
        for step in plans.single.body.steps:
            if step.kernel == "cached_attention":
                (_, heads, depth), width = step.inputs["k"].shape, step.inputs["v"].shape[2]
                self.caches[step.spec["pasts"]] = KeyValueCache(
                    heads, depth, width, _FIRST_CAPACITY
                )
        self._capacity = _FIRST_CAPACITY
        self._bound: dict[Lowered, _Bound] = {}

    def reserve(self, tokens: int) -> None:
        if tokens > self._capacity:
            self._bound.clear()
            capacity = max(tokens, 2 * self._capacity)
            for names, cache in self.caches.items():
                self.caches[names] = cache.grown(capacity)
            self._capacity = capacity

    def last_logits(self, ids: Array, past: int) -> Array:
        """Read `ids` after `past` tokens. The result is [1, vocabulary]."""
        self.reserve(past + len(ids))
        for start, end in self._pieces(len(ids)):
            body = self._run_body(ids[start:end], past + start)
        return self._run_head(body, end - start - 1, 1)[:, 0].copy()

    def all_logits(self, ids: Array, past: int) -> Array:
        """The result is [1, tokens, vocabulary]."""
        self.reserve(past + len(ids))
        like = self.plans.single.head.outputs[LOGITS]
        logits = np.empty((1, len(ids), like.shape[2]), like.dtype)
        for start, end in self._pieces(len(ids)):
            body = self._run_body(ids[start:end], past + start)
            logits[0, start:end] = self._run_head(body, 0, end - start)[:, 0]
        return logits

    def _pieces(self, tokens: int) -> Iterator[tuple[int, int]]:
        count = -(-tokens // self.plans.piece.rows)
        return pairwise([tokens * index // count for index in range(count + 1)])

    def _bind(self, lowered: Lowered, rows: int) -> _Bound:
        if lowered not in self._bound:
            self._bound[lowered] = _Bound(self, lowered, rows)
        return self._bound[lowered]

    def _run_body(self, ids: Array, past: int) -> _Bound:
        count = len(ids)
        plan = self.plans.single if count == 1 else self.plans.piece
        body = self._bind(plan.body, plan.rows)
        for name, rows in body.inputs.items():
            rows[:count, 0] = ids if name == IDS else np.arange(past, past + count)
            rows[count:] = 0  # spare rows must still be valid indices
        self.span[:] = past, count
        with np.errstate(all="ignore"):
            body.run()
        return body

    def _run_head(self, body: _Bound, first: int, count: int) -> Array:
        plan = self.plans.single if count == 1 else self.plans.piece
        head = self._bind(plan.head, plan.rows)
        for name, rows in head.inputs.items():
            rows[:count] = body.outputs[name][first : first + count]
        with np.errstate(all="ignore"):
            head.run()
        return head.outputs[LOGITS][:count]
