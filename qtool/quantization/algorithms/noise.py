"""Predicting the noise of quantization, and the channel scales that make it least.

Dividing an activation's channel by `s` and multiplying the weights that read it by `s` changes
nothing in float. In int8 it trades the activation's rounding error against the weights'.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qtool.graph.layers import Layer
from qtool.quantization.distribution import Distribution
from qtool.quantization.formats import Format
from qtool.quantization.plan import ChannelMap, Quantizer
from qtool.quantization.rows import candidate_quantizers, steps_per_unit
from qtool.signature import Array

_SAMPLED_OUTPUTS = 256
_MAX_SPREAD = 4096.0
_TINY = 1e-30
_WEIGHT_LEVELS = 110.0  # pair-safe scales leave about this many steps up to the largest weight


@dataclass(frozen=True)
class ReadingLayer:
    """What the noise depends on in a layer that reads the channels."""

    gain: Array
    """How much of each input channel's noise power reaches the outputs."""
    peaks: Array
    """(group, some outputs, input): the largest magnitude over the taps."""
    variance: Array
    weights_per_peak: float

    @classmethod
    def of(cls, layer: Layer, distribution: Distribution, gain: Array) -> "ReadingLayer":
        filters = layer.filters()
        _, outputs, _, taps = filters.shape
        peaks = np.abs(filters[:, :: -(-outputs // _SAMPLED_OUTPUTS)]).max(3)
        # Relative to the layer's signal, so that several readers can be added up.
        signal = max(
            float(gain @ distribution.variance), 1e-6 * float(gain @ distribution.power), _TINY
        )
        return cls(
            gain / signal, peaks, distribution.variance, taps * outputs / peaks.shape[1] / signal
        )

    def weight_noise(self, scale: Array) -> float:
        groups = len(self.peaks)
        steps = (self.peaks * scale.astype(np.float32).reshape(groups, 1, -1)).max(
            2
        ) / _WEIGHT_LEVELS
        # Bias correction removes what the channels' means add, so only variances count.
        inputs = (self.variance / scale**2).reshape(groups, -1).sum(1)
        return (
            float(np.square(steps, dtype=np.float64).sum(1) @ inputs) / 12 * self.weights_per_peak
        )


@dataclass(frozen=True)
class Choice:
    channel_map: ChannelMap
    noise: float
    """Relative to the signal at the readers' outputs."""


class NoiseModel:
    """For quantized tensors that share their channels' scales, and the layers that read them."""

    def __init__(
        self,
        tensors: Sequence[Distribution],
        readers: Sequence[ReadingLayer],
        codes: Format,
        weight_share: float = 1.0,
    ) -> None:
        """`weight_share` is what error-compensated rounding leaves of the weights' noise."""
        self._readers, self._codes, self._weight_share = readers, codes, weight_share
        self._gain = np.sum([reader.gain for reader in readers], axis=0)
        self._nonzero = [tensor.nonzero for tensor in tensors]
        self._ranges = np.array([tensor.reach for tensor in tensors])
        self._centres = self._ranges.mean((0, 1))

    @cached_property
    def unchanged(self) -> Choice:
        return self.choice(ChannelMap.identity(len(self._gain)))

    def best(self, *, shift: bool = False, ceiling: float | None = None) -> Choice:
        """With `ceiling`, no rescaled value may pass it and no channel shrink: see equalisation."""
        stacked = self._ranges
        offsets = self._centres if shift else np.zeros(len(self._gain))
        offsets = ChannelMap.near(np.ones(len(offsets)), offsets).shift
        choices = [self.unchanged]
        for scale in self._candidates(stacked - offsets):
            if ceiling is not None:
                scale = np.minimum(scale * (stacked[:, 1] / scale).max() / ceiling, 1)
            choices.append(self.choice(ChannelMap.near(np.maximum(scale, _TINY), offsets)))
        return min(choices, key=lambda choice: choice.noise)

    def choice(self, channel_map: ChannelMap) -> Choice:
        scale = channel_map.scale.astype(np.float64)
        total = self._weight_share * sum(reader.weight_noise(scale) for reader in self._readers)
        for index, nonzero in enumerate(self._nonzero):
            rounded = np.where(channel_map.shift != 0, 1, nonzero)
            step_power = self._step_power(index, channel_map)
            total += step_power / 12 * float((rounded * scale**2) @ self._gain)
        return Choice(channel_map, float(total))

    def _step_power(self, tensor: int, channel_map: ChannelMap) -> float:
        """The mean square of the step between two codes."""
        low, high = channel_map.apply(self._ranges[tensor])
        return float((high.max(initial=0) - low.min(initial=0)) / self._codes.steps) ** 2

    def _candidates(self, ranges: Array) -> Iterator[Array]:
        extent = self._extents(ranges)
        if not extent.any() or not self._gain.any():
            return
        deviation = np.sqrt(np.mean([reader.variance for reader in self._readers], axis=0))
        weight_rms = _floored(np.sqrt(self._gain))
        weight_peak = _floored(np.max([r.peaks.max(1).ravel() for r in self._readers], axis=0))
        for strength in (0.25, 0.5, 0.65, 0.8, 1.0):
            yield _centred(extent**strength / weight_peak ** (1 - strength))
        # The weights' noise alone is least at `balanced`; wide channels are scaled down from there.
        for weight in (weight_rms, weight_peak):
            balanced = np.sqrt(np.maximum(deviation, extent / 64) / weight)
            for level in np.quantile(extent / balanced, (0.2, 0.5, 0.75, 0.9, 0.97, 0.995, 1.0)):
                yield _centred(np.maximum(extent, level * balanced))

    def _extents(self, ranges: Array) -> Array:
        """The width of tensor range that each channel needs."""
        low, high = np.minimum(ranges[:, 0], 0), np.maximum(ranges[:, 1], 0)
        low, high = low.min(0), high.max(0)
        alive = high > low
        if not alive.any():
            return np.zeros(len(low))
        upper = np.clip(np.median(high[alive] / (high - low)[alive]), 0.02, 0.98)
        extent = np.maximum(high / upper, -low / (1 - upper))
        return _floored(np.where(alive, extent, np.median(extent[alive])))


class RowNoiseModel(NoiseModel):
    """For a range in each row. `tensors` are of typical tokens, each with its tightness.

    A rare extreme coarsens only its own row, so channels are scaled by their usual values.
    """

    def __init__(
        self,
        tensors: Mapping[Distribution, float],
        readers: Sequence[ReadingLayer],
        codes: Format,
        weight_share: float,
    ) -> None:
        self._tensors, self._tightness = list(tensors), list(tensors.values())
        super().__init__(self._tensors, readers, codes, weight_share)
        self._quantizers = candidate_quantizers(codes)
        self._steps_per_unit = np.array([steps_per_unit(each) for each in self._quantizers]).T
        self._ranges = np.array([tensor.usual_range for tensor in tensors])
        self._centres = np.mean([tensor.middle for tensor in tensors], axis=0)

    def quantizer(self, channel_map: ChannelMap) -> Quantizer:
        powers = [self._step_powers(tensor, channel_map) for tensor in self._tensors]
        return self._quantizers[int(np.sum(powers, axis=0).argmin())]

    def _step_power(self, tensor: int, channel_map: ChannelMap) -> float:
        powers = self._step_powers(self._tensors[tensor], channel_map)
        return float(powers.min()) * self._tightness[tensor]

    def _step_powers(self, tensor: Distribution, channel_map: ChannelMap) -> Array:
        """With each of the candidate quantizers."""
        below, above = tensor.ends_of_groups(tensor.rows, channel_map)[..., None]
        low, high = self._steps_per_unit
        powers: Array = np.mean(np.maximum(-below * low, above * high) ** 2, axis=0)
        return powers


class CallNoiseModel(RowNoiseModel):
    """For one range in each of so many `calls`. `tensors` are of all tokens as they are."""

    def __init__(
        self,
        tensors: Mapping[Distribution, float],
        readers: Sequence[ReadingLayer],
        codes: Format,
        weight_share: float,
        calls: int,
    ) -> None:
        super().__init__(tensors, readers, codes, weight_share)
        self._calls = calls

    def _step_powers(self, tensor: Distribution, channel_map: ChannelMap) -> Array:
        ends = tensor.ends_of_groups(min(self._calls, tensor.rows), channel_map)
        powers: Array = np.mean((ends.sum(0) / self._codes.steps) ** 2, keepdims=True)
        return powers


def _floored(values: Array) -> Array:
    floored: Array = np.maximum(values, values.max() / _MAX_SPREAD + _TINY)
    return floored


def _centred(scale: Array) -> Array:
    centred: Array = scale / np.median(scale)
    return centred


def decibels(ratio: float) -> float:
    return 10 * float(np.log10(max(ratio, _TINY)))


def gain_db(before: Choice, after: Choice) -> float:
    return decibels(before.noise) - decibels(after.noise)
