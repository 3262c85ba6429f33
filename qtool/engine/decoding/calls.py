"""Serving a session's calls, which pass the cache in and out, from a decoder's plans."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qtool.engine.coverage import CoverageCounter, LayerWork
from qtool.engine.decoding.interface import IDS, LOGITS, MASK, POSITIONS
from qtool.engine.decoding.plans import DecoderPlans
from qtool.engine.decoding.runner import TokenRunner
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
        self._idle: list[TokenRunner] = []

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
            runner = self._idle.pop()
        except IndexError:
            runner = TokenRunner(self.plans)
        try:
            return self._run(runner, feeds, past, tokens)
        finally:
            self._idle.append(runner)

    def _run(
        self, runner: TokenRunner, feeds: Mapping[str, Array], past: int, tokens: int
    ) -> dict[str, Array] | None:
        runner.reserve(past + tokens)
        for names, cache in runner.caches.items():
            keys, values = (feeds[name] for name in names)
            rows = 1, cache.heads, past
            if (keys.shape, values.shape) != ((*rows, cache.depth), (*rows, cache.width)):
                return None
            cache.write(0, keys[0], values[0])
        outputs = {LOGITS: runner.all_logits(feeds[IDS][0], past)}
        for names, cache in runner.caches.items():
            for name, new in zip(names, cache.read(past, past + tokens), strict=True):
                present = np.empty((1, cache.heads, past + tokens, new.shape[2]), np.float32)
                np.concatenate([feeds[name], new[None]], axis=2, out=present)
                outputs[self.plans.interface.presents[name]] = present
        self._counter.count(_Work(self, tokens, past + tokens))
        return outputs
