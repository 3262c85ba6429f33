"""YOLO label files: one a picture, with a line `class x y width height` for each object."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qtool.data.folders import files_under, suffix_of
from qtool.data.images.objects import Objects
from qtool.data.media.finder import comparable
from qtool.data.tables.numbers import required_number
from qtool.data.textfiles import numbered_lines
from qtool.errors import QtoolError

_ROUNDING_SLACK = 0.01


@dataclass(frozen=True)
class YoloFiles:
    folder: Path
    files: Sequence[Path | None]
    """One for each image. No file means no objects."""
    encoding: str | None = None
    has_keypoints: bool = False
    """What follows the box is keypoints, and no line is a polygon."""
    classes: Sequence[int | None] | None = None
    """The model's index for each class of the files, where the two differ."""

    def of(self, index: int, size: tuple[int, int] | None = None) -> Objects:
        path = self.files[index]
        lines = numbered_lines(path, self.encoding) if path else ()
        found = (self._object(line, f"{path}, line {number}") for number, line in lines)
        rows = np.array([row for row in found if row], np.float64).reshape(-1, 13)
        return Objects(rows[:, :5], outlines=rows[:, 5:])

    def _object(self, line: str, where: str) -> list[float] | None:
        """The class, the box and the outline. None for a class that the model lacks."""
        # Every value is below a thousand, so a comma can only be a decimal one.
        cells = [cell.replace(",", ".") for cell in line.split()]
        is_pose = self.has_keypoints or _shows_keypoints(cells[5:])
        if len(cells) < 5 or (len(cells) % 2 == 0 and not is_pose):
            raise QtoolError(
                f"{where} has {len(cells)} values. A YOLO label is `class x y width height`, which "
                "keypoints may follow, or a class and a polygon, separated by spaces. Fix it, or "
                "pass --no-labels."
            )
        kind, *values = (
            required_number(x, "point", where) for x in cells[: 5 if is_pose else None]
        )
        if not (kind.is_integer() and 0 <= kind < (len(self.classes or ()) or 1 << 24)):
            known = f"to {len(self.classes) - 1}" if self.classes else "up"
            raise QtoolError(
                f"{where}: the class {cells[0]} is not an index from 0 {known}. Fix that line."
            )
        if min(values) < -_ROUNDING_SLACK or max(values) > 1 + _ROUNDING_SLACK:
            raise QtoolError(
                f"{where} has a value outside 0 to 1. Give positions and sizes as fractions of the "
                "image, not in pixels."
            )
        if len(values) > 4:
            xs, ys = values[0::2], values[1::2]
            x1, y1, x2, y2 = min(xs), min(ys), max(xs), max(ys)
        else:
            x, y, width, height = values
            x1, y1, x2, y2 = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        outline = values if len(values) == 8 else [x1, y1, x2, y1, x2, y2, x1, y2]
        index = self.classes[int(kind)] if self.classes else kind
        return None if index is None else [index, x1, y1, x2, y2, *outline]


def _shows_keypoints(cells: Sequence[str]) -> bool:
    """Whether every third value is a keypoint's visibility: 0, 1 or 2."""
    marks = {cell.rstrip("0").rstrip(".") if "." in cell else cell for cell in cells[2::3]}
    is_marked = bool(cells) and len(cells) % 3 == 0 and marks <= {"0", "1", "2"}
    # A polygon along the image's edges has zeros and ones too.
    return is_marked and (len(cells) % 2 == 1 or "2" in marks)


def find_yolo_files(folder: Path, images: Sequence[str]) -> YoloFiles | None:
    """Beside the images, or under a `labels` folder that mirrors an `images` folder."""
    parts = folder.absolute().parts
    last = max((i for i, part in enumerate(parts) if part.lower() == "images"), default=None)
    mirror = None if last is None else Path(*parts[:last], "labels", *parts[last + 1 :])
    found = yolo_files_in(mirror, images) if mirror and mirror.is_dir() else None
    return found or yolo_files_in(folder, images)


def yolo_files_in(folder: Path, images: Sequence[str]) -> YoloFiles | None:
    texts = {comparable(name): name for name in files_under(folder) if suffix_of(name) == ".txt"}
    files = []
    for image in images:
        parts = (posixpath.splitext(comparable(image))[0] + ".txt").split("/")
        guesses = (
            parts,
            ["labels" if part == "images" else part for part in parts],
            [part for part in parts if part != "images"],
            ["labels", *parts],
        )
        name = next(filter(None, (texts.get("/".join(guess)) for guess in guesses)), None)
        files.append(folder / name if name else None)
    return YoloFiles(folder, files) if any(files) else None
