"""Cells that hold several texts. A CSV file has them as JSON, Python or NumPy printed them."""

import ast
import json
import re
from contextlib import suppress

from qtool.data.tables.cells import Cell, Row, as_text
from qtool.data.tables.table import DataTable
from qtool.errors import QtoolError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED = re.compile(r"""\[\s*\]$|\[\s*\{?\s*["'\u2018\u2019\u201c].*\]$|\{\s*["']""", re.DOTALL)
# NumPy puts no commas between items, and Python would join two texts into one.
# pandas writes Hugging Face's answers as {'text': array(['x'], dtype=object), ...}.
_PARTS = re.compile(rf"""({_QUOTED}|\}})(\s+(?=['"{{]))?|\barray(?=\()|,\s*dtype=[\w'<]+(?=\))""")


def listed(table: DataTable, row: Row, column: int) -> list[Cell]:
    """The items of a list, or else the cell alone. An empty cell has none."""
    cell = row.cells[column]
    # JSON and Parquet have lists of their own, so text there that only looks like one is text.
    is_printed = isinstance(cell, str) and _PRINTED.match(cell)
    if is_printed and (parsed := _parsed(cell)) is not None:
        cell = parsed
    elif is_printed and not table.has_types:
        raise QtoolError(
            f"{table.place(row, column)} looks like a list or an object, but cannot be read as "
            'one. Write it as JSON, such as ["a", "b"].'
        )
    return cell if isinstance(cell, list) else [cell] if as_text(cell) else []


def _parsed(text: str) -> Cell:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    python = _PARTS.sub(lambda part: (part[1] or "") + "," * bool(part[2]), text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(python)
    return None
