"""A table's column of labels: class indices, class names or scores."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qtool.data.classes import Classes, known_classes
from qtool.data.conform import listing
from qtool.data.numbers import is_number, required_number
from qtool.data.request import ReadRequest
from qtool.data.table import DataTable
from qtool.errors import QtoolError
from qtool.signature import Array

LABEL_NAMES = ("label", "labels", "target", "class", "class_id", "class_name", "gold_label")
POSSIBLE_LABEL_NAMES = ("score", "similarity", "category", "sentiment", "y")
"""These also name features."""
INDEX_NAMES = ("", "id", "idx", "index", "unnamed: 0")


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


def _values(table: DataTable, column: int, request: ReadRequest) -> tuple[Array, Classes | None]:
    cells = []
    first_seen: dict[str, str] = {}
    for row in table.rows():
        cells.append(cell := sys.intern(row.cells[column]))
        if not cell:
            raise QtoolError(
                f"{table.place(row, column)}: the label is missing. "
                "Fix or remove that row, or pass --no-labels."
            )
        if cell not in first_seen:
            first_seen[cell] = table.place(row, column)
    classes = known_classes(request)
    numeric = 2 * sum(map(is_number, first_seen)) >= len(first_seen)
    # Classes may be called 1, 2, 3.
    if classes and (not numeric or classes.has_all(first_seen)):
        indices = classes.indices(first_seen)
        return np.array([indices[cell] for cell in cells], np.int64), classes
    if not numeric:
        raise QtoolError(
            f"The labels in {table.path} are names ({listing(first_seen)}), and the model does not "
            "say which output is which. Pass --classes with the names in the model's order: "
            "a comma-separated list, a file with one a line, or a Hugging Face config.json."
        )
    style = table.decimal([column])
    numbers = {cell: required_number(cell, style, where) for cell, where in first_seen.items()}
    whole = all(number.is_integer() and abs(number) < 2**53 for number in numbers.values())
    values = np.array([numbers[cell] for cell in cells], np.int64 if whole else np.float64)
    return values, classes
