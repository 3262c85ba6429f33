"""Which reader suits a file of text."""

from collections.abc import Sequence
from pathlib import Path

from qtool.data.request import ReadRequest, RunModel
from qtool.data.stream import Reader
from qtool.data.tables.table import TABLE_SUFFIXES
from qtool.data.texts.columns import open_table
from qtool.data.texts.outputs import finds_spans
from qtool.data.texts.questions import QuestionReader
from qtool.data.texts.rankings import RankingReader, ranking_columns
from qtool.data.texts.reader import TextReader
from qtool.data.texts.tokenizer import TextEncoder
from qtool.data.texts.windows import WindowReader


def open_texts(
    path: Path, parts: Sequence[Path], tokenizer: Path, request: ReadRequest, run: RunModel | None
) -> Reader:
    encoder = TextEncoder(tokenizer, request)
    is_table = parts or path.suffix.lower() in TABLE_SUFFIXES or request.options.columns
    table = open_table(path, request, parts) if is_table else None
    if request.stated.generates == "continuation":
        return WindowReader(table or path, encoder, request)
    if table is None or request.stated.generates:
        return TextReader(table or path, encoder, request, run)
    if finds_spans(request):
        return QuestionReader(table, encoder, request)
    if columns := ranking_columns(table, request):
        return RankingReader(table, columns, encoder, request)
    return TextReader(table, encoder, request, run)
