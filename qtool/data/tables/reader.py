"""A table of numbers, for a model with one input of features or one input a column."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from qtool.data import labels
from qtool.data.dataset import Batch, Conventions
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.data.tables.cells import Row, as_text, is_list, is_missing, items_of
from qtool.data.tables.features import Features, sample_shape, takes_text
from qtool.data.tables.numbers import is_number, parse_number, required_number
from qtool.data.tables.table import DataTable
from qtool.errors import QtoolError
from qtool.signature import Array, Feeds, TensorSpec


def open_table(path: Path, request: ReadRequest, parts: Sequence[Path] = ()) -> DataTable:
    names = [*labels.label_names(request), *(request.options.columns or ())]
    names += [*request.known.features, *(spec.name for spec in request.inputs)]
    return DataTable(path, request.options, names, _is_value, parts=parts)


class TabularReader(Reader):
    def __init__(
        self, table: DataTable, request: ReadRequest, imputes: Callable[[Feeds], bool] | None
    ) -> None:
        self.where, self.files, self.count = str(table.path), table.files, table.count
        self._table, features = table, Features(table, request)
        self._columns, self._sizes = features.by_input, features.sizes
        numeric = [c for s, columns in self._columns.items() if not takes_text(s) for c in columns]
        self._style = table.decimal(numeric)
        self._imputed = self._imputed_columns(imputes) if imputes else set()
        self.has_gaps = bool(self._imputed)
        self.conventions = Conventions(features=features.names)
        if features.label is not None and request.with_labels:
            self.use_labels(labels.read_labels(table, features.label, request))
        if self._imputed:
            where = "" if len(self._imputed) == len(numeric) else f" in {self._named_imputed()}"
            self.inferred += (f"An empty cell{where} is fed as NaN, which the model imputes.",)
        self.inferred = (*table.inferred, *self.inferred)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        used = [column for columns in self._columns.values() for column in columns]
        found = zip(indices, self._table.rows(used, indices), strict=True)
        while rows := dict(islice(found, size)):
            yield Batch(
                {spec.name: self._array(spec, list(rows.values())) for spec in self._columns},
                tuple(map(self._table.name_of, rows.values())),
                None if self.labels is None else self.labels[list(rows)],
            )

    def _named_imputed(self) -> str:
        return self._table.named(sorted(self._imputed))

    def _imputed_columns(self, imputes: Callable[[Feeds], bool]) -> set[int]:
        floats = {c for s, columns in self._columns.items() if not _is_whole(s) for c in columns}
        floats -= {c for s, columns in self._columns.items() if takes_text(s) for c in columns}
        if imputes(self._trial_feeds(floats)):
            return floats
        return {column for column in floats if imputes(self._trial_feeds({column}))}

    def _trial_feeds(self, missing: Collection[int]) -> Feeds:
        """The first row's words, with NaN in these columns and 1 in the other numeric ones."""
        feeds = {}
        for spec, columns in self._columns.items():
            if takes_text(spec):
                array = self._array(spec, self._table.first_rows(1, columns))
            else:
                values = [math.nan if column in missing else 1 for column in columns]
                array = np.repeat(values, [self._sizes[column] for column in columns])
            batch = spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else 1
            one = array.reshape(1, *sample_shape(spec)).astype(spec.dtype)
            feeds[spec.name] = one.repeat(batch, axis=0)
        return feeds

    def _array(self, spec: TensorSpec, rows: list[Row]) -> Array:
        columns = self._columns[spec]
        shape = (len(rows), *sample_shape(spec))
        if takes_text(spec):
            texts = [[as_text(row.cells[column]) for column in columns] for row in rows]
            return np.array(texts).reshape(shape)
        whole = _is_whole(spec)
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
            if value is None and column in self._imputed and is_missing(item):
                yield math.nan
            elif value is not None and (not whole or _is_exact_integer(value)):
                yield value
            elif is_missing(item):
                spelled = f" ({item!r})" if as_text(item) else ""
                raise QtoolError(
                    f"{self._table.place(row, column)}: the value is missing{spelled}, and the "
                    "model does not impute it. Fix or remove that row, or export the model with "
                    "its imputer."
                )
            else:
                where = self._table.place(row, column)
                value = required_number(item, style, where)
                raise QtoolError(f"{where}: the model takes an integer, not {value}. Fix that row.")


def _is_whole(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind in "biu"


def _is_exact_integer(value: float) -> bool:
    return value == int(value) and abs(value) <= (2**63 - 1 if isinstance(value, int) else 2**53)


def _is_value(cell: str) -> bool:
    return any(map(is_number, items_of(cell)))
