"""The labelled objects of one image, and their place on the model's input."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from qtool.data.details import Scene
from qtool.data.images.prepare import ImagePosition
from qtool.signature import Array


@dataclass(frozen=True)
class Objects:
    """Positions are fractions of the image."""

    boxes: Array
    """Rows of (class, x1, y1, x2, y2)."""
    crowds: Array = field(default_factory=lambda: np.zeros((0, 5)))
    outlines: Array | None = None
    """Four corners for each box. None if every box is upright."""

    def placed(self, at: ImagePosition) -> tuple[Array, Scene]:
        """In the input's pixels, without what the crop cut away."""
        boxes, visible = _placed(self.boxes, at)
        outlines = upright_outlines(self.boxes[:, 1:]) if self.outlines is None else self.outlines
        x1, y1, x2, y2 = _placed(np.array([[0, 0, 0, 1, 1]]), at)[0][0, 1:].tolist()
        crowds = _placed(self.crowds, at)[0]
        return boxes, Scene((x1, y1, x2, y2), crowds, _in_pixels(outlines[visible], at))


class ObjectLabels(Protocol):
    def of(self, index: int, size: tuple[int, int] | None = None) -> Objects:
        """`size` is the image's real height and width, once they are known."""


def upright_outlines(boxes: Array) -> Array:
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]]


def _placed(boxes: Array, at: ImagePosition) -> tuple[Array, Array]:
    corners = _in_pixels(boxes[:, 1:], at).clip(0, at.canvas[::-1] * 2)
    visible = np.asarray((corners[:, 2:] > corners[:, :2]).all(axis=1))
    return np.column_stack([boxes[visible, 0], corners[visible]]).astype(np.float32), visible


def _in_pixels(points: Array, at: ImagePosition) -> Array:
    count = points.shape[1] // 2
    return np.asarray(points * (at.resized[::-1] * count) + (at.left, at.top) * count)
