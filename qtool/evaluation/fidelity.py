"""How close one output stays to float: SQNR, worst-channel SQNR, cosine and agreement."""

import math
from collections.abc import Iterator

import numpy as np

from qtool.errors import QtoolError
from qtool.evaluation.damage import LOST_DB, ChannelDamage, ListDamage, SampleDamage
from qtool.evaluation.intervals import GroupedSums, interval, within
from qtool.evaluation.layout import Layout
from qtool.evaluation.results import Interval, OutputResult
from qtool.evaluation.samples import Sample
from qtool.measure.error import MAX_SQNR_DB, comparable, powers, sqnr_db
from qtool.signature import Array

_SIGNAL, _NOISE, _COSINE, _VECTORS, _AGREED, _COMPARED, _NOT_ZERO = range(7)
_MAX_CHANNELS = 1 << 19  # more than any vocabulary: a wider axis is a signal's length


class Fidelity:
    def __init__(self, layout: Layout, is_float: bool) -> None:
        self.layout = layout
        self._is_float = is_float
        self._sums = GroupedSums(7)
        self._channels: tuple[GroupedSums, ChannelDamage] | None = None
        if is_float and layout.channels <= _MAX_CHANNELS:
            sums = GroupedSums(2, layout.channels, max_groups=64)
            self._channels = sums, ChannelDamage(layout.channels)
        self._samples, self._lists = SampleDamage(), ListDamage()
        self.reshaped_samples = self.not_finite_samples = 0

    def add(self, sample: Sample) -> float | None:
        """Returns the sample's own SQNR."""
        reference = sample.reference.get(self.layout.name)
        quantized = sample.quantized.get(self.layout.name, np.empty(0))
        if reference is None or not (reference.size or quantized.size):
            return None
        same_shape = reference.shape == quantized.shape
        self.reshaped_samples += not same_shape
        if self.layout.is_list:
            self._lists.add(reference, quantized)
        expected = self.layout.rows(reference, sample)
        actual = self.layout.rows(comparable(reference, quantized), sample)
        if self._is_float and not same_shape:
            self.not_finite_samples += bool(np.isnan(quantized).any())
        values = np.zeros(7)
        values[_COMPARED] = len(expected) if same_shape else max(len(expected), 1)
        if same_shape and expected.size and self.layout.is_map:
            values[_AGREED], values[_COMPARED] = self.layout.overlap(expected, actual)
        elif same_shape and expected.size:
            answers = self.layout.answers(expected)
            values[_AGREED] = np.sum(answers == self.layout.answers(actual))
            values[_NOT_ZERO] = np.count_nonzero(answers)
        if self._is_float and expected.size:
            signal, noise, overlap, finite_parts, is_broken = powers(expected, actual)
            if finite_parts:
                self._check_reference(expected, sample)
                expected, actual = finite_parts
            self.not_finite_samples += is_broken
            values[_SIGNAL], values[_NOISE] = signal.sum(), noise.sum()
            values[_COSINE] = _cosine(values[_SIGNAL], values[_NOISE], overlap)
            values[_VECTORS] = 1
            self._samples.add(expected, actual, values[_SIGNAL], values[_NOISE])
            if len(signal) != self.layout.channels:
                self._channels = None  # an axis whose size varies holds no channels
            if self._channels:
                self._channels[0].add(sample.position, (signal, noise))
                self._channels[1].add(expected, actual, signal, noise)
        self._sums.add(sample.position, values)
        return sqnr_db(values[_SIGNAL], values[_NOISE]) if values[_VECTORS] else None

    def merge(self, other: "Fidelity") -> None:
        self._sums.merge(other._sums)
        if self._channels and other._channels:
            self._channels[0].merge(other._channels[0])
            self._channels[1].merge(other._channels[1])
        else:
            self._channels = None
        self.reshaped_samples += other.reshaped_samples
        self.not_finite_samples += other.not_finite_samples
        self._samples.merge(other._samples)
        self._lists.merge(other._lists)

    def collapse_signs(self) -> Iterator[str]:
        """Each reads on from the output's name. The plainest comes first."""
        total = self._sums.total
        if self.not_finite_samples:
            broken, samples = self.not_finite_samples, self._sums.samples
            yield f"is NaN or infinite in {broken:,} of {samples:,} samples"
        if self.layout.is_list:
            yield from self._lists.signs()
            return
        if total[_VECTORS] and (db := sqnr_db(total[_SIGNAL], total[_NOISE])) < LOST_DB:
            yield f"has an SQNR of {db:.1f} dB"
        yield from self._samples.signs()
        if self._channels:
            yield from self._channels[1].signs()

    @property
    def changed_answers(self) -> int:
        total = self._sums.total
        return int(total[_COMPARED] - total[_AGREED])

    @property
    def has_varying_channels(self) -> bool:
        """Then that axis is a length, and its largest value is no answer."""
        return self._is_float and self._channels is None

    @property
    def rows_per_sample(self) -> float:
        return float(self._sums.total[_COMPARED] / max(self._sums.samples, 1))

    def result(self, level: float) -> OutputResult:
        total = self._sums.total
        broken = self.reshaped_samples + self.not_finite_samples
        found: dict[str, object] = {"broken_samples": broken}
        # One number that never crosses zero is a quantity, and would agree whatever its value.
        one_sided = self.layout.channels == 1 and total[_NOT_ZERO] in (0, total[_COMPARED])
        is_quantity = self._is_float and not (self.layout.probabilities or self.layout.is_map)
        if total[_COMPARED] and not (one_sided and is_quantity):
            agreement = _agreement(total)
            replicates = self._sums.replicates(_agreement)
            bounds = interval(agreement, replicates, level, decisions=total[_COMPARED])
            kind = "threshold" if self.layout.channels == 1 else "top1"
            kind = "overlap" if self.layout.is_map else kind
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
        sums = self._channels[0]
        signal, noise = sums.total
        live = np.flatnonzero(signal)
        if not len(live):
            return None
        with np.errstate(over="ignore"):
            channel = int(live[np.argmax(noise[live] / signal[live])])
        return self._sqnr(sums, (channel,), level), channel

    def _sqnr(
        self, sums: GroupedSums, index: tuple[int, ...], level: float
    ) -> tuple[float, Interval | None]:
        if self.not_finite_samples:
            return -MAX_SQNR_DB, (-MAX_SQNR_DB, -MAX_SQNR_DB)

        def statistic(total: Array) -> float:
            return sqnr_db(total[_SIGNAL, *index], total[_NOISE, *index])

        value = statistic(sums.total)
        bounds = interval(value, sums.replicates(statistic), level, better=1)
        return value, within(bounds, -MAX_SQNR_DB, MAX_SQNR_DB)

    def _check_reference(self, expected: Array, sample: Sample) -> None:
        if np.isnan(expected).any() or not np.isfinite(expected).any():
            raise QtoolError(
                f"The float model gives {'NaN' if np.isnan(expected).any() else 'only infinities'} "
                f"in the output {self.layout.name!r} for sample {sample.name}, so there is nothing "
                "to compare with. Check the model and the preprocessing, or remove that sample."
            )


def _cosine(signal: float, noise: float, overlap: float) -> float:
    norms = math.sqrt(signal) * math.sqrt(max(signal + 2 * overlap + noise, 0))
    if not 0 < norms < math.inf:
        return float(noise == 0)
    return min(max((signal + overlap) / norms, -1), 1)


def _agreement(total: Array) -> float:
    return float(total[_AGREED] / total[_COMPARED])
