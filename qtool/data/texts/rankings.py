"""Rows that hold a query with the documents that answer it and those that do not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from qtool.data.dataset import Batch
from qtool.data.details import Shown
from qtool.data.request import ReadRequest
from qtool.data.tables.cells import Cell, Row
from qtool.data.tables.table import DataTable
from qtool.data.textfiles import folded
from qtool.data.texts.base import EncodingReader, Entry
from qtool.data.texts.columns import NEGATIVE_NAMES, POSITIVE_NAMES, QUERY_NAMES, required_text
from qtool.data.texts.lists import listed
from qtool.data.texts.outputs import embeds_separately
from qtool.data.texts.tokenizer import TextEncoder
from qtool.errors import QtoolError

QUERY_LABEL = -1.0
"""Of a query that is embedded as a sample of its own."""

_NUMBERED_NEGATIVE = re.compile(r"negative_\d+")


def ranking_columns(table: DataTable, request: ReadRequest) -> list[int] | None:
    """The query's, the positives', then those of the negatives. None for another kind of table."""
    if given := request.options.columns:
        return [table.column(name, "--columns") for name in given] if len(given) > 2 else None
    named = [table.find(names) for names in (QUERY_NAMES, POSITIVE_NAMES, NEGATIVE_NAMES)]
    more = [c for c, name in enumerate(table.header) if _NUMBERED_NEGATIVE.fullmatch(folded(name))]
    found = [column for column in (*named, *more) if column is not None]
    return found if None not in named[:2] and len(found) > 2 else None


class RankingReader(EncodingReader):
    """A cross-encoder gets the query with each document. An embedder gets it once, before them."""

    def __init__(
        self, table: DataTable, columns: list[int], encoder: TextEncoder, request: ReadRequest
    ) -> None:
        super().__init__(table.path, encoder, request)
        self.files, self._table, self._columns = table.files, table, columns
        self._is_split = embeds_separately(request)
        encoder.truncate(pairs=not self._is_split)
        relevances = [[label for _, label in self._samples(row)] for row in table.rows(columns)]
        self.groups = self._rows = np.arange(table.count).repeat(list(map(len, relevances)))
        self.count = len(self._rows)
        if request.with_labels:
            self.labels = np.concatenate(relevances)
        self.hints = replace(self.hints, holds="rankings")
        found = f"Queries, positives and negatives are {table.named(columns)} of {table.path}."
        self.inferred = (*table.inferred, found, *encoder.inferred)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        for index, entry in zip(indices, self.entries(indices), strict=True):
            yield self.alone(self.encode(entry), entry.name, index)

    def entries(self, indices: Sequence[int]) -> Iterator[Entry]:
        by_row = {int(row): list(own) for row, own in groupby(indices, self._rows.__getitem__)}
        for position, row in zip(
            by_row, self._table.rows(self._columns, list(by_row)), strict=True
        ):
            samples, first = self._samples(row), int(self._rows.searchsorted(position))
            for number in (index - first for index in by_row[position]):
                yield Entry(f"{self._table.name_of(row)}, text {number + 1}", samples[number][0])

    def show(self, index: int) -> Shown:
        first = int(self._rows.searchsorted(self._rows[index]))
        entries = list(self.entries(sorted({first, index})))
        return Shown((entries[0].texts[0], entries[-1].texts[-1]))

    def _samples(self, row: Row) -> list[tuple[tuple[str, ...], float]]:
        query = required_text(self._table, row, self._columns[0])
        documents = [
            (required_text(self._table, row, column, _text_in(item)), float(number == 0))
            for number, column in enumerate(self._columns[1:])
            for item in listed(self._table, row, column)
        ]
        if not documents:
            raise QtoolError(f"{self._table.place(row)} has no documents. Fix or remove that row.")
        if self._is_split:
            return [((query,), QUERY_LABEL), *(((text,), label) for text, label in documents)]
        return [((query, text), label) for text, label in documents]


def _text_in(item: Cell) -> Cell:
    return (item.get("text") if isinstance(item, dict) else item) or ""
