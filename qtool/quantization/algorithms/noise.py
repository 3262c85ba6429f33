"""Predicting the noise of quantization, and the channel scales that make it least.

Dividing an activation's channel by `s` and multiplying the weights that read it by `s` changes
nothing in float. In int8 it trades the activation's rounding error against the weights'.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qtool.graph.layers import Layer
from qtool.quantization.algorithms.compensation import noise_left
from qtool.quantization.distribution import Distribution
from qtool.quantization.effects import Effects
from qtool.quantization.formats import Format
from qtool.quantization.plan import ChannelMap, Quantizer
from qtool.quantization.rows import candidate_quantizers, steps_per_unit
from qtool.signature import Array

_SAMPLED_OUTPUTS = 256
_MAX_SPREAD = 4096.0
_TINY = 1e-30
_WEIGHT_LEVELS = 110.0  # pair-safe scales leave about this many steps up to the largest weight


Rounding = tuple[Distribution, Array]
"""A tensor, and what an error of power 1 in each of its channels costs each group of outputs."""


@dataclass(frozen=True)
class ReadingLayer:
    """What the noise of a layer's weights depends on."""

    peaks: Array
    """(group, some outputs, input): the largest magnitude over the taps."""
    reach: Array
    """(model's outputs, group, some outputs): what an error in each of those filters costs."""
    variance: Array

    @classmethod
    def of(cls, layer: Layer, effects: Effects) -> "ReadingLayer":
        filters, found = layer.filters(), effects.of_layer(layer)
        groups, outputs, _, taps = filters.shape
        some = slice(None, None, -(-outputs // _SAMPLED_OUTPUTS))
        peaks = np.abs(filters[:, some]).max(3)
        is_exact = filters[0, 0].size == 1 < groups  # each weight has a scale to itself
        share = 0 if is_exact else noise_left(effects.taps(layer))
        reach = found.output.reshape(-1, groups, outputs)[..., some]
        return cls(peaks, reach * (share * taps * outputs / peaks.shape[1]), found.variance)

    def weight_noise(self, scale: Array) -> Array:
        groups = len(self.peaks)
        largest = (self.peaks * scale.astype(np.float32).reshape(groups, 1, -1)).max(2)
        step_powers = np.square(largest / _WEIGHT_LEVELS, dtype=np.float64)
        # Bias correction removes what the channels' means add, so only variances count.
        inputs = (self.variance / scale**2).reshape(groups, -1).sum(1)
        noise: Array = (self.reach * step_powers).sum(2) @ inputs / 12
        return noise


@dataclass(frozen=True)
class Prediction:
    channel_map: ChannelMap
    rounding: Array
    """(rounding, model's outputs)"""
    weights: Array
    """(reader, model's outputs)"""

    @property
    def noise(self) -> float:
        return float(self.rounding.sum() + self.weights.sum())


class NoiseModel:
    """For quantized tensors that share their channels' scales, and the layers that read them."""

    def __init__(
        self, roundings: Sequence[Rounding], readers: Sequence[ReadingLayer], codes: Format
    ) -> None:
        self._roundings, self._readers, self._codes = roundings, readers, codes
        self._tensors = list(dict.fromkeys(tensor for tensor, _ in roundings))
        self._gain = np.sum([effect.sum(0) for _, effect in roundings], axis=0)
        self._ranges = np.array([tensor.reach for tensor in self._tensors])
        self._centres = self._ranges.mean((0, 1))

    @cached_property
    def unchanged(self) -> Prediction:
        return self.predict(ChannelMap.identity(len(self._gain)))

    def best(self, *, shift: bool = False, ceiling: float | None = None) -> Prediction:
        """With `ceiling`, no rescaled value may pass it and no channel shrink: see equalisation."""
        stacked = self._ranges
        offsets = self._centres if shift else np.zeros(len(self._gain))
        offsets = ChannelMap.near(np.ones(len(offsets)), offsets).shift
        found = [self.unchanged]
        for scale in self._candidates(stacked - offsets):
            if ceiling is not None:
                scale = np.minimum(scale * (stacked[:, 1] / scale).max() / ceiling, 1)
            found.append(self.predict(ChannelMap.near(np.maximum(scale, _TINY), offsets)))
        return min(found, key=lambda prediction: prediction.noise)

    def predict(self, channel_map: ChannelMap) -> Prediction:
        scale, is_shifted = channel_map.scale.astype(np.float64), channel_map.shift != 0
        powers = {tensor: self._step_power(tensor, channel_map) / 12 for tensor in self._tensors}
        rounding = [
            powers[tensor] * (effect @ (np.where(is_shifted, 1, tensor.nonzero) * scale**2))
            for tensor, effect in self._roundings
        ]
        weights = [reader.weight_noise(scale) for reader in self._readers]
        return Prediction(channel_map, np.array(rounding), np.array(weights))

    def row_quantizer(self, channel_map: ChannelMap) -> Quantizer | None:
        return None

    def _step_power(self, tensor: Distribution, channel_map: ChannelMap) -> float:
        """The mean square of the step between two codes."""
        low, high = channel_map.apply(tensor.reach)
        return float((high.max(initial=0) - low.min(initial=0)) / self._codes.steps) ** 2

    def _candidates(self, ranges: Array) -> Iterator[Array]:
        extent = extents(ranges)
        if not extent.any() or not self._gain.any():
            return
        deviation = np.sqrt(np.mean([reader.variance for reader in self._readers], axis=0))
        weight_rms = _floored(np.sqrt(self._gain / self._gain.max()))
        weight_peak = _floored(np.max([r.peaks.max(1).ravel() for r in self._readers], axis=0))
        for strength in (0.25, 0.5, 0.65, 0.8, 1.0):
            yield _centred(extent**strength / weight_peak ** (1 - strength))
        # The weights' noise alone is least at `balanced`; wide channels are scaled down from there.
        for weight in (weight_rms, weight_peak):
            balanced = np.sqrt(np.maximum(deviation, extent / 64) / weight)
            for level in np.quantile(extent / balanced, (0.2, 0.5, 0.75, 0.9, 0.97, 0.995, 1.0)):
                yield _centred(np.maximum(extent, level * balanced))


class RowNoiseModel(NoiseModel):
    """For a range in each row. The tensors are of typical tokens.

    A rare extreme coarsens only its own row, so channels are scaled by their usual values.
    """

    def __init__(
        self, roundings: Sequence[Rounding], readers: Sequence[ReadingLayer], codes: Format
    ) -> None:
        super().__init__(roundings, readers, codes)
        self._quantizers = candidate_quantizers(codes)
        self._steps_per_unit = np.array([steps_per_unit(each) for each in self._quantizers]).T
        self._ranges = np.array([tensor.usual_range for tensor in self._tensors])
        self._centres = np.mean([tensor.middle for tensor in self._tensors], axis=0)

    def row_quantizer(self, channel_map: ChannelMap) -> Quantizer | None:
        powers = [self._step_powers(tensor, channel_map) for tensor in self._tensors]
        return self._quantizers[int(np.sum(powers, axis=0).argmin())]

    def _step_power(self, tensor: Distribution, channel_map: ChannelMap) -> float:
        return float(self._step_powers(tensor, channel_map).min())

    def _step_powers(self, tensor: Distribution, channel_map: ChannelMap) -> Array:
        """With each of the candidate quantizers."""
        below, above = tensor.ends_of_groups(tensor.rows, channel_map)[..., None]
        low, high = self._steps_per_unit
        powers: Array = np.mean(np.maximum(-below * low, above * high) ** 2, axis=0)
        return powers


class CallNoiseModel(RowNoiseModel):
    """For one range in each of so many `calls`. The tensors are of all tokens as they are."""

    def __init__(
        self,
        roundings: Sequence[Rounding],
        readers: Sequence[ReadingLayer],
        codes: Format,
        calls: int,
    ) -> None:
        super().__init__(roundings, readers, codes)
        self._calls = calls

    def row_quantizer(self, channel_map: ChannelMap) -> Quantizer | None:
        return None

    def _step_powers(self, tensor: Distribution, channel_map: ChannelMap) -> Array:
        ends = tensor.ends_of_groups(min(self._calls, tensor.rows), channel_map)
        powers: Array = np.mean((ends.sum(0) / self._codes.steps) ** 2, keepdims=True)
        return powers


def extents(ranges: Array) -> Array:
    """From (tensor, low or high, channel): the width of tensor range that each channel needs."""
    low, high = np.minimum(ranges[:, 0], 0), np.maximum(ranges[:, 1], 0)
    low, high = low.min(0), high.max(0)
    alive = high > low
    if not alive.any():
        return np.zeros(len(low))
    upper = np.clip(np.median(high[alive] / (high - low)[alive]), 0.02, 0.98)
    extent = np.maximum(high / upper, -low / (1 - upper))
    return _floored(np.where(alive, extent, np.median(extent[alive])))


def _floored(values: Array) -> Array:
    floored: Array = np.maximum(values, values.max() / _MAX_SPREAD + _TINY)
    return floored


def _centred(scale: Array) -> Array:
    centred: Array = scale / np.median(scale)
    return centred


def decibels(ratio: float) -> float:
    return 10 * float(np.log10(max(ratio, _TINY)))
