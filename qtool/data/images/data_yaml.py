"""Ultralytics' data.yaml, which says where the images of each split are and names the classes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydantic
import yaml

from qtool.data.folders import files_under, natural_order, suffix_of
from qtool.data.images.decode import IMAGE_SUFFIXES
from qtool.data.media.items import FileItems
from qtool.data.media.preprocessor import validated
from qtool.data.textfiles import lines_of, numbered_lines
from qtool.errors import QtoolError, brief


class _Settings(pydantic.BaseModel):
    path: str | None = None
    train: str | list[str] | None = None
    val: str | list[str] = pydantic.Field(
        validation_alias=pydantic.AliasChoices("val", "validation")
    )
    names: list[str] | dict[int, str] = []
    kpt_shape: list[int] | None = None

    @pydantic.field_validator("path", "train", "val", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: object) -> object:
        return value or None


@dataclass(frozen=True)
class Split:
    path: Path
    items: FileItems
    names: tuple[str, ...]
    """Of the classes, in the order that the label files count them."""
    has_keypoints: bool
    lists: tuple[Path, ...]
    inferred: str


def read_split(path: Path, wanted: Literal["train", "val"], encoding: str | None) -> Split:
    """`val` stands in for a `train` that is absent. Nothing is downloaded."""
    try:
        # Every value stays text, so that classes called `no` or `007` keep their names.
        content = yaml.load("".join(lines_of(path, encoding)), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise QtoolError(f"{path} is not valid YAML: {brief(error, 200)}") from error
    settings = validated(content, _Settings, path)
    names = settings.names if isinstance(settings.names, dict) else dict(enumerate(settings.names))
    if set(names) != set(range(len(names))):
        raise QtoolError(f"{path} does not name a class for each index from 0 up. Fix `names`.")
    for split in dict.fromkeys((wanted, "val")):
        if places := _places(path, settings, getattr(settings, split)):
            break
    else:
        raise QtoolError(
            f"Cannot find the `val` images of {path}: {settings.val}. Set `path` in it to the data "
            "set's folder, or give the images' own folder as --data."
        )
    images = sorted({image for place in places for image in _images(place, encoding)})
    if not images:
        raise QtoolError(f"{places[0]}, the `{split}` split of {path}, holds no images.")
    folder = Path(os.path.commonpath([image.parent for image in images]))
    relative = sorted((image.relative_to(folder).as_posix() for image in images), key=natural_order)
    return Split(
        path,
        FileItems(folder, relative),
        tuple(names[index] for index in range(len(names))),
        settings.kpt_shape is not None,
        tuple(filter(Path.is_file, places)),
        f"The images are the `{split}` split of {path}, in {folder}.",
    )


def _places(path: Path, settings: _Settings, entries: str | list[str] | None) -> list[Path]:
    """A relative `path` may count from the file, from the folder above it, or from here."""
    listed = [entries] if isinstance(entries, str) else entries or []
    listed = [entry.replace("\\", "/") for entry in listed]
    own, root = path.absolute().parent, (settings.path or "").replace("\\", "/")
    starts = (own, own.parent, own / "datasets", Path.cwd(), Path.cwd() / "datasets")
    for folder in (*(start / root for start in starts if root), own):
        # Roboflow writes ../train/images for a folder that lies beside the file.
        for spelled in (listed, [entry.removeprefix("../") for entry in listed]):
            places = [Path(os.path.normpath(folder / entry)) for entry in spelled]
            if all(map(os.path.exists, places)):
                return places
    return []


def _images(place: Path, encoding: str | None) -> Iterator[Path]:
    """Of a folder, or of a text file that lists them."""
    if place.is_dir():
        yield from (place / x for x in files_under(place) if suffix_of(x) in IMAGE_SUFFIXES)
        return
    for number, line in numbered_lines(place, encoding):
        image = Path(os.path.normpath(place.parent / line.replace("\\", "/")))
        if not os.path.isfile(image):
            raise QtoolError(f"{place}, line {number}: there is no file {image}. Fix that line.")
        yield image
