"""A table's column of labels: class indices, class names or scores."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qtool.data.classes import Classes, known_classes
from qtool.data.conform import listing
from qtool.data.request import ReadRequest
from qtool.data.tables.cells import Cell, as_text
from qtool.data.tables.numbers import is_number, required_number
from qtool.data.tables.table import DataTable
from qtool.data.textfiles import folded
from qtool.errors import QtoolError
from qtool.signature import Array

LABEL_NAMES = ("label", "labels", "target", "class", "class_id", "class_name", "gold_label")
POSSIBLE_LABEL_NAMES = ("score", "similarity", "category", "sentiment", "y")
"""These also name features."""
INDEX_NAMES = ("", "id", "idx", "index", "unnamed: 0", "__index_level_0__")


@dataclass(frozen=True)
class Labels:
    values: Array
    classes: Classes | None = None
    inferred: tuple[str, ...] = ()


def label_names(request: ReadRequest) -> list[str]:
    return [*LABEL_NAMES, *POSSIBLE_LABEL_NAMES, *filter(None, [request.options.label_column])]


def label_column(table: DataTable, request: ReadRequest, names: Iterable[str]) -> int | None:
    """A --label-column may be missing from data that needs no labels, such as calibration's."""
    given = request.options.label_column
    if given is None:
        return table.find(names)
    if request.with_labels or given.isdecimal():
        return table.column(given, "--label-column")
    return table.find([given])


def read_labels(table: DataTable, column: int, request: ReadRequest) -> Labels:
    if column in table.nested:
        raise QtoolError(
            f"The labels in {table.path} are lists or objects. Give one label a row, save them "
            "in an .npz, or pass --no-labels."
        )
    values, classes = _values(table, column, request)
    inferred = classes.inferred if classes else ()
    if request.options.label_column is None:
        inferred = (f"The labels are {table.named([column])} of {table.path}.", *inferred)
    return Labels(values, classes, inferred)


def read_transcripts(table: DataTable, column: int, request: ReadRequest) -> Labels:
    """A clip in which nobody speaks has an empty one."""
    if column in table.nested:
        raise QtoolError(f"{table.path} has no text in {table.named([column])}. Name another.")
    texts = np.array([as_text(row.cells[column]) for row in table.rows([column])], object)
    found = f"The right texts are {table.named([column])} of {table.path}."
    return Labels(texts, inferred=() if request.options.label_column else (found,))


def _values(table: DataTable, column: int, request: ReadRequest) -> tuple[Array, Classes | None]:
    cells = []
    first_seen: dict[Cell, str] = {}
    for row in table.rows([column]):
        cell = row.cells[column]
        cells.append(sys.intern(cell) if isinstance(cell, str) else cell)
        if not as_text(cell):
            raise QtoolError(
                f"{table.place(row, column)}: the label is missing. "
                "Fix or remove that row, or pass --no-labels."
            )
        if cell not in first_seen:
            first_seen[cell] = table.place(row, column)
    classes = known_classes(request)
    numbers = None
    if 2 * sum(map(is_number, first_seen)) >= len(first_seen):
        numbers = _numbers(table, column, first_seen, classes)
    if numbers is not None and (listed := table.class_names.get(column)):
        indices, classes = _through_names(listed, numbers, first_seen, classes, table)
    elif numbers is not None and not (classes and _are_own_numbers(request.stated.class_labels)):
        whole = all(number == int(number) and abs(number) < 2**53 for number in numbers.values())
        values = np.array([numbers[cell] for cell in cells], np.int64 if whole else np.float64)
        return values, classes
    elif classes:
        names = {c: as_text(c) if numbers is None else f"{numbers[c]:.15g}" for c in first_seen}
        by_name = classes.indices({names[cell]: where for cell, where in first_seen.items()})
        indices = {cell: by_name[name] for cell, name in names.items()}
    else:
        raise QtoolError(
            f"The labels in {table.path} are names ({listing(first_seen)}), and the model does not "
            "say which output is which. Pass --classes with the names in the model's order: "
            "a comma-separated list, a file with one a line, or a Hugging Face config.json."
        )
    return np.array([indices[cell] for cell in cells], np.int64), classes


def _are_own_numbers(labels: Sequence[str]) -> bool:
    """Whether a model's labels are numbers other than its classes' indices, such as 3, 5 and 7."""
    return all(map(is_number, labels)) and list(labels) != list(map(str, range(len(labels))))


def _numbers(
    table: DataTable, column: int, first_seen: Mapping[Cell, str], classes: Classes | None
) -> dict[Cell, float] | None:
    """None if the cells are class names that only look like numbers, such as 1, 2 and 3."""
    if classes and classes.has_all([as_text(cell) for cell in first_seen]):
        return None
    style = table.decimal([column])
    return {cell: required_number(cell, style, where) for cell, where in first_seen.items()}


def _through_names(
    listed: Sequence[str],
    numbers: Mapping[Cell, float],
    first_seen: Mapping[Cell, str],
    classes: Classes | None,
    table: DataTable,
) -> tuple[dict[Cell, int], Classes]:
    """The file's indices count its own list of classes, whose order may not be the model's."""
    own = Classes(tuple(listed), str(table.path))
    found: Sequence[int | None] = range(len(listed))
    if classes and not set(map(folded, listed)).isdisjoint(map(folded, classes.names)):
        found = classes.matching(listed, str(table.path))
        matched = f"The classes of {table.path} are matched to the model's by name."
        own = replace(classes, inferred=(*classes.inferred, matched))
    indices = {}
    for cell, number in numbers.items():
        index = -1 if number < 0 else found[int(number)] if number < len(found) else None
        if index is None:
            raise QtoolError(
                f"{first_seen[cell]}: the model has no class for the label {cell}. "
                "Remove those rows, or name the model's classes with --classes."
            )
        indices[cell] = index
    return indices, own
