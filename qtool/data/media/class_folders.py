"""Labels from the names of sub-folders, one for each class."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qtool.data.classes import Classes, known_classes
from qtool.data.conform import listing
from qtool.data.folders import natural_order
from qtool.data.labels import Labels
from qtool.data.request import ReadRequest
from qtool.data.tables.numbers import TRUTH_VALUES
from qtool.errors import QtoolError
from qtool.notices import warn


def labels_from_folders(folder: Path, names: Sequence[str], request: ReadRequest) -> Labels:
    if loose := [name for name in names if "/" not in name]:
        raise QtoolError(
            f"{folder} has class folders, but {listing(loose, 3)} lie in none. "
            "Move them into one, or pass --no-labels."
        )
    per_sample = [unicodedata.normalize("NFC", name.split("/")[0]) for name in names]
    places = {name: str(folder / name) for name in per_sample}
    classes = known_classes(request)
    numbers = {n: int(n) if n.isdecimal() else TRUTH_VALUES.get(n.lower(), -1) for n in places}
    if min(numbers.values()) >= 0 and not (classes and classes.has_all(places)):
        _check_numbered_folders(folder, numbers, request)
        indices, what = numbers, "class indices"
    else:
        classes = classes or _alphabetical(folder, list(places), request)
        indices, what = classes.indices(places), "class names"
    values = np.array([indices[name] for name in per_sample], np.int64)
    inferred = f"The labels are the sub-folders of {folder}, read as {what}."
    return Labels(values, classes, (inferred, *(classes.inferred if classes else ())))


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
