"""Confidence intervals from sums, so that no sample's output is kept.

Samples are dealt into groups by their position. Leaving out one group at a time (the jackknife)
gives the standard error of any function of the sums. Both models lose the same samples, so the
interval of a difference is paired.
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from qtool.evaluation.results import Interval
from qtool.signature import Array

MIN_GROUPS, MAX_GROUPS = 16, 1024
_VALUES_KEPT = 1 << 18
_MOST_WILD = 3  # with more, the loss is significant anyway
_WILD_SPREADS = 5


class GroupedSums:
    """Sums of one array of numbers for each sample."""

    def __init__(self, *shape: int, max_groups: int = MAX_GROUPS) -> None:
        groups = min(max(_VALUES_KEPT // max(math.prod(shape), 1), MIN_GROUPS), max_groups)
        self._sums = np.zeros((groups, *shape))
        self._counts = np.zeros(groups, np.int64)

    def add(self, position: int, values: ArrayLike) -> None:
        group = position % len(self._counts)
        self._sums[group] += values
        self._counts[group] += 1

    def merge(self, other: "GroupedSums") -> None:
        self._sums += other._sums
        self._counts += other._counts

    @property
    def samples(self) -> int:
        return int(self._counts.sum())

    @property
    def total(self) -> Array:
        return np.asarray(self._sums.sum(0))

    def replicates(self, statistic: Callable[[Array], float]) -> list[float]:
        """The statistic of the total, with each group left out in turn."""
        total, groups = self.total, np.flatnonzero(self._counts)
        with np.errstate(all="ignore"):
            return [statistic(total - self._sums[g]) for g in groups] if len(groups) > 1 else []


def interval(
    estimate: float,
    replicates: Sequence[float],
    level: float,
    *,
    decisions: float | None = None,
    better: int = 0,
) -> Interval | None:
    """`decisions` is the number of yes-or-no answers behind a rate.

    A rate that never moved in a few samples has a standard error of zero, which proves nothing. So,
    as in Bonett and Price's interval, one unseen change in each direction is added to the variance.

    `better` is 1 if a higher figure is better, and -1 if a lower one is. One sample can ruin a
    figure that is not a rate, and its own variance would then excuse the loss. So wild samples
    widen only the worse end.
    """
    values = np.array([value for value in replicates if math.isfinite(value)])
    if len(values) < 2:
        return None
    worse_half = _half_width(values, level, 0 if decisions is None else 2 / (decisions + 2) ** 2)
    if not math.isfinite(worse_half):
        return None
    better_half = worse_half
    if better and decisions is None:
        better_half = min(_half_width(_without_wild(better * values), level), worse_half)
    below, above = (better_half, worse_half) if better < 0 else (worse_half, better_half)
    return estimate - below, estimate + above


def _half_width(replicates: Array, level: float, more_variance: float = 0.0) -> float:
    variance = (len(replicates) - 1) * float(replicates.var()) + more_variance
    return student_t((1 + level) / 2, len(replicates) - 1) * math.sqrt(variance)


def _without_wild(replicates: Array) -> Array:
    """Drops the few groups without which the figure is far higher."""
    count = min(max(len(replicates) // 4, 1), _MOST_WILD)
    others = np.sort(replicates)[:-count]
    if len(others) < 2:
        return replicates
    return np.asarray(replicates[replicates <= others[-1] + _WILD_SPREADS * others.std()])


def student_t(probability: float, freedom: int) -> float:
    """The quantile: exact up to 2 degrees of freedom, then Fisher's expansion."""
    if freedom == 1:
        return math.tan(math.pi * (probability - 0.5))
    if freedom == 2:
        return (2 * probability - 1) / math.sqrt(2 * probability * (1 - probability))
    z = NormalDist().inv_cdf(probability)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(term / freedom**power for power, term in enumerate(terms)))


def within(bounds: Interval | None, low: float, high: float) -> Interval | None:
    return None if bounds is None else (max(bounds[0], low), min(bounds[1], high))
