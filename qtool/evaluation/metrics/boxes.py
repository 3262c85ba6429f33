"""Boxes, and how far they overlap.

An upright box is a row (x1, y1, x2, y2). A turned one is a row of its four corners.
"""

from dataclasses import dataclass

import numpy as np

from qtool.signature import Array

NMS_IOU = 0.7
MAX_DETECTIONS = 300

_TINY = 1e-9


@dataclass(frozen=True)
class Detections:
    """Best score first, in the input's pixels."""

    boxes: Array
    scores: Array
    classes: Array

    def above(self, score: float) -> "Detections":
        return self.taking(self.scores >= score)

    def taking(self, rows: Array | slice) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows])

    def without_duplicates(self) -> "Detections":
        """Greedy non-maximum suppression within each class."""
        keep: list[int] = []
        left = np.arange(len(self.boxes))
        while len(left) and len(keep) < MAX_DETECTIONS:
            best, left = left[0], left[1:]
            keep.append(best)
            rivals = np.flatnonzero(self.classes[left] == self.classes[best])
            overlaps = iou(self.boxes[best, None], self.boxes[left[rivals]])[0]
            left = np.delete(left, rivals[overlaps > NMS_IOU])
        return self.taking(np.array(keep, np.int64))


def from_centres(boxes: Array, angles: Array | None = None) -> Array:
    """From rows of (x, y, width, height), turned by `angles` in radians."""
    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
    if angles is None:
        return np.hstack([centres - halves, centres + halves])
    along = np.column_stack([np.cos(angles), np.sin(angles)]) * halves[:, :1]
    across = np.column_stack([-np.sin(angles), np.cos(angles)]) * halves[:, 1:]
    return np.hstack(
        [centres + a * along + b * across for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    )


def iou(first: Array, second: Array) -> Array:
    """Of each box in `first` with each in `second`."""
    if first.shape[1] == 8:
        return _probable_iou(first, second)
    shared = _shared_area(first, second)
    return np.asarray(shared / np.maximum(_area(first)[:, None] + _area(second) - shared, _TINY))


def share_inside(boxes: Array, regions: Array) -> Array:
    """How much of each upright box lies in each region."""
    return np.asarray(_shared_area(boxes, regions) / np.maximum(_area(boxes), _TINY)[:, None])


def _area(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def _shared_area(first: Array, second: Array) -> Array:
    a, b = first[:, None], second[None]
    sides = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def _probable_iou(first: Array, second: Array) -> Array:
    """One less the Hellinger distance of the boxes' Gaussians, as `yolo val` compares them."""
    (centre_a, spread_a), (centre_b, spread_b) = _gaussians(first), _gaussians(second)
    mean = (spread_a[:, None] + spread_b) / 2
    apart = centre_a[:, None] - centre_b
    distance = (apart * np.linalg.solve(mean, apart[..., None])[..., 0]).sum(-1) / 8
    sizes = np.sqrt(np.outer(np.linalg.det(spread_a), np.linalg.det(spread_b)))
    likeness = np.exp(-distance) * np.sqrt(sizes / np.linalg.det(mean))
    return np.asarray(1 - np.sqrt(np.maximum(1 - likeness, 0)))


def _gaussians(boxes: Array) -> tuple[Array, Array]:
    """The mean and the covariance of the points of each rectangle."""
    corners = boxes.reshape(-1, 4, 2).astype(np.float64).clip(-1e5, 1e5)
    centres = corners.mean(1)
    offsets = corners - centres[:, None]
    return centres, np.einsum("nci,ncj->nij", offsets, offsets) / 12 + 1e-4 * np.eye(2)
