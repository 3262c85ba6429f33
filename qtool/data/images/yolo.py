"""YOLO label files: one a picture, with a line `class x y width height` for each object."""

from pathlib import Path

import numpy as np

from qtool.data.images.prepare import ImagePosition
from qtool.data.numbers import required_number
from qtool.data.textfiles import numbered_lines
from qtool.errors import QtoolError
from qtool.signature import Array

_ROUNDING_SLACK = 0.01


def read_boxes(path: Path | None, encoding: str | None) -> Array:
    """Rows of (class, x1, y1, x2, y2), as fractions of the image. No file means no objects."""
    lines = numbered_lines(path, encoding) if path else ()
    boxes = [_box(line, f"{path}, line {number}") for number, line in lines]
    return np.array(boxes, np.float64).reshape(-1, 5)


def placed(boxes: Array, at: ImagePosition) -> Array:
    """The boxes in the input's pixels, without those that the crop cut away."""
    corners = boxes[:, 1:] * (at.resized[::-1] * 2) + (at.left, at.top) * 2
    corners = corners.clip(0, at.canvas[::-1] * 2)
    visible = (corners[:, 2:] > corners[:, :2]).all(axis=1)
    return np.column_stack([boxes[visible, 0], corners[visible]]).astype(np.float32)


def _box(line: str, where: str) -> tuple[float, ...]:
    cells = line.split()
    if len(cells) < 5 or len(cells) % 2 == 0:
        raise QtoolError(
            f"{where} has {len(cells)} values. A YOLO label is `class x y width height` or a class "
            "and a polygon, separated by spaces. Fix it, or pass --no-labels."
        )
    # Every value is below a thousand, so a comma can only be a decimal one.
    kind, *values = (required_number(cell.replace(",", "."), "point", where) for cell in cells)
    if not (kind.is_integer() and 0 <= kind < 1 << 24):
        raise QtoolError(f"{where}: the class {cells[0]} is not an index from 0 up. Fix that line.")
    if min(values) < -_ROUNDING_SLACK or max(values) > 1 + _ROUNDING_SLACK:
        raise QtoolError(
            f"{where} has a value outside 0 to 1. Give positions and sizes as fractions of the "
            "image, not in pixels."
        )
    if len(values) > 4:
        xs, ys = values[0::2], values[1::2]
        return kind, min(xs), min(ys), max(xs), max(ys)
    x, y, width, height = values
    return kind, x - width / 2, y - height / 2, x + width / 2, y + height / 2
