"""What is known about one tensor. It is the same in any order, and however it is sharded."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qtool.calibration import exact_sum
from qtool.kernels.statistics import BINS, IS_COMPILED, channel_moments, count_bins, key_of
from qtool.signature import Array

if IS_COMPILED:
    from qtool.kernels import _native

MAX_CHANNELS = 1 << 16


@dataclass
class TensorStatistics:
    axis: int | None
    """The channel axis, counted from the end. With None, the whole tensor is one channel."""
    low: Array
    high: Array
    runners_up: Array
    """(channel, 2): the second lowest low and second highest high among the calls."""
    sums: Array
    """Exact accumulators (channel, 2, limb) of the values and of their squares."""
    counts: Array
    """Histograms (channel, sign, bin), as `qtool.kernels.statistics` defines them."""
    elements: int = 0
    """All that were computed, padding tokens included; the statistics leave padding out."""
    finite: bool = True

    @classmethod
    def empty(cls, axis: int | None, channels: int) -> "TensorStatistics":
        return cls(
            axis,
            low=np.full(channels, np.inf, np.float32),
            high=np.full(channels, -np.inf, np.float32),
            runners_up=np.tile(np.array([np.inf, -np.inf], np.float32), (channels, 1)),
            sums=np.zeros((channels, 2, exact_sum.LIMBS), np.int64),
            counts=np.zeros((channels, 2, BINS), np.int64),
        )

    @classmethod
    def suited_to(cls, x: Array, axis: int | None) -> "TensorStatistics":
        if axis is None or x.ndim < -axis or x.shape[axis] > MAX_CHANNELS:
            return cls.empty(None, 1)
        return cls.empty(axis, x.shape[axis])

    @property
    def channels(self) -> int:
        return len(self.low)

    @property
    def top_keys(self) -> Array:
        return key_of(np.maximum(np.maximum(-self.low, self.high), np.float32(0)))

    def observe(self, x: Array) -> None:
        """Take in one non-empty float32 array."""
        x = self._by_channel(x)
        with np.errstate(over="ignore"):
            moments = channel_moments(x).astype(np.float32)
        if not np.isfinite(moments).all():
            self.finite = False
        elif IS_COMPILED:
            totals = self.low, self.high, self.runners_up, self.sums, self.counts
            _native.accumulate(x, moments, *totals, self.axis is not None)
        else:
            self._rank(moments[0], moments[1])
            self._widen(moments[0], moments[1])
            exact_sum.add(self.sums, np.ascontiguousarray(moments[2:].T))
            count_bins(x, self.top_keys, self.counts)

    def merge(self, other: "TensorStatistics") -> None:
        """Take in `other`, which is used up."""
        if (self.axis, self.channels) != (other.axis, other.channels):
            self._pool_channels()
            other._pool_channels()
        self._rank(*other.runners_up.T, is_second=True)
        self._rank(other.low, other.high)
        self._widen(other.low, other.high)
        other._widen(self.low, self.high)
        self.sums += other.sums
        self.counts += other.counts
        self.elements += other.elements
        self.finite &= other.finite

    def _by_channel(self, x: Array) -> Array:
        if self.axis is not None and (x.ndim < -self.axis or x.shape[self.axis] != self.channels):
            self._pool_channels()
        outer = 1 if self.axis is None else math.prod(x.shape[: self.axis])
        return np.ascontiguousarray(x).reshape(outer, self.channels, -1)

    def _rank(self, low: Array, high: Array, *, is_second: bool = False) -> None:
        """Enter extremes for second place, which goes to the loser against the current first."""
        if self.axis is None:
            return  # they tell how channels may change places, and one channel cannot
        if not is_second:
            low, high = np.maximum(low, self.low), np.minimum(high, self.high)
        lows, highs = self.runners_up.T
        both = np.minimum(lows, low), np.maximum(highs, high)
        self.runners_up = np.stack(both, axis=1) + np.float32(0)

    def _widen(self, low: Array, high: Array) -> None:
        """Extend the ranges, sliding each histogram's window up to its channel's new top."""
        before = self.top_keys
        # Adding zero turns -0.0 into 0.0, which would otherwise depend on the order.
        self.low = np.minimum(self.low, low) + np.float32(0)
        self.high = np.maximum(self.high, high) + np.float32(0)
        rise = np.minimum(self.top_keys - before, BINS - 2)
        rows = np.flatnonzero(rise > 0)
        if not rows.size:
            return
        old = self.counts[rows]
        windows = sliding_window_view(np.concatenate([old, np.zeros_like(old)], 2), BINS, 2)
        new = windows[np.arange(len(rows)), :, rise[rows]]
        new[..., 0] = old[..., 0]
        new[..., 1] = old[..., 1:].sum(2) - new[..., 2:].sum(2)
        self.counts[rows] = new

    def _pool_channels(self) -> None:
        """For a tensor whose channel count turns out to vary."""
        self._widen(self.low.min(keepdims=True), self.high.max(keepdims=True))
        self.axis, self.low, self.high = None, self.low[:1], self.high[:1]
        self.runners_up = self.empty(None, 1).runners_up
        self.sums, self.counts = self.sums.sum(0)[None], self.counts.sum(0)[None]
