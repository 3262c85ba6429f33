"""Detectors: mean average precision, and agreement with the float model's detections."""

from array import array
from collections import Counter
from typing import Self

import numpy as np

from qtool.errors import QtoolError
from qtool.evaluation.metrics.base import (
    Change,
    SummedMetric,
    both,
    class_name,
    label_of,
    paired,
    ratio,
)
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.metrics.yolo import Detections, iou
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

MAP_NAMES = ("map", "map50")
MIN_MAP_SCORE = 0.001
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
SAME_OBJECT_IOU = 0.5
NEAR_THRESHOLD = 0.8
"""A score of 0.24 for 0.26 is no lost object: a partner needs only this share of the threshold."""

_GROUPS, _SCORE_BINS = 16, 1024
_RECALLS = np.linspace(0, 1, 101)
_HEAD = Need(
    "a YOLO head: [images, 4 + classes, anchors], with scores from 0 to 1", lambda r: bool(r.head)
)
_NOTHING_DETECTED = (
    "the float model detects nothing above --score-threshold. "
    "Check the images and their preprocessing"
)


@register("map", "detection", needs=(_HEAD,), undefined_since="the labels hold no objects")
@register("map50", "detection", needs=(_HEAD,), undefined_since="the labels hold no objects")
@register(
    "detection_agreement",
    "detection",
    needs_labels=False,
    needs=(_HEAD,),
    undefined_since=_NOTHING_DETECTED,
)
class Detection(SummedMetric):
    compares_answers, sums_per_model = True, 3

    @classmethod
    def is_wanted(cls, reading: Reading, names: tuple[str, ...]) -> bool:
        return bool(reading.head and (names or reading.task == "detection"))

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        assert reading.head is not None
        self._head, self._classes = reading.head, reading.class_names
        self._threshold = reading.options.score_threshold
        self._curves = (_Curves(), _Curves()) if set(names) & set(MAP_NAMES) else ()

    def add(self, sample: Sample) -> Change | None:
        near = self._threshold * NEAR_THRESHOLD
        floor = min(MIN_MAP_SCORE, near) if self._curves else near
        found = [self._head.detect(o, sample, floor) for o in both(sample, self._head.output)]
        for curves, detections in zip(self._curves, found, strict=False):
            curves.add(sample.position % _GROUPS, detections, self._objects(sample))
        before, after = (detections.above(self._threshold) for detections in found)
        kept = _partnered(before, found[1].above(near)) + _partnered(after, found[0].above(near))
        count = len(before.scores) + len(after.scores)
        objects = len(before.scores)
        self.sums.add(sample.position, [[count, count, objects], [kept, count, objects]])
        return None if kept == count else Change("changed", self._words(before), self._words(after))

    def merge(self, other: Self) -> None:
        super().merge(other)
        for mine, theirs in zip(self._curves, other._curves, strict=True):
            mine.merge(theirs)

    def results(self, level: float) -> dict[str, MetricResult]:
        found: dict[str, MetricResult] = {}
        if self._curves:
            reference, quantized = (curves.precisions() for curves in self._curves)
            used = 1 + np.array(sorted(self._curves[0].groups), np.int64)
            objects = self._curves[0].objects
            for name, columns in zip(MAP_NAMES, (slice(None), slice(1)), strict=True):
                a, b = reference[:, columns].mean(1), quantized[:, columns].mean(1)
                differences = (a - b)[used].tolist()
                found |= paired(name, a[0], b[0], differences, level, chance=0, decisions=objects)
        if objects := self.sums.total[0, 2]:
            found |= self.paired("detection_agreement", ratio(0, 1), level, decisions=objects)
        return found

    def _objects(self, sample: Sample) -> Array:
        label = label_of(sample)
        if label.size and (label.ndim != 2 or label.shape[1] != 5):
            raise QtoolError(
                f"mAP needs rows of (class, x1, y1, x2, y2), and sample {sample.name} has labels "
                f"of shape {list(label.shape)}. Label the images with YOLO .txt files."
            )
        objects = label.reshape(-1, 5)
        if self._head.classes and objects[:, 0].max(initial=0) >= self._head.classes:
            raise QtoolError(
                f"Sample {sample.name} has an object of class {objects[:, 0].max():g}, but the "
                f"{self._head.kind} head has {self._head.classes} classes, counted from 0. "
                "Check the labels, or name the head with --yolo-head."
            )
        return np.asarray(objects[objects[:, 0] >= 0])

    def _words(self, detections: Detections) -> str:
        counts = Counter(detections.classes.tolist()).most_common()
        prefix = "" if self._classes else "class "
        words = [f"{n} x {prefix}{class_name(index, self._classes)}" for index, n in counts[:3]]
        return ", ".join(words + ["..."] * (len(counts) > 3)) or "nothing"


def _matches(found: Detections, boxes: Array, classes: Array, thresholds: Array) -> Array:
    """[detections, thresholds]: best score first, each takes the nearest free box of its class."""
    overlaps = iou(found.boxes, boxes) * (found.classes[:, None] == classes)
    matched = np.zeros((len(overlaps), len(thresholds)), bool)
    free = np.ones((len(thresholds), len(boxes)), bool)
    for row in np.flatnonzero(overlaps.max(1, initial=0) >= thresholds[0]):
        offered = overlaps[row] * free
        matched[row] = offered.max(1) >= thresholds
        free[matched[row], offered.argmax(1)[matched[row]]] = False
    return matched


def _partnered(found: Detections, others: Detections) -> int:
    return int(_matches(found, others.boxes, others.classes, np.array([SAME_OBJECT_IOU])).sum())


class _Curves:
    """Precision against recall for each class and group of samples.

    Detections are only counted, in bins of their score. Hits cost 8 bytes each, and there are no
    more of them than a few for each labelled object.
    """

    def __init__(self) -> None:
        self.groups: set[int] = set()
        self._objects: Counter[tuple[int, int]] = Counter()
        self._counts: dict[int, Array] = {}
        self._hits: dict[int, array[int]] = {}

    @property
    def objects(self) -> int:
        return self._objects.total()

    def add(self, group: int, found: Detections, objects: Array) -> None:
        self.groups.add(group)
        self._objects.update((int(index), group) for index in objects[:, 0])
        matched = _matches(found, objects[:, 1:], objects[:, 0], IOU_THRESHOLDS)
        bits = matched @ (1 << np.arange(len(IOU_THRESHOLDS)))
        bins = np.clip((1 - found.scores) * _SCORE_BINS, 0, _SCORE_BINS - 1).astype(np.int64)
        for index in np.unique(found.classes).tolist():
            own = found.classes == index
            np.add.at(self._counts_of(index)[group], bins[own], 1)
            own &= bits > 0
            self._hits[index].extend((bits[own] * _GROUPS + group) * _SCORE_BINS + bins[own])

    def merge(self, other: "_Curves") -> None:
        self.groups |= other.groups
        self._objects += other._objects
        for index, counts in other._counts.items():
            self._counts_of(index)[:] += counts
            self._hits[index].extend(other._hits[index])

    def precisions(self) -> Array:
        """[1 + groups, thresholds]: mAP on all samples, then with each group left out."""
        sums, classes = np.zeros((1 + _GROUPS, len(IOU_THRESHOLDS))), np.zeros((1 + _GROUPS, 1))
        for index in sorted({index for index, _ in self._objects}):
            objects = np.array([self._objects[index, group] for group in range(_GROUPS)])
            counts, hits = self._counts_of(index), np.array(self._hits[index], np.int64)
            bits, groups = np.divmod(hits // _SCORE_BINS, _GROUPS)
            bins, at = np.unique(hits % _SCORE_BINS, return_inverse=True)
            right = np.zeros((_GROUPS, len(bins), len(IOU_THRESHOLDS)))
            np.add.at(right, (groups, at), bits[:, None] >> np.arange(len(IOU_THRESHOLDS)) & 1)
            curves = (right.cumsum(1), counts.cumsum(1, np.int64)[:, bins], objects)
            for row, parts in enumerate(zip(*map(_all_then_without_each, curves), strict=True)):
                if parts[2]:
                    sums[row] += _average_precisions(*parts)
                    classes[row] += 1
        with np.errstate(invalid="ignore"):
            return sums / classes

    def _counts_of(self, index: int) -> Array:
        if index not in self._counts:
            self._counts[index] = np.zeros((_GROUPS, _SCORE_BINS), np.uint32)
            self._hits[index] = array("q")
        return self._counts[index]


def _all_then_without_each(groups: Array) -> Array:
    total = groups.sum(0, keepdims=True)
    return np.concatenate([total, total - groups])


def _average_precisions(right: Array, found: Array, objects: int) -> list[float]:
    """COCO's rule: the mean, over 101 recalls, of the best precision at that recall or more."""
    precision = right / np.maximum(found, 1)[:, None]
    best = np.maximum.accumulate(np.pad(precision, ((0, 1), (0, 0)))[::-1])[::-1]
    needed = _RECALLS * objects - 1e-9
    return [best[hits.searchsorted(needed), t].mean() for t, hits in enumerate(right.T)]
