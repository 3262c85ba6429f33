"""Which columns of a table hold the texts."""

from collections.abc import Sequence
from pathlib import Path

from qtool.data import labels
from qtool.data.request import ReadRequest
from qtool.data.tables.cells import Cell, Row, as_text, is_nested, tidied
from qtool.data.tables.table import DataTable
from qtool.data.textfiles import folded
from qtool.data.texts.chat import CHAT_NAMES, TURN_NAMES
from qtool.errors import QtoolError

QUERY_NAMES = ("query", "question", "anchor")
POSITIVE_NAMES = ("positive", "positives", "pos", "positive_passages")
NEGATIVE_NAMES = ("negative", "negatives", "neg", "negative_passages")
TARGET_NAMES = ("target", "target_text", "summary", "translation", "completion", "output")
"""Of the text that an encoder-decoder should write."""
ANSWER_NAMES = ("answers", "answer", "answer_text")
_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "answer"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "answer"),
    ("query", "positive"),
    ("anchor", "positive"),
)
_SINGLE_NAMES = ("text", "sentence", "review", "content", "question", "query", "prompt", "source")
_PAIR_HALVES = {name for pair in _PAIR_NAMES for name in pair}


def open_table(path: Path, request: ReadRequest, parts: Sequence[Path] = ()) -> DataTable:
    names = [*_SINGLE_NAMES, *_PAIR_HALVES, *POSITIVE_NAMES, *NEGATIVE_NAMES, *ANSWER_NAMES]
    names += [*CHAT_NAMES, *TARGET_NAMES, *(name for pair in TURN_NAMES for name in pair)]
    names += [*labels.label_names(request), *(request.options.columns or ())]
    return DataTable(path, request.options, names, parts=parts)


def text_columns(table: DataTable, request: ReadRequest) -> tuple[list[int], int | None]:
    """One or two columns of text, and that of the label."""
    label_names = (
        TARGET_NAMES if request.stated.generates == "answer" else labels.label_names(request)
    )
    label = labels.label_column(table, request, label_names)
    given = request.options.columns or ()
    columns = [table.column(name, "--columns") for name in given] or _usual_columns(table, label)
    if not 1 <= len(columns) <= 2:
        raise QtoolError(
            f"Cannot tell which columns of {table.path} hold the text: it has "
            f"{table.columns_in_words()}. Name one, or two for pairs, with --columns."
        )
    if lists := [column for column in columns if column in table.nested]:
        raise QtoolError(
            f"{table.path} has lists or objects in {table.named(lists)}, where text is needed. "
            "Join them into one text, or name another column with --columns."
        )
    is_text = label in columns and request.options.label_column is None
    return columns, None if is_text else label


def required_text(table: DataTable, row: Row, column: int, cell: Cell = None) -> str:
    """The row's cell, or an item of it."""
    cell = row.cells[column] if cell is None else tidied(cell)
    if is_nested(cell) or not as_text(cell):
        raise QtoolError(
            f"{table.place(row, column)}: the text is missing. Fix or remove that row."
        )
    return as_text(cell)


def _usual_columns(table: DataTable, label: int | None) -> list[int]:
    for names in (*_PAIR_NAMES, *((name,) for name in _SINGLE_NAMES)):
        columns = [column for name in names if (column := table.find([name])) is not None]
        if len(columns) == len(names):
            return columns
    ignored = {*map(folded, labels.INDEX_NAMES), *_PAIR_HALVES, *POSITIVE_NAMES, *NEGATIVE_NAMES}
    others = [
        c for c, name in enumerate(table.header) if c != label and folded(name) not in ignored
    ]
    return others if len(others) == 1 else []
