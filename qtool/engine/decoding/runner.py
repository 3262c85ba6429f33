"""Reading tokens with a decoder's plans, into caches that stay in place."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from qtool.engine.decoding.bound import Bound, Pasts
from qtool.engine.decoding.interface import IDS, LOGITS
from qtool.engine.decoding.plans import DecoderPlans
from qtool.engine.steps import Lowered
from qtool.kernels import KeyValueCache
from qtool.signature import Array

# Growing the caches binds the kernels again.
_FIRST_CAPACITY = 512


class TokenRunner:
    """One thread uses it at a time."""

    def __init__(self, plans: DecoderPlans, *, take_turns: bool = False) -> None:
        """With `take_turns`, layers of one size share a cache, which the caller fills for each."""
        self.plans = plans
        self.caches: dict[Pasts, KeyValueCache] = {}
        self._span = np.zeros(2, np.int64)  # the tokens in the cache, and the new ones
        self._take_turns, self._capacity = take_turns, 0
        self._bound: dict[Lowered, Bound] = {}
        self.reserve(_FIRST_CAPACITY)

    def reserve(self, tokens: int) -> None:
        if tokens <= self._capacity:
            return
        sizes = {
            step.spec["pasts"]: (*step.inputs["k"].shape[1:], step.inputs["v"].shape[2])
            for step in self.plans.single.body.steps
            if step.kernel == "cached_attention"
        }
        capacity = max(tokens, 2 * self._capacity)
        caches: dict[Pasts, KeyValueCache] = {}
        for heads, depth, width in set(sizes.values()):
            alike = [pasts for pasts, size in sizes.items() if size == (heads, depth, width)]
            count = 1 if self._take_turns else len(alike)
            made = KeyValueCache.several(count, heads, depth, width, capacity)
            caches.update(zip(alike, made * (len(alike) // count), strict=True))
        for pasts, cache in () if self._take_turns else self.caches.items():
            caches[pasts].write(0, *cache.read(0, cache.capacity))
        self.caches, self._capacity, self._bound = caches, capacity, {}

    def last_logits(self, ids: Array, past: int) -> Array:
        """Read `ids` after `past` tokens. The result is [1, vocabulary]."""
        self.reserve(past + len(ids))
        with np.errstate(all="ignore"):
            for start, end in self.pieces(len(ids)):
                body = self.body_for(ids[start:end], past + start)
                body.whole.run()
            return self.run_head(body, end - start - 1, 1).copy()

    def pieces(self, tokens: int) -> Iterator[tuple[int, int]]:
        count = -(-tokens // self.plans.piece.rows)
        return pairwise([tokens * index // count for index in range(count + 1)])

    def body_for(self, ids: Array, past: int) -> Bound:
        """It is ready to run."""
        count = len(ids)
        plan = self.plans.single if count == 1 else self.plans.piece
        body = self._bind(plan.body, plan.rows)
        for name, rows in body.inputs.items():
            rows[:count, 0] = ids if name == IDS else np.arange(past, past + count)
            rows[count:] = 0  # spare rows must still be valid indices
        self._span[:] = past, count
        return body

    def run_head(self, body: Bound, first: int, count: int) -> Array:
        """The logits of one or all of the body's tokens. The next call overwrites them."""
        plan = self.plans.single if count == 1 else self.plans.piece
        head = self._bind(plan.head, plan.rows)
        for name, rows in head.inputs.items():
            rows[:count] = body.outputs[name][first : first + count]
        head.whole.run()
        return head.outputs[LOGITS][:count, 0]

    def _bind(self, lowered: Lowered, rows: int) -> Bound:
        if lowered not in self._bound:
            self._bound[lowered] = Bound(self.plans, lowered, rows, self.caches, self._span)
        return self._bound[lowered]
