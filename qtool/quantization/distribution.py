"""A tensor's statistics in the form that the algorithms reason with."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qtool.calibration import exact_sum
from qtool.calibration.statistics import TensorStatistics
from qtool.kernels.statistics import BINS, key_floor
from qtool.quantization.plan import ChannelMap
from qtool.signature import Array

Bins = tuple[Array, Array, Array]
"""Bins of all channels: their two edges, their counts and their channels."""

# New data exceeds what calibration saw in each channel. As many new samples again are taken to put
# this many values beyond each end, in an exponential tail.
_UNSEEN_VALUES = 4.0
_USUAL_TAIL_LENGTH = 0.5  # as a share of the channel's extent, where it cannot be measured
_LEAST_CALLS = 8
_TAIL_BINS = 8
_FEW_VALUES = 30
_ROUNDING_NOISE = 1 / (12 * 255**2)


@dataclass(frozen=True, eq=False)
class Distribution:
    """Every array has channels on its last axis."""

    axis: int | None
    low: Array
    high: Array
    mean: Array
    variance: Array
    nonzero: Array
    """The share of values that are not exactly zero, and so get a rounding error."""
    call_ranges: Array
    """(call, low or high, channel) for a few calls."""
    tails: Array
    """(low or high, channel): the signed decay length of the values that calibration missed."""
    reach: Array
    """(low or high, channel): as far into those tails as is worth the coarser steps."""
    statistics: TensorStatistics
    channel_map: ChannelMap | None = None

    @classmethod
    def of(cls, statistics: TensorStatistics) -> "Distribution":
        counts = statistics.counts.sum((1, 2))
        mean, power = exact_sum.value(statistics.sums).T / counts
        calls = np.array(list(statistics.call_ranges.values())).reshape(-1, 2, statistics.channels)
        return cls(
            statistics.axis,
            statistics.low.astype(np.float64),
            statistics.high.astype(np.float64),
            mean,
            np.maximum(power - mean**2, 0),
            1 - statistics.counts[:, :, 0].sum(1) / counts,
            calls.astype(np.float64),
            *_extrapolate(statistics, mean, _tail_length(calls, mean)),
            statistics,
        )

    @property
    def channels(self) -> int:
        return len(self.low)

    @property
    def power(self) -> Array:
        power: Array = self.variance + self.mean**2
        return power

    def held_by(self, channel_map: ChannelMap | None) -> "Distribution":
        if channel_map is None:
            return self
        return replace(
            self,
            low=channel_map.hold(self.low),
            high=channel_map.hold(self.high),
            mean=channel_map.hold(self.mean),
            variance=self.variance / np.square(channel_map.scale, dtype=np.float64),
            nonzero=np.where(channel_map.shift != 0, 1.0, self.nonzero),
            call_ranges=channel_map.hold(self.call_ranges),
            reach=channel_map.hold(self.reach),
            channel_map=channel_map,
        )

    @cached_property
    def _seen_bins(self) -> Bins:
        source = self.statistics
        channel, negative, position = np.nonzero(source.counts)
        key = source.top_keys[channel] - (BINS - 1) + position
        inner = np.where(position > 1, key_floor(key), 0).astype(np.float64)
        outer = np.where(position > 0, key_floor(key + 1), 0).astype(np.float64)
        edges = np.where(negative, (-outer, -inner), (inner, outer))
        edges = np.clip(edges, source.low[channel], source.high[channel])
        return edges, source.counts[channel, negative, position] * (position > 0), channel

    @property
    def _unseen_bins(self) -> Bins:
        source = self.statistics
        side, channel, step = np.nonzero(np.repeat(self.tails[..., None], _TAIL_BINS, 2))
        end = np.where(side, source.high[channel], source.low[channel])
        edges = np.sort(end + np.array([step, step + 1]) * self.tails[side, channel], axis=0)
        edges = np.clip(edges, source.low.min(), source.high.max())
        return edges, _UNSEEN_VALUES * (1 - np.exp(-1)) * np.exp(-step), channel

    def histogram(
        self, edges: Array, channel_weights: Array | None = None, *, unseen: bool = False
    ) -> Array:
        """The share of values between each two edges, exact zeros left out."""
        parts = [self._seen_bins, *([self._unseen_bins] if unseen else [])]
        ends, counts, channel = (np.concatenate(field, -1) for field in zip(*parts, strict=True))
        if self.channel_map is not None:
            ends = (ends - self.channel_map.shift[channel]) / self.channel_map.scale[channel]
        (start, end), share = ends, counts / self.statistics.counts.sum()
        if channel_weights is not None:
            share = share * channel_weights[channel]
        # Each source bin is spread evenly over the target bins that it touches.
        size = len(edges) - 1
        unit = size / (edges[-1] - edges[0])
        first, last = (
            np.clip((e - edges[0]) * unit, 0, size - 1).astype(np.intp) for e in (start, end)
        )
        height = share / (last - first + 1)
        steps = np.bincount(first, height, size + 1) - np.bincount(last + 1, height, size + 1)
        shares: Array = np.maximum(np.cumsum(steps)[:size], 0)
        return shares


def _tail_length(call_ranges: Array, mean: Array) -> float:
    """From how much a channel's loudest call tends to outdo the next loudest."""
    if len(call_ranges) < _LEAST_CALLS:
        return _USUAL_TAIL_LENGTH
    second, first = np.sort(np.abs(call_ranges - mean).max(1), axis=0)[-2:]
    gaps = (first - second) / np.maximum(second, np.median(first) / 4 + 1e-30)
    return min(float(np.sqrt(np.mean(gaps**2))) / 2, _USUAL_TAIL_LENGTH)


def _extrapolate(statistics: TensorStatistics, mean: Array, length: float) -> tuple[Array, Array]:
    ends = np.array([statistics.low, statistics.high], np.float64)
    seen = statistics.counts[:, :, 1:].sum((1, 2))
    spans = np.abs(ends - mean)
    # A channel that hardly ever spoke may yet be as loud as the others.
    spans = np.maximum(spans, np.median(spans, axis=1, keepdims=True) * np.exp(-seen / _FEW_VALUES))
    tails = length * spans * [[-1], [1]]
    clipping = 2 * _UNSEEN_VALUES * length**2 / np.maximum(seen, 1)
    lengths = np.log(np.maximum(clipping / _ROUNDING_NOISE, 1))
    return tails, np.clip(ends + lengths * tails, ends[0].min(), ends[1].max())
