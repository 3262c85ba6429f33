"""From the output of a YOLO or DETR detector to detections."""

from dataclasses import dataclass

import numpy as np

from qtool.data.stated import Ultralytics
from qtool.evaluation.metrics.boxes import MAX_DETECTIONS, Detections, from_centres
from qtool.evaluation.samples import Sample
from qtool.signature import Array

_MAX_CANDIDATES = 30_000
_MOST_QUERIES = 1000
_LEAST_PIXELS = 4  # where no position is larger, positions are fractions of the image


@dataclass(frozen=True)
class Head:
    """Each row holds, by `kind`:

    v8: centre, size and class scores. v5: the same with objectness before the class scores.
    v10: corners, score and class, already free of duplicates.
    detr: centre and size, then class scores or a score and a class, free of duplicates.

    Mask coefficients, keypoints or an angle may follow.
    """

    output: str
    kind: str
    feature_axis: int
    classes: int
    """0 if neither the output nor the metadata says."""
    names_class: bool
    """A row has one score and a class, and not a score for each class."""
    normalised: bool
    """Boxes are fractions of the image."""
    oriented: bool
    """The last value is an angle, and a box is always a centre and a size."""

    def detect(self, output: Array, sample: Sample, min_score: float) -> Detections:
        """A box counts once for each class that scores enough."""
        rows = np.moveaxis(output[0], self.feature_axis - 1, -1)
        if self.names_class:
            scores = rows[:, 4:5]
        elif self.kind == "v5":
            scores = rows[:, 5 : 5 + self.classes] * rows[:, 4:5]
        else:
            scores = rows[:, 4 : 4 + self.classes]
        is_finite = np.isfinite(rows[:, :6].sum(1) + rows[:, -1])
        anchors, classes = np.nonzero((scores >= min_score) & is_finite[:, None])
        best = np.argsort(-scores[anchors, classes], kind="stable")[:_MAX_CANDIDATES]
        anchors, classes = anchors[best], classes[best]
        found = Detections(
            self._boxes(rows[anchors], sample),
            scores[anchors, classes].astype(np.float32),
            np.rint(rows[anchors, 5]).astype(np.int64) if self.names_class else classes,
        )
        if self.kind in ("v5", "v8"):
            return found.without_duplicates()
        return found if self.names_class else found.taking(slice(MAX_DETECTIONS))

    def _boxes(self, rows: Array, sample: Sample) -> Array:
        boxes = rows[:, :4].astype(np.float32)
        if self.normalised and (size := image_size(sample)):
            boxes *= np.tile(size[::-1], 2)
        if self.oriented:
            return from_centres(boxes, rows[:, -1])
        return boxes if self.kind == "v10" else from_centres(boxes)


def may_be_head(output: str, sample: Sample) -> bool:
    values = sample.reference[output]
    return values.ndim == 3 and values.dtype.kind == "f" and image_size(sample) is not None


def head_of(
    output: str, sample: Sample, kind: str | None, stated: Ultralytics | None, certain: bool
) -> Head | None:
    """The head, if the float output looks like one. `certain`: the user or the labels say so."""
    values, size = sample.reference[output], image_size(sample)
    if size is None or not may_be_head(output, sample):
        return None
    stated = None if stated and stated.task == "classify" else stated
    cells = sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in (8, 16, 32))
    for axis in sorted((1, 2), key=lambda axis: values.shape[axis]):
        rows = np.moveaxis(values[0], axis - 1, -1)
        if rows.shape[1] < 5:
            continue
        in_pixels = bool(np.abs(rows[:, :4]).max(initial=0) > _LEAST_PIXELS or not rows.any())
        has_grid = len(rows) in (cells, 3 * cells)
        has_class = axis == 2 and not has_grid and _names_class(rows)
        found = kind or _kind(rows, axis, cells, stated, has_class, in_pixels)
        names_class = found == "v10" or (found == "detr" and has_class)
        first = 5 if found == "v5" else 4
        classes = (
            len(stated.names) if stated else 0 if names_class else _score_count(rows[:, first:])
        )
        end = 6 if names_class else first + classes
        scores = rows[:, 4 : 5 if names_class else end]
        if not first < end <= rows.shape[1] or not ((scores >= 0) & (scores <= 1)).all():
            continue
        extras = rows.shape[1] - end
        is_sized = found == "v10" or bool((rows[:, 2:4] >= 0).all())
        is_plain = in_pixels and is_sized and rows.any() and (has_grid or not extras)
        if certain or stated or is_plain:
            oriented = stated.task == "obb" if stated else extras == 1
            return Head(output, found, axis, classes, names_class, not in_pixels, oriented)
    return None


def image_size(sample: Sample) -> tuple[int, int] | None:
    """Height and width of the image input."""
    for feed in sample.feeds.values():
        if feed.ndim == 4:
            first = 2 if feed.shape[1] <= feed.shape[3] else 1
            return feed.shape[first], feed.shape[first + 1]
    return None


def _kind(
    rows: Array, axis: int, cells: int, stated: Ultralytics | None, has_class: bool, in_pixels: bool
) -> str:
    if stated and (stated.is_detr or stated.is_filtered):
        return "detr" if stated.is_detr else "v10"
    if axis == 1 or rows.shape[1] == 5:
        return "v8"
    if has_class:
        # Read as corners, many of a DETR's boxes would end before they start.
        is_backwards = (rows[:, 2:4] < rows[:, :2]).any(1).sum() > len(rows) / 10
        return "detr" if is_backwards and rows.shape[1] != 7 else "v10"
    # v8 has one anchor for each cell of its three grids, and v5 has three.
    if len(rows) not in (cells, 3 * cells) and len(rows) <= _MOST_QUERIES and not in_pixels:
        return "detr"
    return "v5" if len(rows) != cells and len(rows) % 3 == 0 else "v8"


def _names_class(rows: Array) -> bool:
    """Whether the sixth value of each row is a class. Further scores would be fractions too."""
    is_whole = rows.shape[1] > 5 and bool((rows[:, 5] == np.rint(rows[:, 5])).all())
    return is_whole and (rows.shape[1] == 6 or not rows.any() or not _score_count(rows[:, 6:]))


def _score_count(columns: Array) -> int:
    """How many of the first columns stay from 0 to 1."""
    return int(np.cumprod(((columns >= 0) & (columns <= 1)).all(0)).sum())
