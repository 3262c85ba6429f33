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
_UNSEEN_VALUES = 32.0
_PEERS = 64  # channels of like size, whose tails are measured together
_TAIL_BINS = 8
_SILENCE_POWER = 8
_MOST_GROWTH = 8
_ROUNDING_NOISE = 1 / (12 * 255**2)
_RANGE_KINDS = 32  # of rows or calls, from the widest to the narrowest
_FINE_KEY_SHIFT = 17  # leaves 64 keys an octave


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
        return cls(
            statistics.axis,
            statistics.low.astype(np.float64),
            statistics.high.astype(np.float64),
            mean,
            np.maximum(power - mean**2, 0),
            1 - statistics.counts[:, :, 0].sum(1) / counts,
            *_extrapolate(statistics, mean),
            statistics,
        )

    @property
    def channels(self) -> int:
        return len(self.low)

    @property
    def power(self) -> Array:
        power: Array = self.variance + self.mean**2
        return power

    def rescaled_by(self, channel_map: ChannelMap | None) -> "Distribution":
        if channel_map is None:
            return self
        return replace(
            self,
            low=channel_map.apply(self.low),
            high=channel_map.apply(self.high),
            mean=channel_map.apply(self.mean),
            variance=self.variance / np.square(channel_map.scale, dtype=np.float64),
            nonzero=np.where(channel_map.shift != 0, 1.0, self.nonzero),
            reach=channel_map.apply(self.reach),
            channel_map=channel_map,
        )

    @property
    def rows(self) -> int:
        return int(self.statistics.counts[0].sum())

    @property
    def usual_range(self) -> Array:
        """(low or high, channel): about the square root of the rows lie beyond each end."""
        ends, _ = self._tail_values
        return ends[:, (ends.shape[1] - 1) // 2].astype(np.float64)

    @property
    def middle(self) -> Array:
        """Of each channel's bulk. Unlike the mean, it is not moved by a few loud rows."""
        ends, _ = self._tail_values
        middle: Array = ends[:, max(ends.shape[1] - 3, 0)].mean(0, dtype=np.float64)
        return middle

    def ends_of_groups(self, groups: int, channel_map: ChannelMap) -> Array:
        """(low or high, kind): how far from zero the ends of that many rows, or calls, may lie.

        This is a bound: at worst, each of the most extreme values is in a group of its own.
        """
        ends, counts = self._tail_values
        found = []
        for sign, rescaled in zip((-1, 1), channel_map.apply(ends), strict=True):
            sizes = np.maximum(sign * rescaled.astype(np.float32), 0).ravel()
            keys = np.maximum(sizes.view(np.int32), 0) >> _FINE_KEY_SHIFT
            sums = counts, counts * np.square(sizes, dtype=np.float64)
            passed, energy = (np.cumsum(np.bincount(keys.max() + 1 - keys, x)) for x in sums)
            powers = np.diff(np.interp(np.linspace(0, groups, _RANGE_KINDS + 1), passed, energy))
            found.append(np.sqrt(np.maximum(powers, 0) * _RANGE_KINDS / groups))
        return np.array(found)

    @cached_property
    def _tail_values(self) -> tuple[Array, Array]:
        """(low or high, level, channel), and how many values each entry stands for.

        The levels are a channel's most extreme value, the next one, the next two, four, and so on.
        """
        source, rows = self.statistics, self.rows
        cuts = np.minimum(np.r_[0, 2 ** np.arange((rows - 1).bit_length() + 1)], rows)
        ranks = (cuts[1:] + cuts[:-1] - 1) / 2
        outer = key_floor(source.top_keys[:, None] + np.arange(3 - BINS, 2))
        edges = np.c_[-outer[:, ::-1], np.zeros((self.channels, 2)), outer]
        edges = np.clip(edges, source.low[:, None], source.high[:, None])
        positive, negative = source.counts[:, 0], source.counts[:, 1]
        counts = np.c_[negative[:, :0:-1], negative[:, 0] + positive[:, 0], positive[:, 1:]]
        # With each channel's running count offset, one interpolation serves them all.
        starts = np.arange(self.channels) * (rows + 1.0)
        passed = (np.pad(counts.cumsum(1), ((0, 0), (1, 0))) + starts[:, None]).ravel()
        wanted = np.array([ranks + 1e-3, rows - 1e-3 - ranks])[..., None] + starts
        ends = np.interp(wanted, passed, edges.ravel()).astype(np.float32)
        return ends, np.repeat(np.diff(cuts), self.channels).astype(float)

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


def _extrapolate(statistics: TensorStatistics, mean: Array) -> tuple[Array, Array]:
    ends = np.array([statistics.low, statistics.high], np.float64)
    # With a single call there is no runner-up, and nothing says that the next stays in range.
    seconds = np.where(np.isfinite(statistics.runners_up.T), statistics.runners_up.T, mean)
    sides = np.array([[-1], [1]])
    spans, earlier = (np.maximum(sides * (values - mean), 0) for values in (ends, seconds))
    seen = np.maximum(statistics.counts[:, :, 1:].sum((1, 2)), 1)
    silence = statistics.counts[:, :, 0].sum(1) / statistics.counts.sum((1, 2))
    tails = np.array([_tail_lengths(*side, silence) for side in zip(spans, earlier, strict=True)])
    rounding = _ROUNDING_NOISE * (ends[1] - ends[0] + tails.sum(0)) ** 2 + 1e-300
    lengths = np.log(np.maximum(2 * _UNSEEN_VALUES * tails**2 / seen / rounding, 1))
    return sides * tails, np.clip(ends + sides * lengths * tails, ends[0].min(), ends[1].max())


def _tail_lengths(spans: Array, earlier: Array, silence: Array) -> Array:
    """Leave-one-out: the loudest call outdid the next by as much as a new call may outdo it.

    This is measured apart for channels of each size, since the quiet ones surprise the most.
    `silence` is each channel's share of exact zeros.
    """
    peers = np.array_split(np.argsort(earlier, kind="stable"), np.clip(len(spans) // _PEERS, 1, 8))
    sizes = np.maximum([np.median(earlier[group]) for group in peers], 1e-6 * spans.max() + 1e-30)
    # A channel that hardly ever spoke says little of its own size.
    floors = np.maximum(sizes[0] * silence**_SILENCE_POWER, 1e-30)
    gaps = (spans - earlier) / np.maximum(np.maximum(earlier, floors), spans / _MOST_GROWTH)
    growth = [np.sqrt(np.mean(gaps[group] ** 2)) + 1e-9 for group in peers]
    own = np.maximum(spans, floors)
    rates = np.exp(np.interp(np.log(own), np.log(sizes), np.log(growth)))
    tails: Array = np.minimum(own * rates, spans.max())
    return tails
