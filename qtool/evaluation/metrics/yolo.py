"""From the raw head of a YOLO-style detector to detections."""

from dataclasses import dataclass

import numpy as np

from qtool.evaluation.samples import Sample
from qtool.signature import Array

NMS_IOU = 0.7
MAX_DETECTIONS = 300
_MAX_CANDIDATES = 3000


@dataclass(frozen=True)
class Detections:
    """Best score first. Boxes are (x1, y1, x2, y2) in input pixels."""

    boxes: Array
    scores: Array
    classes: Array

    def above(self, score: float) -> "Detections":
        keep = self.scores >= score
        return Detections(self.boxes[keep], self.scores[keep], self.classes[keep])


@dataclass(frozen=True)
class Head:
    """Each anchor holds, by `kind`:

    v8: centre, size and class scores. v5: the same with objectness before the class scores.
    v10: corners, score and class, already free of duplicates.
    """

    output: str
    kind: str
    feature_axis: int
    classes: int
    normalised: bool
    """Boxes are fractions of the image."""

    def detect(self, output: Array, sample: Sample, min_score: float) -> Detections:
        rows = np.moveaxis(output[0], self.feature_axis - 1, -1)
        if self.kind == "v10":
            scores = rows[:, 4]
        else:
            class_scores = rows[:, 5:] * rows[:, 4:5] if self.kind == "v5" else rows[:, 4:]
            scores = class_scores.max(1)
        best = np.flatnonzero((scores >= min_score) & np.isfinite(rows[:, :6].sum(1)))
        best = best[np.argsort(-scores[best], kind="stable")[:_MAX_CANDIDATES]]
        boxes, scores = rows[best, :4].astype(np.float32), scores[best].astype(np.float32)
        if self.normalised and (size := image_size(sample)):
            boxes *= np.tile(size[::-1], 2)
        if self.kind == "v10":
            return Detections(boxes, scores, np.rint(rows[best, 5]).astype(np.int64))
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        classes = class_scores[best].argmax(1)
        keep = _without_duplicates(boxes, classes)
        return Detections(boxes[keep], scores[keep], classes[keep])


def head_of(output: str, sample: Sample, kind: str | None, certain: bool) -> Head | None:
    """The head, if the float output looks like one. `certain`: the user or the labels say so."""
    values, size = sample.reference[output], image_size(sample)
    if values.ndim != 3 or values.dtype.kind != "f" or not values.size or size is None:
        return None
    for axis in sorted((1, 2), key=lambda axis: values.shape[axis]):
        rows = np.moveaxis(values[0], axis - 1, -1)
        if rows.shape[1] < 5:
            continue
        found = kind or _kind(rows, axis, size)
        if rows.shape[1] < 6 and found != "v8":
            continue
        scores = rows[:, 4:5] if found == "v10" else rows[:, 4:]
        in_pixels = bool(np.abs(rows[:, :4]).max() > 4)
        sized = found == "v10" or rows[:, 2:4].min() >= 0
        if scores.min() >= 0 and scores.max() <= 1 and (certain or (in_pixels and sized)):
            classes = {"v8": rows.shape[1] - 4, "v5": rows.shape[1] - 5}.get(found, 0)
            return Head(output, found, axis, classes, normalised=not in_pixels)
    return None


def image_size(sample: Sample) -> tuple[int, int] | None:
    """Height and width of the image input."""
    for feed in sample.feeds.values():
        if feed.ndim == 4:
            first = 2 if feed.shape[1] <= feed.shape[3] else 1
            return feed.shape[first], feed.shape[first + 1]
    return None


def iou(first: Array, second: Array) -> Array:
    """Of each box in `first` with each in `second`."""
    a, b = first[:, None], second[None]
    sides = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0)
    shared = sides[..., 0] * sides[..., 1]
    return np.asarray(shared / np.maximum(_area(a) + _area(b) - shared, 1e-9))


def _area(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def _kind(rows: Array, axis: int, size: tuple[int, int]) -> str:
    if axis == 1 or rows.shape[1] == 5:
        return "v8"
    if rows.shape[1] == 6 and (rows[:, 5] == np.rint(rows[:, 5])).all():
        return "v10"
    # v8 has one anchor for each cell of its three grids, and v5 has three.
    cells = sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in (8, 16, 32))
    return "v5" if len(rows) != cells and len(rows) % 3 == 0 else "v8"


def _without_duplicates(boxes: Array, classes: Array) -> Array:
    """Greedy non-maximum suppression within each class."""
    keep: list[int] = []
    left = np.arange(len(boxes))
    while len(left) and len(keep) < MAX_DETECTIONS:
        best, left = left[0], left[1:]
        keep.append(best)
        rivals = np.flatnonzero(classes[left] == classes[best])
        left = np.delete(left, rivals[iou(boxes[best, None], boxes[left[rivals]])[0] > NMS_IOU])
    return np.array(keep, np.int64)
