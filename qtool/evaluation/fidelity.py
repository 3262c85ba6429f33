"""How close one output stays to float: SQNR, worst-channel SQNR, cosine and agreement."""

import math

import numpy as np

from qtool.evaluation.intervals import GroupedSums, interval, within
from qtool.evaluation.layout import Layout
from qtool.evaluation.results import MAX_SQNR_DB, Interval, OutputResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

_SIGNAL, _NOISE, _COSINE, _VECTORS, _AGREED, _COMPARED, _NOT_ZERO = range(7)
_MAX_CHANNELS = 1 << 19  # more than any vocabulary: a wider axis is a signal's length
_BLOCK = 1 << 17  # elements: a block's error stays in the cache, and its float32 sums precise


def sqnr_db(signal: float, noise: float) -> float:
    """From sums of squares, within the report's cap."""
    if noise <= 0:
        return MAX_SQNR_DB
    if signal <= 0 or not math.isfinite(noise):
        return -MAX_SQNR_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -MAX_SQNR_DB), MAX_SQNR_DB)


class Fidelity:
    def __init__(self, layout: Layout, is_float: bool) -> None:
        self.layout = layout
        self.undefined_samples = 0
        """Where the float model itself gave NaN."""
        self._is_float = is_float
        self._sums = GroupedSums(7)
        self._channels: GroupedSums | None = None
        if is_float and layout.channels <= _MAX_CHANNELS:
            self._channels = GroupedSums(2, layout.channels, max_groups=64)
        self.reshaped_samples = self.not_finite_samples = 0

    def add(self, sample: Sample) -> float | None:
        """Returns the sample's own SQNR."""
        reference = sample.reference.get(self.layout.name)
        quantized = sample.quantized.get(self.layout.name, np.empty(0))
        if reference is None or not (reference.size or quantized.size):
            return None
        same_shape = reference.shape == quantized.shape
        self.reshaped_samples += not same_shape
        expected = self.layout.rows(reference, sample)
        actual = self.layout.rows(quantized, sample) if same_shape else np.zeros_like(expected)
        values = np.zeros(7)
        values[_COMPARED] = len(expected) if same_shape else max(len(expected), 1)
        if same_shape and expected.size:
            answers = self.layout.answers(expected)
            values[_AGREED] = np.sum(answers == self.layout.answers(actual))
            values[_NOT_ZERO] = np.count_nonzero(answers)
        if self._is_float and expected.size:
            signal, noise, overlap = self._powers(expected, actual)
            values[_SIGNAL], values[_NOISE] = signal.sum(), noise.sum()
            values[_COSINE] = _cosine(values[_SIGNAL], values[_NOISE], overlap)
            values[_VECTORS] = 1
            if len(signal) != self.layout.channels:
                self._channels = None  # an axis whose size varies holds no channels
            if self._channels:
                self._channels.add(sample.position, (signal, noise))
        self._sums.add(sample.position, values)
        return sqnr_db(values[_SIGNAL], values[_NOISE]) if values[_VECTORS] else None

    def merge(self, other: "Fidelity") -> None:
        self._sums.merge(other._sums)
        if self._channels and other._channels:
            self._channels.merge(other._channels)
        else:
            self._channels = None
        self.reshaped_samples += other.reshaped_samples
        self.not_finite_samples += other.not_finite_samples
        self.undefined_samples += other.undefined_samples

    def result(self, level: float) -> OutputResult:
        total = self._sums.total
        broken = self.reshaped_samples + self.not_finite_samples
        found: dict[str, object] = {"broken_samples": broken}
        # One number that never crosses zero is a quantity, and would agree whatever its value.
        one_sided = self.layout.channels == 1 and total[_NOT_ZERO] in (0, total[_COMPARED])
        if total[_COMPARED] and not (
            one_sided and self._is_float and not self.layout.probabilities
        ):
            agreement = _agreement(total)
            bounds = interval(agreement, self._sums.replicates(_agreement), level, total[_COMPARED])
            kind = "threshold" if self.layout.channels == 1 else "top1"
            found |= {
                "agreement": agreement,
                "agreement_interval": within(bounds, 0, 1),
                "agreement_kind": kind if self._is_float else "exact",
            }
        if total[_VECTORS]:
            overall = self._sqnr(self._sums, (), level)
            worst, channel = self._worst_channel(level) or (overall, None)
            found |= {
                "sqnr_db": overall[0],
                "sqnr_interval": overall[1],
                "worst_channel_sqnr_db": worst[0],
                "worst_channel_interval": worst[1],
                "worst_channel": channel,
                "channel_axis": None if channel is None else self.layout.channel_axis,
                "cosine": total[_COSINE] / total[_VECTORS],
            }
        return OutputResult.model_validate(found)

    def _worst_channel(self, level: float) -> tuple[tuple[float, Interval | None], int] | None:
        if self._channels is None or self.layout.channel_axis is None:
            return None
        signal, noise = self._channels.total
        live = np.flatnonzero(signal)
        if not len(live):
            return None
        with np.errstate(over="ignore"):
            channel = int(live[np.argmax(noise[live] / signal[live])])
        return self._sqnr(self._channels, (channel,), level), channel

    def _sqnr(
        self, sums: GroupedSums, index: tuple[int, ...], level: float
    ) -> tuple[float, Interval | None]:
        if self.not_finite_samples:
            return -MAX_SQNR_DB, (-MAX_SQNR_DB, -MAX_SQNR_DB)

        def statistic(total: Array) -> float:
            return sqnr_db(total[_SIGNAL, *index], total[_NOISE, *index])

        value = statistic(sums.total)
        bounds = interval(value, sums.replicates(statistic), level)
        return value, within(bounds, -MAX_SQNR_DB, MAX_SQNR_DB)

    def _powers(self, expected: Array, actual: Array) -> tuple[Array, Array, float]:
        with np.errstate(all="ignore"):
            exact = expected.size < _BLOCK or expected.dtype == np.float64
            found = _powers(expected, actual, np.float64 if exact else np.float32)
            if math.isfinite(found[0].sum() + found[1].sum()):
                return found
            # Masked logits are -inf in both models. A NaN of the quantized model alone is a fault.
            defined, sound = np.isfinite(expected), np.isfinite(actual)
            self.undefined_samples += bool(np.isnan(expected).any())
            self.not_finite_samples += bool((defined & ~sound).any())
            expected, actual = np.where(defined, expected, 0), np.where(defined & sound, actual, 0)
            return _powers(expected, actual, np.float64)


def _powers(expected: Array, actual: Array, dtype: type[np.floating]) -> tuple[Array, Array, float]:
    """Signal and error power of each channel, and the inner product of signal and error."""
    signal, noise, overlap = np.zeros((3, expected.shape[1]))
    step = max(_BLOCK // expected.shape[1], 8)
    for start in range(0, len(expected), step):
        block = expected[start : start + step].astype(dtype, copy=False)
        error = np.subtract(actual[start : start + step], block, dtype=dtype)
        signal += np.einsum("ij,ij->j", block, block)
        noise += np.einsum("ij,ij->j", error, error)
        overlap += np.einsum("ij,ij->j", block, error)
    return signal, noise, float(overlap.sum())


def _cosine(signal: float, noise: float, overlap: float) -> float:
    norms = math.sqrt(signal) * math.sqrt(max(signal + 2 * overlap + noise, 0))
    if not 0 < norms < math.inf:
        return float(noise == 0)
    return min(max((signal + overlap) / norms, -1), 1)


def _agreement(total: Array) -> float:
    return float(total[_AGREED] / total[_COMPARED])
