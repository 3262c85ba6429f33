"""A table of numbers, for a model with one input of features or one input a column."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from qtool.data import labels
from qtool.data.dataset import Batch, Conventions
from qtool.data.delimited import Row
from qtool.data.features import Features, is_list, items_of, sample_shape, takes_text
from qtool.data.numbers import is_number, parse_number, required_number
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.data.table import DataTable
from qtool.errors import QtoolError
from qtool.signature import Array, TensorSpec


class TabularReader(Reader):
    def __init__(self, path: Path, request: ReadRequest) -> None:
        self.where = str(path)
        self.files = (path,)
        names = [*labels.label_names(request), *(request.options.columns or ())]
        names += [*request.known.features, *(spec.name for spec in request.inputs)]
        table = self._table = DataTable(path, request.options, names, _is_value)
        features = Features(table, request)
        self._columns, self._sizes = features.by_input, features.sizes
        numeric = [c for s, columns in self._columns.items() if not takes_text(s) for c in columns]
        self._style = table.decimal(numeric)
        self.count = table.count
        self.conventions = Conventions(features=features.names)
        if features.label is not None and request.with_labels:
            self.use_labels(labels.read_labels(table, features.label, request))
        self.inferred = (*table.inferred, *self.inferred)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        wanted = set(indices)
        found = ((index, row) for index, row in enumerate(self._table.rows()) if index in wanted)
        for start in range(0, len(indices), size):
            count = min(size, len(indices) - start)
            if len(rows := dict(islice(found, count))) < count:
                raise QtoolError(f"{self.where} changed while it was read. Run again.")
            yield Batch(
                {spec.name: self._array(spec, list(rows.values())) for spec in self._columns},
                tuple(f"line {row.line}" for row in rows.values()),
                None if self.labels is None else self.labels[list(rows)],
            )

    def _array(self, spec: TensorSpec, rows: list[Row]) -> Array:
        columns = self._columns[spec]
        shape = (len(rows), *sample_shape(spec))
        if takes_text(spec):
            return np.array([[row.cells[c] for c in columns] for row in rows]).reshape(shape)
        whole = spec.dtype is not None and spec.dtype.kind in "biu"
        values = [[x for c in columns for x in self._numbers(row, c, whole)] for row in rows]
        return np.array(values, np.int64 if whole else np.float64).reshape(shape)

    def _numbers(self, row: Row, column: int, whole: bool) -> Iterator[float]:
        cell = row.cells[column]
        items, style = items_of(cell), "point" if is_list(cell) else self._style
        if len(items) != self._sizes[column]:
            raise QtoolError(
                f"{self._table.place(row, column)} has {len(items)} values, and the first row has "
                f"{self._sizes[column]}. Fix or remove that row."
            )
        for item in items:
            value = parse_number(item, style)
            if value is None or (whole and not (value.is_integer() and abs(value) <= 2**53)):
                where = self._table.place(row, column)
                value = required_number(item, style, where)
                raise QtoolError(f"{where}: the model takes an integer, not {value}. Fix that row.")
            yield value


def _is_value(cell: str) -> bool:
    return any(map(is_number, items_of(cell)))
