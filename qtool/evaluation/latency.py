"""Latency of models that take turns, so that a busy machine slows all alike."""

import math
import statistics
import time
from collections.abc import Sequence

import numpy as np

from qtool import progress
from qtool.evaluation.results import Interval, Latency
from qtool.evaluation.runners import Runner
from qtool.signature import Feeds

ROUNDS = 9
LEAST_CALLS = 2


def race(
    reference: Runner,
    runners: Sequence[Runner],
    feeds: Feeds,
    runtime: str,
    level: float,
    *,
    gated: bool,
) -> Latency:
    """`runners` are those of `runners_to_judge`. A speed-up that decides a gate is timed longer."""
    seconds, rounds = (1.0, ROUNDS) if gated else (0.1, 1)
    before, after, *stock = take_turns([(x, feeds) for x in (reference, *runners)], seconds, rounds)
    ratios = sorted(a / b for a, b in zip(before, after, strict=True))
    return Latency(
        float_ms=statistics.median(before),
        quantized_ms=statistics.median(after),
        speedup=statistics.median(ratios),
        speedup_interval=_median_interval(ratios, level),
        float_runtime=runtime,
        rounds=rounds,
        onnxruntime_ms=statistics.median(stock[0]) if stock else None,
    )


def take_turns(
    entrants: Sequence[tuple[Runner, Feeds]], seconds: float, rounds: int = ROUNDS
) -> list[list[float]]:
    """Each entrant's median milliseconds in each round. Each runs for about `seconds` in all."""
    medians: list[list[float]] = [[] for _ in entrants]
    with progress.task("Timing", rounds) as advance:
        for _ in range(rounds):
            for (run, feeds), times in zip(entrants, medians, strict=True):
                time.sleep(min(0.15, seconds / 10))  # the last entrant's workers stop spinning
                run(feeds)
                marks = [time.perf_counter()]
                while marks[-1] - marks[0] < seconds / rounds or len(marks) <= LEAST_CALLS:
                    run(feeds)
                    marks.append(time.perf_counter())
                times.append(1e3 * float(np.median(np.diff(marks))))
            advance(1)
    return medians


def _median_interval(ordered: list[float], level: float) -> Interval | None:
    """From order statistics, which a few stalled rounds do not move."""
    z = statistics.NormalDist().inv_cdf((1 + level) / 2)
    outside = max(math.floor((len(ordered) - z * math.sqrt(len(ordered)) - 1) / 2), 0)
    return (ordered[outside], ordered[-1 - outside]) if len(ordered) > 1 else None
