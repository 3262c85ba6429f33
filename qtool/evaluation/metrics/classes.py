"""Metrics that compare a chosen class with a label: for a sample, a token or a pixel."""

from functools import partial
from typing import Self

import numpy as np

from qtool.errors import QtoolError
from qtool.evaluation.intervals import GroupedSums
from qtool.evaluation.layout import Layout
from qtool.evaluation.metrics.base import (
    Change,
    SummedMetric,
    both,
    class_name,
    effect,
    label_of,
    ratio,
)
from qtool.evaluation.metrics.reading import VECTORS, Reading
from qtool.evaluation.metrics.registry import register
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

VOID_PIXEL = 255
INTEGER_OUTPUT_CLASSES = 1024
"""An output that holds the class itself does not say how many there are."""


def labelled_rows(sample: Sample, layout: Layout) -> tuple[Array, Array, Array]:
    """Both models' rows and their labels, without padding and ignored (negative) labels."""
    reference, quantized = map(layout.as_classes, both(sample, layout.name))
    labels, rows = label_of(sample), layout.all_rows(reference)
    if layout.channels > 1 and labels.squeeze().shape == reference.squeeze().shape:
        labels = layout.all_rows(labels.reshape(reference.shape)).argmax(1)
    if labels.dtype.kind in "US" or reference.dtype.kind in "OUS":
        return rows.astype(str), layout.all_rows(quantized).astype(str), _text(labels)
    other = layout.all_rows(quantized)
    if labels.size != len(rows):
        nearest = _nearest_pixels(sample, layout, reference, labels)
        rows, other = rows[nearest], other[nearest]
    labels = labels.ravel()
    if labels.dtype.kind == "f" and not (labels == np.rint(labels)).all():
        raise QtoolError(
            f"Sample {sample.name} has a label that is not a whole number, so it names no class. "
            "Name the task with --metric, such as mae."
        )
    labels = labels.astype(np.int64)
    if layout.signed_labels:
        labels = np.maximum(labels, 0)
        if rows.dtype.kind != "f":
            rows, other = np.maximum(rows, 0), np.maximum(other, 0)
    keep = labels >= 0
    if rows.dtype.kind == "i":  # a label that a model gives is a class, though it is negative
        keep |= (rows[:, 0] == labels) | (other[:, 0] == labels)
    if (real := layout.real(reference, sample)) is not None:
        keep &= real
    classes = max(layout.channels, 2) if reference.dtype.kind == "f" else None
    if len(labels) > 1 and not layout.tokens and (classes or 0) <= VOID_PIXEL:
        keep &= labels != VOID_PIXEL
    if classes and labels[keep].max(initial=0) >= classes:
        raise QtoolError(
            f"Sample {sample.name} has the label {labels[keep].max()}, but the output "
            f"{layout.name!r} has {classes} classes, counted from 0. "
            "Check the labels, or name the task with --metric."
        )
    return (rows, other, labels) if keep.all() else (rows[keep], other[keep], labels[keep])


def _text(labels: Array) -> Array:
    return labels.ravel().astype(str)


def _nearest_pixels(sample: Sample, layout: Layout, output: Array, labels: Array) -> Array:
    """For each pixel of a label map, the row of a smaller or larger output that covers it."""
    sizes = [size for axis, size in enumerate(output.shape) if axis not in (0, layout.channel_axis)]
    wanted = [size for size in labels.shape if size > 1]
    if layout.tokens or len(sizes) < 2 or len(sizes) != len(wanted) or len(output) != 1:
        raise QtoolError(
            f"Sample {sample.name} has labels of shape {list(labels.shape)}, which do not fit the "
            f"output {layout.name!r} of shape {list(output.shape[1:])}. "
            "Check the labels, or choose the output with --metric-output."
        )
    grid = [
        (2 * np.arange(to) + 1) * size // (2 * to) for size, to in zip(sizes, wanted, strict=True)
    ]
    return np.asarray(np.ravel_multi_index(np.ix_(*grid), sizes)).ravel()


@register("top1", "classification", aliases=("accuracy",), takes_text_labels=True)
@register("topK", "classification", pattern="top[1-9][0-9]{0,5}", needs=(VECTORS,))
@register("token_accuracy", "token classification", needs_labels=lambda r: not r.scores_next_token)
class Accuracy(SummedMetric):
    """How often the label is among the k best classes, for each named k.

    With no names it needs no labels, and only tells which samples changed their answer.
    """

    @classmethod
    def is_wanted(cls, reading: Reading, names: tuple[str, ...]) -> bool:
        is_single_class = reading.task == "classification" and not reading.is_multi_label()
        return is_single_class or bool(_ks(reading, names))

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        layout, ks = reading.layout, _ks(reading, names)
        self.sums_per_model = len(ks) + 1
        super().__init__(reading, tuple(ks))
        if ks:
            reading.check_first_class()
        self._ks, self._classes = tuple(ks.values()), reading.class_names
        self.compares_answers = not layout.tokens
        self._frequencies = np.zeros((2, max(layout.channels, 2)), np.int64)
        """Of each class, among the labels and among the float model's answers."""

    def add(self, sample: Sample) -> Change | None:
        layout, labels = self._layout, None
        if self.names:
            reference, quantized, labels = labelled_rows(sample, layout)
        else:
            reference, quantized = (
                layout.rows(outputs.get(layout.name, np.empty(0)), sample)
                for outputs in (sample.reference, sample.quantized)
            )
            if reference.shape != quantized.shape or not reference.size:
                return None
        before, after = layout.answers(reference), layout.answers(quantized)
        if labels is not None:
            hits = [self._hits(reference, before, labels), self._hits(quantized, after, labels)]
            self.sums.add(sample.position, hits)
            if reference.dtype.kind == "f":
                np.add.at(self._frequencies[0], labels, 1)
                np.add.at(self._frequencies[1], before, 1)
        if len(before) != 1 or before[0] == after[0]:
            return None
        label = None if labels is None else labels[0]
        return Change(
            effect(before[0] == label, after[0] == label),
            class_name(before[0], self._classes),
            class_name(after[0], self._classes),
            None if label is None else class_name(label, self._classes),
        )

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._frequencies += other._frequencies

    def results(self, level: float) -> dict[str, MetricResult]:
        found: dict[str, MetricResult] = {}
        for index, (name, k) in enumerate(zip(self.names, self._ks, strict=True)):
            chance, decisions = self._chance(k), self.sums.total[0, -1]
            found |= self.paired(name, ratio(index, -1), level, chance=chance, decisions=decisions)
        return found

    def warnings(self) -> list[str]:
        ignored = self.sums.samples - int(self.sums.total[0, -1])
        if ignored <= 0 or not self.compares_answers:
            return []
        return [
            f"{ignored:,} of {self.sums.samples:,} samples have a negative label, which means "
            "unlabelled, so the accuracy leaves them out."
        ]

    def _chance(self, k: int) -> float | None:
        """For top1, also what the float model's answers would score if they were shuffled."""
        if not (rows := self._frequencies[0].sum()):
            return None
        labels, answers = self._frequencies / rows
        is_mixed = k == 1 and labels.max() < 1
        return max(min(k / len(labels), 1), float(labels @ answers) if is_mixed else 0)

    def _hits(self, rows: Array, answers: Array, labels: Array) -> list[int]:
        hits = []
        for k in self._ks:
            right = answers == labels if k == 1 else (_places(rows, labels) < k) & (answers >= 0)
            hits.append(int(right.sum()))
        return [*hits, len(labels)]


def _ks(reading: Reading, names: tuple[str, ...]) -> dict[str, int]:
    """A language model's token_accuracy is counted beside its perplexity instead."""
    ks = {name: int(name.removeprefix("top")) for name in names if name != "token_accuracy"}
    if "token_accuracy" in names and not reading.scores_next_token:
        ks["token_accuracy"] = 1
    return ks


def _places(rows: Array, labels: Array) -> Array:
    """How many classes come before the label. Of equal scores the first wins, as in argmax."""
    score = rows[np.arange(len(rows)), labels][:, None]
    earlier = np.arange(rows.shape[1]) < labels[:, None]
    return np.asarray(((rows > score) | ((rows == score) & earlier)).sum(1))


@register("f1", "classification")
@register("miou", "segmentation")
class Overlap(SummedMetric):
    """`f1` and `miou`: means over the classes that occur in the labels or in the answers."""

    @classmethod
    def is_wanted(cls, reading: Reading, names: tuple[str, ...]) -> bool:
        return bool(names) and not reading.span_end

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        if "f1" in names:
            reading.check_first_class()
        self._classes = (
            max(self._layout.channels, 2) if reading.is_float else INTEGER_OUTPUT_CLASSES
        )
        self._multi_label = reading.is_multi_label()
        self.sums = GroupedSums(2, 3, self._classes)

    def add(self, sample: Sample) -> None:
        if self._multi_label:
            truth = label_of(sample).reshape(-1, self._classes) > 0
            outputs = (self._layout.all_rows(o) for o in both(sample, self._layout.name))
            chosen = [rows > self._layout.threshold for rows in outputs]
            counts = [[(c & truth).sum(0), c.sum(0), truth.sum(0)] for c in chosen]
        else:
            *models, labels = labelled_rows(sample, self._layout)
            answers = [self._layout.answers(rows).astype(np.int64) for rows in models]
            counts = [[self._count(x) for x in (a[a == labels], a, labels)] for a in answers]
        self.sums.add(sample.position, counts)

    def results(self, level: float) -> dict[str, MetricResult]:
        _, chosen, labelled = self.sums.total[0]
        decisions = labelled.sum()
        rows = self.sums.samples if self._multi_label else decisions
        found: dict[str, MetricResult] = {}
        for name in self.names:
            value, chance = partial(self._value, name), 0.0
            if np.count_nonzero(labelled) > 1:  # what the same answers would score if shuffled
                chance = value(np.stack([chosen * labelled / rows, chosen, labelled]))
            found |= self.paired(name, value, level, chance=chance, decisions=decisions)
        return found

    def _count(self, classes: Array) -> Array:
        if classes.max(initial=0) >= self._classes:
            raise QtoolError(
                f"{self.names[0]} counts {self._classes} classes of the output "
                f"{self._layout.name!r}, but met class {classes.max()}. "
                "Point --metric-output at the scores."
            )
        return np.bincount(classes[classes >= 0], minlength=self._classes)

    def _value(self, name: str, counts: Array) -> float:
        if name == "f1" and self._classes == 2 and not self._multi_label:
            counts = counts[:, 1:]  # the usual F1 of two classes is that of the positive one
        right, chosen, labelled = counts[:, counts[1] + counts[2] > 0]
        if name == "f1":
            return float(np.sum(2 * right / (chosen + labelled)) / np.float64(len(right)))
        return float(np.sum(right / (chosen + labelled - right)) / np.float64(len(right)))
