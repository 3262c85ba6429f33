"""Detectors: mean average precision, and agreement with the float model's detections."""

from collections import Counter
from dataclasses import replace
from typing import Self

import numpy as np

from qtool.data.details import Scene
from qtool.data.images.objects import upright_outlines
from qtool.errors import QtoolError
from qtool.evaluation.metrics.base import (
    Change,
    SummedMetric,
    class_name,
    label_of,
    paired,
    ratio,
)
from qtool.evaluation.metrics.boxes import Detections, iou, share_inside
from qtool.evaluation.metrics.precision import GROUPS, IOU_THRESHOLDS, Curves
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.results import Box, ClassResult, MetricResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

MAP_NAMES = ("map", "map50")
MIN_MAP_SCORE = 0.001
SAME_OBJECT_IOU = 0.5
NEAR_THRESHOLD = 0.8
"""A score of 0.24 for 0.26 is no lost object: a partner needs only this share of the threshold."""

_MOST_DRAWN = 40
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
        listed, own = len(reading.evidence.dataset.class_names or ()), self._head.classes
        if set(names) & set(MAP_NAMES) and listed and own and listed != own:
            raise QtoolError(
                f"The labels have {listed} classes, but the {self._head.kind} head has {own}, so "
                "qtool cannot tell which is which. Pass --classes with all the names in the "
                "model's order, or name the head with --yolo-head."
            )
        self._threshold = reading.options.score_threshold
        self._curves = (Curves(), Curves()) if set(names) & set(MAP_NAMES) else ()

    def add(self, sample: Sample) -> Change | None:
        near = self._threshold * NEAR_THRESHOLD
        floor = min(MIN_MAP_SCORE, near) if self._curves else near
        outputs = (each[self._head.output] for each in (sample.reference, sample.quantized))
        found = [self._head.detect(output, sample, floor) for output in outputs]
        for curves, detections in zip(self._curves, found, strict=False):
            curves.add(sample.position % GROUPS, *self._judged(detections, sample))
        before, after = (detections.above(self._threshold) for detections in found)
        kept_before = _partnered(before, found[1].above(near))
        kept_after = _partnered(after, found[0].above(near))
        kept = int(kept_before.sum() + kept_after.sum())
        count = len(before.scores) + len(after.scores)
        objects = len(before.scores)
        self.sums.add(sample.position, [[count, count, objects], [kept, count, objects]])
        if kept == count:
            return None
        boxes = self._drawn(before, kept_before), self._drawn(after, kept_after)
        return Change("changed", self._words(before), self._words(after), boxes=boxes)

    def merge(self, other: Self) -> None:
        super().merge(other)
        for mine, theirs in zip(self._curves, other._curves, strict=True):
            mine.merge(theirs)

    def results(self, level: float) -> dict[str, MetricResult]:
        found: dict[str, MetricResult] = {}
        if self._curves:
            reference, quantized = (
                _mean_over_classes(curves.precisions()) for curves in self._curves
            )
            used = 1 + np.array(sorted(self._curves[0].groups), np.int64)
            objects = self._curves[0].objects
            for name, columns in zip(MAP_NAMES, (slice(None), slice(1)), strict=True):
                a, b = reference[:, columns].mean(1), quantized[:, columns].mean(1)
                differences = (a - b)[used].tolist()
                found |= paired(name, a[0], b[0], differences, level, chance=0, decisions=objects)
        if objects := self.sums.total[0, 2]:
            found |= self.paired("detection_agreement", ratio(0, 1), level, decisions=objects)
        return found

    def by_class(self) -> list[ClassResult]:
        if not self._curves:
            return []
        before, after = (curves.precisions() for curves in self._curves)
        return [
            ClassResult(
                name=class_name(index, self._classes),
                objects=self._curves[0].objects_of(index).sum(),
                float=before[index][0].mean(),
                quantized=after[index][0].mean(),
            )
            for index in before
        ]

    def _judged(self, found: Detections, sample: Sample) -> tuple[Detections, Array, Array, Array]:
        """The detections, the labelled classes, and by threshold the hits and those in a crowd."""
        objects, scene = self._objects(sample), sample.detail
        boxes, crowds = objects[:, 1:], np.zeros((0, 5))
        if self._head.oriented:
            boxes = scene.outlines if isinstance(scene, Scene) else upright_outlines(boxes)
        elif isinstance(scene, Scene):
            clipped = found.boxes.clip(scene.area[:2] * 2, scene.area[2:] * 2)
            found, crowds = replace(found, boxes=clipped), scene.crowds
        hits = _matches(found, boxes, objects[:, 0], IOU_THRESHOLDS)
        inside = share_inside(found.boxes[:, :4], crowds[:, 1:])
        inside = (inside * (found.classes[:, None] == crowds[:, 0])).max(1, initial=0)
        return found, objects[:, 0], hits, ~hits & (inside[:, None] >= IOU_THRESHOLDS)

    def _drawn(self, found: Detections, is_kept: Array) -> tuple[Box, ...]:
        outlines = found.boxes if self._head.oriented else upright_outlines(found.boxes)
        order = np.argsort(is_kept, kind="stable")[:_MOST_DRAWN]
        return tuple(
            Box(
                tuple(outlines[row].tolist()),
                class_name(found.classes[row], self._classes),
                float(found.scores[row]),
                bool(is_kept[row]),
            )
            for row in order
        )

    def _objects(self, sample: Sample) -> Array:
        label = label_of(sample)
        if label.size and (label.ndim != 2 or label.shape[1] != 5):
            raise QtoolError(
                f"mAP needs rows of (class, x1, y1, x2, y2), and sample {sample.name} has labels "
                f"of shape {list(label.shape)}. Label the images with YOLO or COCO files."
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


def _partnered(found: Detections, others: Detections) -> Array:
    return _matches(found, others.boxes, others.classes, np.array([SAME_OBJECT_IOU]))[:, 0]


def _mean_over_classes(by_class: dict[int, Array]) -> Array:
    values = np.array([*by_class.values()]).reshape(-1, 1 + GROUPS, len(IOU_THRESHOLDS))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, 0) / np.isfinite(values).sum(0))
