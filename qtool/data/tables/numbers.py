"""Numbers in a table's cells, with a decimal point or a decimal comma."""

import decimal
import math
import re
import unicodedata
from collections.abc import Iterable

from qtool.data.options import Decimal
from qtool.data.tables.cells import Cell, as_text
from qtool.errors import QtoolError

_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ", '"), "comma": (",", ". '")}
_PATTERNS = {
    style: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for style, (mark, groups) in _MARKS.items()
}
_TO_PYTHON = {style: str.maketrans(mark, ".", groups) for style, (mark, groups) in _MARKS.items()}
TRUTH_VALUES = {"false": 0, "true": 1}


def parse_number(cell: Cell, style: Decimal) -> float | None:
    """None for what is no finite number. An integer that the file stores as one stays exact."""
    if isinstance(cell, int):
        return int(cell) if abs(cell) < 1e308 else None
    if isinstance(cell, float | decimal.Decimal):
        return float(cell) if math.isfinite(cell) else None
    if not isinstance(cell, str):
        return None
    if cell.isalpha():
        truth = TRUTH_VALUES.get(cell.lower())
        return None if truth is None else float(truth)
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if not _PATTERNS[style].fullmatch(cell):
        return None
    value = float(cell.translate(_TO_PYTHON[style]))
    return value if math.isfinite(value) else None


def any_number(cell: Cell) -> float | None:
    """In whichever style can read it."""
    value = parse_number(cell, "point")
    return parse_number(cell, "comma") if value is None else value


def is_number(cell: Cell) -> bool:
    return any_number(cell) is not None


def required_number(cell: Cell, style: Decimal, where: str) -> float:
    value = parse_number(cell, style)
    if value is None:
        text = as_text(cell)
        found = f"{text[:60]!r} is not a finite number" if text else "the value is missing"
        mixed = f" with a decimal {style}, like the others" if is_number(cell) else ""
        raise QtoolError(f"{where}: {found}{mixed}. Fix or remove that row.")
    return value


def decimal_style(cells: Iterable[tuple[str, str]], commas_likely: bool) -> Decimal:
    """Decided by the first (place, cell) that only one style can read; `1,234` suits both."""
    doubt = None
    for where, cell in cells:
        point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
        if (point is None) != (comma is None):
            return "point" if comma is None else "comma"
        if point != comma and (commas_likely or "," in cell):
            doubt = doubt or f"{where}: {cell!r} may be {point:g} or {comma:g}"
    if doubt:
        raise QtoolError(f"{doubt}. Say which with --decimal point or --decimal comma.")
    return "point"
