"""Finding an image folder's labels: in a table, in YOLO files or in its sub-folders' names."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qtool.data import labels
from qtool.data.classes import Classes, known_classes
from qtool.data.conform import listing
from qtool.data.folders import files_under, natural_order, suffix_of
from qtool.data.images.decode import IMAGE_SUFFIXES
from qtool.data.labels import Labels
from qtool.data.numbers import TRUTH_VALUES, is_number
from qtool.data.request import ReadRequest
from qtool.data.table import DataTable
from qtool.errors import QtoolError
from qtool.notices import warn

_TABLE_FILES = ("labels.csv", "labels.tsv", "labels.jsonl", "metadata.csv", "metadata.jsonl")
_FILE_NAMES = (
    "file",
    "filename",
    "file_name",
    "path",
    "filepath",
    "image",
    "image_id",
    "name",
    "id",
)


@dataclass(frozen=True)
class Labelling:
    names: Sequence[str]
    """The images to use."""
    labels: Labels | None = None
    box_files: Sequence[Path | None] | None = None
    files: tuple[Path, ...] = ()
    inferred: tuple[str, ...] = ()


def label_tables(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.lower() in _TABLE_FILES]


def find_labels(
    folder: Path, images: Sequence[str], others: Sequence[str], request: ReadRequest
) -> Labelling:
    if not request.with_labels:
        return Labelling(images)
    if request.options.labels:
        given = Path(request.options.labels)
        if not given.is_dir():
            return _from_table(given, images, request)
        if found := _from_yolo_folder(given, images):
            return found
        raise QtoolError(f"{given} has no .txt file named like an image of {folder}.")
    if len(tables := label_tables(others)) > 1:
        raise QtoolError(f"{folder} has the tables {listing(tables)}. Choose one with --labels.")
    if tables:
        return _from_table(folder / tables[0], images, request)
    if request.may_detect and (found := _find_yolo(folder, images)):
        return found
    classes = {name.split("/")[0] for name in images if "/" in name}
    if request.score_widths and len(classes) > (0 if request.options.classes else 1):
        return _from_sub_folders(folder, images, request)
    if tables := [name for name in others if suffix_of(name) in (".csv", ".tsv")]:
        warn(f"{folder / tables[0]} is not read. If it holds labels, pass it to --labels.")
    return Labelling(images)


def _from_table(path: Path, images: Sequence[str], request: ReadRequest) -> Labelling:
    finder = _Finder(images)

    def is_image(cell: str) -> bool:
        return suffix_of(cell) in IMAGE_SUFFIXES or bool(finder.find(cell))

    names = [*_FILE_NAMES, *labels.label_names(request)]
    table = DataTable(path, request.options, names, lambda cell: is_image(cell) or is_number(cell))
    first = next(table.rows()).cells
    label = labels.label_column(table, request, labels.label_names(request))
    candidates = [c for c, cell in enumerate(first) if c != label and is_image(cell)]
    named = table.find(_FILE_NAMES)
    candidates.sort(key=lambda c: (suffix_of(first[c]) not in IMAGE_SUFFIXES, c != named))
    file = candidates[0] if candidates else named
    if label is None and file is not None and table.width == 2:
        label = 1 - file
    if file is None or label is None:
        raise QtoolError(
            f"{path} needs a column of image names and one of labels, but has "
            f"{table.columns_in_words()}. Call them file and label, or pass --label-column."
        )
    rows: dict[int, int] = {}
    for position, row in enumerate(table.rows()):
        found = finder.find(row.cells[file])
        if len(found) != 1 or found[0] in rows:
            fault = "is listed twice" if len(found) == 1 else f"matches {len(found)} images"
            raise QtoolError(
                f"{table.place(row, file)}: {row.cells[file][:200]!r} {fault}. "
                "Name each image once, by its path inside the folder."
            )
        rows[found[0]] = position
    if unlisted := [name for index, name in enumerate(images) if index not in rows]:
        warn(f"Not scored, since {path} has no label for them: {listing(unlisted, 3)}.")
    read = labels.read_labels(table, label, request)
    order = sorted(rows)
    values = read.values[[rows[index] for index in order]]
    inferred = (*table.inferred, f"The images are named in {table.named([file])} of {path}.")
    listed = [images[index] for index in order]
    return Labelling(listed, replace(read, values=values), files=(path,), inferred=inferred)


class _Finder:
    """Finds images by path, by the end of a longer path, or by name with or without extension."""

    def __init__(self, images: Sequence[str]) -> None:
        self._paths: dict[str, list[int]] = defaultdict(list)
        self._names: dict[str, list[int]] = defaultdict(list)
        for index, image in enumerate(map(_comparable, images)):
            name = posixpath.basename(image)
            self._paths[image].append(index)
            for key in {name, posixpath.splitext(name)[0], posixpath.splitext(image)[0]}:
                self._names[key].append(index)

    def find(self, cell: str) -> list[int]:
        parts = _comparable(cell).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        by_path = next(filter(None, map(self._paths.get, endings)), None)
        return by_path or self._names.get("/".join(parts), [])


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


def _find_yolo(folder: Path, images: Sequence[str]) -> Labelling | None:
    """Beside the images, or under a `labels` folder that mirrors an `images` folder."""
    parts = folder.absolute().parts
    last = max((i for i, part in enumerate(parts) if part.lower() == "images"), default=None)
    mirror = None if last is None else Path(*parts[:last], "labels", *parts[last + 1 :])
    found = _from_yolo_folder(mirror, images) if mirror and mirror.is_dir() else None
    return found or _from_yolo_folder(folder, images)


def _from_yolo_folder(folder: Path, images: Sequence[str]) -> Labelling | None:
    texts = {_comparable(name): name for name in files_under(folder) if suffix_of(name) == ".txt"}
    files = []
    for image in images:
        parts = (posixpath.splitext(_comparable(image))[0] + ".txt").split("/")
        guesses = (
            parts,
            ["labels" if part == "images" else part for part in parts],
            [part for part in parts if part != "images"],
            ["labels", *parts],
        )
        name = next(filter(None, (texts.get("/".join(guess)) for guess in guesses)), None)
        files.append(folder / name if name else None)
    present = tuple(filter(None, files))
    inferred = f"The labels are the YOLO files in {folder}."
    if len(present) < len(files):
        inferred += f" {len(files) - len(present)} of the images have no file, and so no objects."
    return Labelling(images, None, files, present, (inferred,)) if present else None


def _from_sub_folders(folder: Path, images: Sequence[str], request: ReadRequest) -> Labelling:
    if loose := [name for name in images if "/" not in name]:
        raise QtoolError(
            f"{folder} has class folders, but {listing(loose, 3)} lie in none. "
            "Move them into one, or pass --no-labels."
        )
    per_image = [unicodedata.normalize("NFC", name.split("/")[0]) for name in images]
    places = {name: str(folder / name) for name in per_image}
    classes = known_classes(request)
    numbers = {n: int(n) if n.isdecimal() else TRUTH_VALUES.get(n.lower(), -1) for n in places}
    if min(numbers.values()) >= 0 and not (classes and classes.has_all(places)):
        _check_numbered_folders(folder, numbers, request)
        indices, what = numbers, "class indices"
    else:
        classes = classes or _alphabetical(folder, list(places), request)
        indices, what = classes.indices(places), "class names"
    values = np.array([indices[name] for name in per_image], np.int64)
    inferred = f"The labels are the sub-folders of {folder}, read as {what}."
    return Labelling(
        images, Labels(values, classes, (inferred, *(classes.inferred if classes else ())))
    )


def _check_numbered_folders(folder: Path, numbers: Mapping[str, int], request: ReadRequest) -> None:
    highest = max(numbers.values())
    if highest >= max(max(width or 1 << 31, 2) for width in request.score_widths):
        raise _needs_classes(folder, f"the model has no class {highest}")
    # torchvision and Keras number a full set of folders in the order of their names as text.
    as_text = sorted(numbers, key=str.lower)
    is_open = request.options.classes is None and len(numbers) == highest + 1
    if (
        is_open
        and request.fits_classes(len(numbers))
        and as_text != sorted(numbers, key=numbers.__getitem__)
    ):
        raise _needs_classes(folder, "training may have sorted them as 1, 2, 10 or as 1, 10, 2")


def _alphabetical(folder: Path, names: Sequence[str], request: ReadRequest) -> Classes:
    order = sorted(names)
    if not request.fits_classes(len(order)):
        fault = f"it has {len(order)} sub-folders and the model scores {request.score_widths[0]}"
        raise _needs_classes(folder, fault)
    if order != sorted(names, key=lambda name: natural_order(name.casefold())):
        raise _needs_classes(folder, "their order depends on how capitals or numbers are sorted")
    warn(
        f"Classes are taken in alphabetical order: {listing(order, 4)}. Pass --classes to confirm "
        "or change that."
    )
    return Classes(tuple(order), str(folder))


def _needs_classes(folder: Path, why: str) -> QtoolError:
    return QtoolError(
        f"Cannot tell the classes of the folders in {folder}: {why}. "
        "Pass --classes with all the names in the model's order, or --no-labels."
    )
