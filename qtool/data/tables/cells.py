"""A table's cells. A CSV file has only text, while JSON and Parquet keep their types."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

Cell = Any

_MISSING_WORDS = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})


class Row(NamedTuple):
    line: int
    cells: list[Cell]
    """Text is stripped of spaces."""


def tidied(value: Cell) -> Cell:
    """Text as a CSV file's would be read. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    # JSON can spell half of a surrogate pair, which is not text.
    return unicodedata.normalize("NFC", value.strip().encode(errors="replace").decode())


def as_text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return json.dumps(cell) if isinstance(cell, int | float) else str(cell)


def is_missing(cell: Cell) -> bool:
    """For a cell where a number is expected."""
    return not is_nested(cell) and as_text(cell).lower() in _MISSING_WORDS


def is_nested(cell: Cell) -> bool:
    return isinstance(cell, list | dict | bytes)


def is_list(cell: Cell) -> bool:
    if isinstance(cell, str):
        return cell.startswith("[") and cell.endswith("]")
    return isinstance(cell, list)


def items_of(cell: Cell) -> list[Cell]:
    """The items of a list, or of one as JSON or NumPy prints it, or else the cell itself."""
    if isinstance(cell, list):
        return list(_flattened(cell)) or [cell]
    return (is_list(cell) and re.findall(r"[^\s,\[\]]+", cell)) or [cell]


def _flattened(items: list[Cell]) -> Iterator[Cell]:
    for item in items:
        yield from _flattened(item) if isinstance(item, list) else [item]
