"""COCO's JSON file of images, categories and boxes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from qtool.data.classes import Classes, known_classes
from qtool.data.conform import listing
from qtool.data.images.objects import Objects
from qtool.data.media.finder import Finder
from qtool.data.media.preprocessor import validated
from qtool.data.request import ReadRequest
from qtool.data.textfiles import numbered_lines, read_json
from qtool.errors import QtoolError
from qtool.notices import warn

_SAME_PROPORTIONS = 0.02


class _Image(pydantic.BaseModel):
    id: int | str
    file_name: str
    width: pydantic.PositiveInt
    height: pydantic.PositiveInt


class _Category(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    id: int
    name: str


class _Annotation(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = False


class _Document(pydantic.BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def coco_document(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """None for a table of labels, which may be JSON too."""
    if path.suffix.lower() != ".json":
        return None
    lines = (line for _, line in numbered_lines(path, encoding))
    first, second = next(lines, ""), next(lines, "")
    if not first.startswith("{") or (first.endswith("}") and second.startswith("{")):
        return None
    content: dict[str, Any] = read_json(path, encoding)
    return content if content.keys() & {"annotations", "categories"} else None


class CocoLabels:
    def __init__(
        self, path: Path, content: dict[str, Any], images: Sequence[str], request: ReadRequest
    ) -> None:
        self._path, document = path, validated(content, _Document, path)
        self.inferred = [f"The labels are the COCO boxes of {path}."]
        listed = self._listed(document.images, images)
        self.names = [images[index] for index in sorted(listed)]
        """The images that the file lists."""
        self._images = [listed[index] for index in sorted(listed)]
        classes = self._classes(sorted(document.categories, key=lambda x: x.id), request)
        known = {str(image.id) for image in document.images}
        rows = defaultdict(list)
        for number, found in enumerate(document.annotations, 1):
            if found.category_id not in classes or str(found.image_id) not in known:
                raise QtoolError(
                    f"{path}: annotation {number} has the category {found.category_id} and the "
                    f"image {found.image_id}, and the file lists only one of them or neither. "
                    "Fix or remove that annotation."
                )
            if (index := classes[found.category_id]) is not None:
                x, y, width, height = found.bbox
                box = index, x, y, x + width, y + height, bool(found.iscrowd)
                rows[str(found.image_id)].append(box)
        self._rows = [np.array(rows[str(x.id)], float).reshape(-1, 6) for x in self._images]
        if (corners := np.concatenate(self._rows)[:, 1:5]).size and corners.max() <= 1.01:
            raise QtoolError(f"The boxes of {path} are fractions of the image. COCO's are pixels.")

    def of(self, index: int, size: tuple[int, int] | None = None) -> Objects:
        image, rows = self._images[index], self._rows[index]
        if size and not math.isclose(
            size[0] * image.width, size[1] * image.height, rel_tol=_SAME_PROPORTIONS
        ):
            raise QtoolError(
                f"{self._path} says that {image.file_name} is {image.width} wide and "
                f"{image.height} high, but it is {size[1]} wide and {size[0]} high. "
                "It may have been turned or cropped since it was labelled."
            )
        boxes = rows[:, :5] / (1, *(image.width, image.height) * 2)
        return Objects(boxes[rows[:, 5] == 0], boxes[rows[:, 5] == 1])

    def _listed(self, described: Sequence[_Image], images: Sequence[str]) -> dict[int, _Image]:
        finder, listed = Finder(images), dict[int, _Image]()
        if len({str(image.id) for image in described}) < len(described):
            raise QtoolError(f"{self._path} has two images with one id. Give each its own.")
        for image in described:
            found = finder.find(image.file_name)
            if len(found) > 1 or (found and found[0] in listed):
                raise QtoolError(
                    f"{self._path}: {image.file_name[:200]!r} is listed twice, or matches several "
                    "images. Name each image once, by its path inside the folder."
                )
            listed |= dict.fromkeys(found, image)
        if not listed:
            raise QtoolError(
                f"{self._path} lists none of the images, such as {images[0]!r}. It has "
                f"{listing([image.file_name for image in described], 3)}."
            )
        if absent := len(described) - len(listed):
            self.inferred.append(f"{absent:,} of its images are not in the folder.")
        if unlisted := [name for index, name in enumerate(images) if index not in listed]:
            warn(f"Not scored, since {self._path} does not list them: {listing(unlisted, 3)}.")
        return listed

    def _classes(self, categories: list[_Category], request: ReadRequest) -> dict[int, int | None]:
        """By category id, which may have gaps."""
        names = tuple(category.name for category in categories)
        model = known_classes(request)
        self.classes = model or Classes(names, str(self._path))
        found = self.classes.matching(names, str(self._path))
        by = "by name" if found != list(range(len(names))) else "in the order of their ids"
        self.inferred += [*self.classes.inferred, f"Its categories are the model's classes, {by}."]
        if unknown := [name for name, index in zip(names, found, strict=True) if index is None]:
            self.inferred.append(f"The model has no class for {listing(unknown, 3)}: left out.")
        return {category.id: index for category, index in zip(categories, found, strict=True)}
