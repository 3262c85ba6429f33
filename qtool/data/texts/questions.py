"""Questions whose answers are spans of a context, as in SQuAD."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from qtool.data import labels
from qtool.data.dataset import Batch
from qtool.data.details import Passage
from qtool.data.request import ReadRequest
from qtool.data.tables.cells import Row, as_text, is_nested, tidied
from qtool.data.tables.table import DataTable
from qtool.data.texts.base import EncodingReader, Entry
from qtool.data.texts.columns import ANSWER_NAMES, required_text, text_columns
from qtool.data.texts.lists import listed
from qtool.data.texts.tokenizer import TextEncoder
from qtool.errors import QtoolError

# As transformers' pipeline and its SQuAD examples cut a long context.
_WINDOW_TOKENS, _OVERLAP_TOKENS = 384, 128


class QuestionReader(EncodingReader):
    """A context that is too long for the model becomes several samples, which overlap."""

    def __init__(self, table: DataTable, encoder: TextEncoder, request: ReadRequest) -> None:
        super().__init__(table.path, encoder, request)
        self.files, self._table = table.files, table
        self._columns = text_columns(table, request)[0]
        if len(self._columns) != 2:
            raise QtoolError(
                f"The model answers questions, but {table.path} has {table.columns_in_words()}. "
                "Name the question's column and the context's with --columns."
            )
        self._answers = (
            labels.label_column(table, request, ANSWER_NAMES) if request.with_labels else None
        )
        self._used = [*self._columns, *([] if self._answers is None else [self._answers])]
        encoder.cut_into_windows(_WINDOW_TOKENS, _OVERLAP_TOKENS)
        windows, unanswerable = [], 0
        for row in table.rows(self._used):
            windows.append(len(self._windows(row)))
            unanswerable += self._answers_of(row) == ()
        self.groups = self._rows = np.arange(table.count).repeat(windows)
        self.count = len(self._rows)
        self.hints = replace(self.hints, holds="questions", has_unanswerable=unanswerable > 0)
        self.inferred = (
            *table.inferred,
            f"Questions and contexts are {table.named(self._columns)} of {table.path}.",
            f"A context is read in windows of up to {encoder.limit} tokens.",
        )
        if self._answers is not None:
            self.inferred += (f"The answers are {table.named([self._answers])}.",)
        if unanswerable:
            self.inferred += (f"{unanswerable:,} have none, so a model may answer nothing.",)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        for row, first, own in self._by_row(indices):
            windows, entry, answers = self._windows(row), self._entry(row), self._answers_of(row)
            for index in own:
                window = windows[index - first]
                batch = self.alone(window, entry.name, index)
                assert batch.token_mask is not None
                offsets = np.full((batch.token_mask.shape[1], 2), -1)
                inside = [token for token, part in enumerate(window.sequence_ids) if part == 1]
                offsets[inside] = np.array(window.offsets)[inside]
                label = None if answers is None else np.array([json.dumps(answers)])
                passage = Passage(entry.texts[1], offsets, answers)
                yield replace(batch, labels=label, details=(passage,))

    def entries(self, indices: Sequence[int]) -> Iterator[Entry]:
        return (self._entry(row) for row, _, own in self._by_row(indices) for _ in own)

    def _by_row(self, indices: Sequence[int]) -> Iterator[tuple[Row, int, list[int]]]:
        """Each row that is needed, the position of its first window, and the wanted positions."""
        by_row = {int(row): list(own) for row, own in groupby(indices, self._rows.__getitem__)}
        for position, row in zip(by_row, self._table.rows(self._used, list(by_row)), strict=True):
            yield row, int(self._rows.searchsorted(position)), by_row[position]

    def _entry(self, row: Row) -> Entry:
        texts = tuple(required_text(self._table, row, column) for column in self._columns)
        return Entry(self._table.name_of(row), texts)

    def _windows(self, row: Row) -> list[Any]:
        entry = self._entry(row)
        return self.encoder.windows(*entry.texts, where=f"{self.where}, {entry.name}")

    def _answers_of(self, row: Row) -> tuple[str, ...] | None:
        if self._answers is None:
            return None
        items = listed(self._table, row, self._answers)
        items = [item.get("text", {}) if isinstance(item, dict) else item for item in items]
        texts = [text for item in items for text in (item if isinstance(item, list) else [item])]
        if any(map(is_nested, texts)):
            raise QtoolError(
                f"{self._table.place(row, self._answers)}: cannot read the answers. Give a text, "
                'a list of texts, or SQuAD\'s {"text": [...]}.'
            )
        return tuple(filter(None, (as_text(tidied(text)) for text in texts)))
