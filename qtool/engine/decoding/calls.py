"""Serving a session's calls, which pass the cache in and out, from a decoder's plans."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qtool.engine.coverage import CoverageCounter, LayerWork
from qtool.engine.decoding.interface import IDS, LOGITS, MASK, POSITIONS
from qtool.engine.decoding.plans import DecoderPlans
from qtool.engine.decoding.runner import TokenRunner
from qtool.engine.memory import Lender
from qtool.engine.view import Shape
from qtool.signature import Array


class _Work(NamedTuple):
    calls: "DecoderCalls"
    tokens: int
    keys: int

    @property
    def layers(self) -> Iterator[LayerWork]:
        plans = self.calls.plans
        for layer in (*plans.single.body.work.layers, *plans.single.head.work.layers):
            times = self.tokens * (self.keys if layer.name in plans.per_key else 1)
            yield layer._replace(macs=layer.macs * times)


class DecoderCalls:
    def __init__(self, plans: DecoderPlans, counter: CoverageCounter) -> None:
        self.plans, self._counter = plans, counter
        self._idle: list[tuple[TokenRunner, Lender]] = []

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array] | None:
        """None unless the call simply continues one text, with no padding."""
        interface, ids = self.plans.interface, feeds[IDS]
        past, tokens = feeds[next(iter(interface.presents))].shape[2], ids.shape[1]
        if len(ids) != 1 or not tokens or past + tokens > self.plans.longest:
            return None
        if {LOGITS, *interface.presents.values()} != set(interface.outputs):
            return None
        usual = {MASK: np.ones((1, past + tokens)), POSITIONS: np.arange(past, past + tokens)[None]}
        if not all(np.array_equal(feeds[name], x) for name, x in usual.items() if name in feeds):
            return None
        try:
            runner, lender = self._idle.pop()
        except IndexError:
            runner, lender = TokenRunner(self.plans, take_turns=True), Lender()
        try:
            runner.reserve(past + tokens)
            shapes = {
                name: (1, cache.heads, past, width)
                for pasts, cache in runner.caches.items()
                for name, width in zip(pasts, (cache.depth, cache.width), strict=True)
            }
            if any(feeds[name].shape != shape for name, shape in shapes.items()):
                return None
            presents = _longer(shapes, past + tokens, lender)
            with np.errstate(all="ignore"):
                logits = self._run(runner, feeds, presents, past)
        finally:
            self._idle.append((runner, lender))
        self._counter.count(_Work(self, tokens, past + tokens))
        return {LOGITS: logits} | {interface.presents[name]: x for name, x in presents.items()}

    def _run(
        self, runner: TokenRunner, feeds: Mapping[str, Array], presents: dict[str, Array], past: int
    ) -> Array:
        """Each layer's cache is laid out just before its attention, while it is still near."""
        tokens = feeds[IDS].shape[1]
        like = self.plans.single.head.outputs[LOGITS]
        logits = np.empty((1, tokens, like.shape[2]), like.dtype)
        for start, end in runner.pieces(tokens):
            body, before = runner.body_for(feeds[IDS][0, start:end], past + start), past + start
            for pasts, layer in body.layers:
                cache, whole = runner.caches[pasts], [presents[name][0] for name in pasts]
                earlier = [x[:, :before] for x in whole]
                k, v = earlier if start else (feeds[name][0] for name in pasts)
                self.plans.backend.fill_cache(k, v, cache, () if start else earlier).run()
                layer.run()
                for x, new in zip(whole, cache.read(before, past + end), strict=True):
                    x[:, before : past + end] = new
            logits[0, start:end] = runner.run_head(body, 0, end - start)
        return logits


def _longer(shapes: Mapping[str, Shape], tokens: int, lender: Lender) -> dict[str, Array]:
    """Arrays like these caches, with room for `tokens`."""
    sizes = [heads * tokens * width for _, heads, _, width in shapes.values()]
    memory = lender.lend(4 * sum(sizes)).view(np.float32)
    return {
        name: memory[end - size : end].reshape(1, shape[1], tokens, shape[3])
        for (name, shape), size, end in zip(shapes.items(), sizes, accumulate(sizes), strict=True)
    }
