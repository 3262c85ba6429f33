"""Signs that one output has collapsed, even where a few huge values keep its pooled SQNR high."""

import math
from collections.abc import Iterator

import numpy as np

from qtool.signature import Array

LOST_DB = 5.0
"""An output or a sample under this SQNR is lost: its error is over half of its size."""
LOST_CHANNEL_DB = 3.0
LOST_VARIATION_DB = 1.0
"""An output that is stuck at its mean has 0 dB against its variation."""
LOST_SAMPLE_SHARE, LOST_CHANNEL_SHARE = 0.2, 0.05

_LEAST_ROWS = 8
_LEAST_VARIATION = 1e-7  # of the power; under it, float32 rounding makes the variation
_LEAST_SUPPORT = 3  # a channel is judged once its power is that of three of its largest value
_FAINT_SCORE = 0.1  # a score that stays under this decides nothing, whatever its SQNR
_HUGE, _GAP = 50.0, 16.0  # a marker such as -9999 is at least this large, and this far off the rest
_LEVELS = 512  # of power, one a decibel


def _noise_share(db: float) -> float:
    return float(10 ** (-db / 10))


class SampleDamage:
    """Counts lost samples. One is lost if its error is large beside it and beside a usual one.

    That is the median one. A single number is often near zero, so for those it is the upper
    quartile. It is known only at the end, so both powers are kept as histograms.
    """

    def __init__(self) -> None:
        self._samples = self._vectors = 0
        self._signals = np.zeros(_LEVELS, np.int64)
        self._suspect_noises = np.zeros(_LEVELS, np.int64)

    def add(self, expected: Array, actual: Array, signal: float, noise: float) -> None:
        self._samples += 1
        self._vectors += expected.size > 1
        low, high, count = float(expected.min()), float(expected.max()), expected.size
        if (ordinary := _without_markers(expected, max(-low, high))) is not None:
            kept = expected[ordinary].astype(np.float64)
            signal, count = float(kept @ kept), len(kept)
            noise = float(np.square(actual[ordinary] - kept).sum())
        if signal > 0:
            self._signals[_level(signal / count)] += 1
        is_faint = low >= 0 and high < _FAINT_SCORE and noise < _FAINT_SCORE**2
        if noise > signal * _noise_share(LOST_DB) and not is_faint:
            self._suspect_noises[_level(noise / count)] += 1

    def merge(self, other: "SampleDamage") -> None:
        self._samples += other._samples
        self._vectors += other._vectors
        self._signals += other._signals
        self._suspect_noises += other._suspect_noises

    def signs(self) -> Iterator[str]:
        place = self._signals.sum() * (0.5 if self._vectors else 0.75)
        usual = int(np.searchsorted(self._signals.cumsum(), place))
        lost = int(self._suspect_noises[max(usual - int(LOST_DB), 0) :].sum())
        if lost > LOST_SAMPLE_SHARE * self._samples and (lost > 1 or self._samples == 1):
            yield f"is under {LOST_DB:g} dB in {lost:,} of {self._samples:,} samples"


class ChannelDamage:
    """Finds lost channels, and an output that no longer follows its input."""

    def __init__(self, channels: int) -> None:
        self._rows = 0
        self._sums = np.zeros((4, channels))
        self._low, self._high = np.full(channels, np.inf), np.full(channels, -np.inf)

    def add(self, expected: Array, actual: Array, signal: Array, noise: Array) -> None:
        self._rows += len(expected)
        values, others = (rows.sum(0, np.float64) for rows in (expected, actual))
        self._sums += signal, noise, values, others - values
        np.minimum(self._low, expected.min(0), out=self._low)
        np.maximum(self._high, expected.max(0), out=self._high)

    def merge(self, other: "ChannelDamage") -> None:
        self._rows += other._rows
        self._sums += other._sums
        np.minimum(self._low, other._low, out=self._low)
        np.maximum(self._high, other._high, out=self._high)

    def signs(self) -> Iterator[str]:
        if self._rows < _LEAST_ROWS:
            return
        signal, noise, values, errors = self._sums
        peak = np.maximum(-self._low, self._high)
        is_faint = (self._low >= 0) & (peak < _FAINT_SCORE) & (noise < self._rows * _FAINT_SCORE**2)
        judged = (signal >= _LEAST_SUPPORT * peak**2) & (peak > 0) & ~is_faint
        lost = np.flatnonzero(judged & (noise > signal * _noise_share(LOST_CHANNEL_DB)))
        if len(lost) >= max(LOST_CHANNEL_SHARE * judged.sum(), 1):
            more = f" and {len(lost) - 1:,} more" * (len(lost) > 1)
            yield f"is under {LOST_CHANNEL_DB:g} dB in channel {lost[0]}{more}"
        variation = (signal - values**2 / self._rows).sum()
        varying_error = (noise - errors**2 / self._rows).sum()
        is_varied = variation > _LEAST_VARIATION * signal.sum()
        if is_varied and varying_error > variation * _noise_share(LOST_VARIATION_DB):
            yield "no longer follows the input: its error is as large as its variation"


class ListDamage:
    """For a list of the best candidates, whose length and order change in a sound model too."""

    def __init__(self) -> None:
        self._sums = np.zeros(4)

    def add(self, expected: Array, actual: Array) -> None:
        before, after = np.sort(expected, axis=None), np.sort(actual, axis=None)
        shared, signal, noise = min(len(before), len(after)), 0.0, 0.0
        if before.dtype.kind != "f":
            values, counts = np.unique(before, return_counts=True)
            found = after.searchsorted(values, "right") - after.searchsorted(values, "left")
            shared = int(np.minimum(counts, found).sum())
        elif shared:
            partners = after[(2 * np.arange(len(before)) + 1) * len(after) // (2 * len(before))]
            finite = np.isfinite(before) & np.isfinite(partners)
            kept = before[finite].astype(np.float64)
            signal, noise = float(kept @ kept), float(np.square(partners[finite] - kept).sum())
        self._sums += shared, max(len(before), len(after)), signal, noise

    def merge(self, other: "ListDamage") -> None:
        self._sums += other._sums

    def signs(self) -> Iterator[str]:
        shared, entries, signal, noise = self._sums
        if shared < entries / 2:
            yield f"shares only {shared / entries:.0%} of its entries with the float model's list"
        if noise > signal * _noise_share(LOST_DB):
            yield f"is under {LOST_DB:g} dB even with its values sorted"


def _without_markers(values: Array, peak: float) -> Array | None:
    """Which values are not huge ones that stand apart. None if there are no such."""
    ordinary = None
    while peak >= _HUGE:
        sizes = np.abs(values)
        below = sizes < peak / 2
        rest = float(sizes.max(where=below, initial=0))
        if not 0 < rest < peak / _GAP:
            break
        ordinary, peak = below, rest
    return ordinary


def _level(power: float) -> int:
    db = 10 * math.log10(min(max(power, 1e-300), 1e300))
    return min(max(round(db) + _LEVELS // 2, 0), _LEVELS - 1)
