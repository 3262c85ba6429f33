"""Latency of two models that take turns, so that a busy machine slows both alike."""

import math
import statistics
import time

from qtool.evaluation.results import Interval, Latency
from qtool.evaluation.runners import Runner
from qtool.signature import Feeds

_MAX_ROUNDS = 2000


def race(
    reference: Runner, quantized: Runner, feeds: Feeds, runtime: str, level: float, *, gated: bool
) -> Latency:
    """A speed-up that decides a gate is measured for longer."""
    least_rounds, seconds = (15, 2.0) if gated else (3, 0.2)
    for run in (reference, quantized):
        run(feeds)
    rounds: list[tuple[float, float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < least_rounds or (time.perf_counter() < end and len(rounds) < _MAX_ROUNDS):
        rounds.append((_milliseconds(reference, feeds), _milliseconds(quantized, feeds)))
    float_ms, quantized_ms = (statistics.median(times) for times in zip(*rounds, strict=True))
    speedup = float_ms / quantized_ms
    bounds = _median_interval(sorted(a / b for a, b in rounds), level)
    return Latency(
        float_ms=float_ms,
        quantized_ms=quantized_ms,
        speedup=speedup,
        speedup_interval=bounds and (min(bounds[0], speedup), max(bounds[1], speedup)),
        float_runtime=runtime,
        rounds=len(rounds),
    )


def _milliseconds(run: Runner, feeds: Feeds) -> float:
    start = time.perf_counter()
    run(feeds)
    return max(1e3 * (time.perf_counter() - start), 1e-6)


def _median_interval(ordered: list[float], level: float) -> Interval | None:
    """From order statistics, which a few stalled rounds do not move."""
    z = statistics.NormalDist().inv_cdf((1 + level) / 2)
    outside = math.floor((len(ordered) - z * math.sqrt(len(ordered)) - 1) / 2)
    return (ordered[outside], ordered[-1 - outside]) if outside >= 0 else None
