"""Sentences or sentence pairs, from a table or from plain lines."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data import labels
from qtool.data.dataset import Batch
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.data.table import TABLE_SUFFIXES, DataTable
from qtool.data.textfiles import folded, numbered_lines
from qtool.data.tokenizer import TextEncoder
from qtool.errors import QtoolError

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
    ("query", "passage"),
    ("query", "document"),
)
_SINGLE_NAMES = ("text", "sentence", "review", "content", "question", "query")
_PAIR_HALVES = {name for pair in _PAIR_NAMES for name in pair}
# An output row at least this wide is an embedding; a pair classifier has a few scores.
_MIN_EMBEDDING_WIDTH = 32


class TextReader(Reader):
    def __init__(self, path: Path, tokenizer: Path, request: ReadRequest) -> None:
        self.where = str(path)
        self._path = path
        self._encoding = request.options.encoding
        self._encoder = TextEncoder(tokenizer, request.inputs)
        self.files = (path, *self._encoder.files)
        self.made_masks = self._encoder.masks
        self._table, self._columns, label = _open_table(path, request)
        self.group_size = 2 if len(self._columns) == 2 and _embeds_separately(request) else 1
        self.count = sum(1 for _ in self._texts())
        self._length = self._padded_length(request.options.max_length)
        if self._table and label is not None and request.with_labels:
            self.use_labels(labels.read_labels(self._table, label, request))
        if self.labels is not None and self.group_size == 2:
            self.labels = self.labels.astype(np.float64).repeat(2)
        predicts_tokens = _predicts_tokens(request, self._encoder.vocabulary_size)
        self._ids_are_labels = request.with_labels and predicts_tokens
        self.inferred = (*self._choices(request), *self.inferred)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        wanted = set(indices) if len(indices) < self.count else range(self.count)
        samples = ((i, *sample) for i, sample in enumerate(self._texts()) if i in wanted)
        while chunk := list(islice(samples, size if self._length else 1)):
            encodings = [self._encode(line, texts) for _, line, texts in chunk]
            feeds, ids, mask = self._encoder.arrays(encodings, self._length or len(encodings[0]))
            own = None if self.labels is None else self.labels[[index for index, _, _ in chunk]]
            names = tuple(f"line {line}" for _, line, _ in chunk)
            yield Batch(feeds, names, ids if self._ids_are_labels else own, mask)

    def _choices(self, request: ReadRequest) -> Iterator[str]:
        options = request.options
        if self._table:
            yield from self._table.inferred
            if not options.columns:
                yield f"The text is {self._table.named(self._columns)} of {self._path}."
        if len(self._columns) == 2 and not options.pairs:
            yield (
                "Each text of a pair is a sample, since the model's output is as wide as an "
                "embedding."
                if self.group_size == 2
                else "A pair of texts is one sample, since the model gives only a few scores."
            )
        if not options.max_length:
            yield f"Texts are cut at {self._encoder.fixed_length or self._encoder.limit} tokens."
        if self._ids_are_labels:
            yield "The labels are the text's own tokens, since the model scores every word."

    def _texts(self) -> Iterator[tuple[int, list[str]]]:
        """Each sample's line, and its one or two texts."""
        if self._table is None:
            yield from ((n, [text]) for n, text in numbered_lines(self._path, self._encoding))
            return
        for row in self._table.rows():
            texts = [row.cells[column] for column in self._columns]
            if not all(texts):
                where = self._table.place(row, self._columns[texts.index("")])
                raise QtoolError(f"{where}: the text is missing. Fix or remove that row.")
            if self.group_size == 2:
                yield from ((row.line, [text]) for text in texts)
            else:
                yield row.line, texts

    def _encode(self, line: int, texts: list[str]) -> Any:
        return self._encoder.encode(texts, f"{self._path}, line {line}")

    def _padded_length(self, max_length: int | None) -> int | None:
        """One length for the whole file, so that no result depends on the batch size."""
        encoder = self._encoder
        if encoder.fixed_length and max_length not in (None, encoder.fixed_length):
            raise QtoolError(
                f"The model takes exactly {encoder.fixed_length} tokens. Leave --max-length out."
            )
        length = encoder.fixed_length or max_length
        encoder.truncate_at(length or encoder.limit, pairs=len(self._columns) > self.group_size)
        if length or not encoder.masks:  # without a mask, padding would change the results
            return length
        longest = 0
        for line, texts in self._texts():
            if (longest := max(longest, len(self._encode(line, texts)))) >= encoder.limit:
                break
        return longest


def _open_table(path: Path, request: ReadRequest) -> tuple[DataTable | None, list[int], int | None]:
    """The table, its text columns and its label column."""
    given = request.options.columns or ()
    if path.suffix.lower() not in TABLE_SUFFIXES and not given:
        return None, [], None
    names = [*_SINGLE_NAMES, *_PAIR_HALVES, *labels.label_names(request), *given]
    table = DataTable(path, request.options, names)
    label = labels.label_column(table, request, labels.label_names(request))
    columns = [table.column(name, "--columns") for name in given] or _text_columns(table, label)
    if not 1 <= len(columns) <= 2:
        raise QtoolError(
            f"Cannot tell which columns of {path} hold the text: it has "
            f"{table.columns_in_words()}. Name one, or two for pairs, with --columns."
        )
    if lists := [c for c in columns if c in table.nested]:
        raise QtoolError(
            f"{path} has lists or objects in {table.named(lists)}, where text is needed. "
            "Join them into one text, or name another column with --columns."
        )
    is_text = label in columns and request.options.label_column is None
    return table, columns, None if is_text else label


def _text_columns(table: DataTable, label: int | None) -> list[int]:
    for names in (*_PAIR_NAMES, *((name,) for name in _SINGLE_NAMES)):
        columns = [column for name in names if (column := table.find([name])) is not None]
        if len(columns) == len(names):
            return columns
    ignored = {*map(folded, labels.INDEX_NAMES), *_PAIR_HALVES}
    others = [
        c for c, name in enumerate(table.header) if c != label and folded(name) not in ignored
    ]
    return others if len(others) == 1 else []


def _embeds_separately(request: ReadRequest) -> bool:
    if request.options.pairs:
        return request.options.pairs == "separate"
    widths = [spec.shape[-1] for spec in request.outputs[:1] if spec.shape]
    if not widths or not isinstance(widths[0], int):
        raise QtoolError(
            "The data has sentence pairs. Pass --pairs joint for a model that reads both at once, "
            "or --pairs separate for one that embeds each."
        )
    return widths[0] >= _MIN_EMBEDDING_WIDTH


def _predicts_tokens(request: ReadRequest, vocabulary_size: int) -> bool:
    """Whether the first output scores every word at each position. Some round the count up."""
    shape = request.outputs[0].shape if request.outputs else None
    width = shape[2] if shape and len(shape) == 3 else None
    return isinstance(width, int) and vocabulary_size <= width <= 1.1 * vocabulary_size + 128
