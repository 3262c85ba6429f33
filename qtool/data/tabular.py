"""A table of numbers, for a model with one input of features or one input a column."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from qtool.data import labels
from qtool.data.conform import listing
from qtool.data.dataset import Batch
from qtool.data.numbers import is_number, parse_number, required_number
from qtool.data.request import Request
from qtool.data.stream import Reader
from qtool.data.table import Row, Table
from qtool.data.textfiles import folded
from qtool.errors import QtoolError
from qtool.signature import Array, TensorSpec

_log = logging.getLogger("qtool")


class TabularReader(Reader):
    def __init__(self, path: Path, request: Request) -> None:
        self.where = str(path)
        inputs = request.inputs
        names = [*labels.label_names(request), *(request.options.columns or ())]
        names += [spec.name for spec in inputs]
        known = set(map(folded, names))
        self._table = Table(path, request.options, names, lambda cells: _is_data(cells, known))
        self._columns, label = self._choose_columns(request)
        numeric = [c for spec in inputs if not _takes_text(spec) for c in self._columns[spec]]
        self._style = self._table.decimal(numeric)
        self.count = sum(1 for _ in self._table.rows())
        self.files = (path,)
        if label is not None and request.with_labels:
            self.use_labels(labels.read_labels(self._table, label, request))

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        for rows in self._table.rows_at(indices, size):
            yield Batch(
                {spec.name: self._array(spec, list(rows.values())) for spec in self._columns},
                tuple(f"line {row.line}" for row in rows.values()),
                None if self.labels is None else self.labels[list(rows)],
            )

    def _array(self, spec: TensorSpec, rows: list[Row]) -> Array:
        columns = self._columns[spec]
        shape = (len(rows), *_sample_shape(spec))
        if _takes_text(spec):
            return np.array([[row.cells[c] for c in columns] for row in rows]).reshape(shape)
        whole = spec.dtype is not None and spec.dtype.kind in "biu"
        values = [[self._number(row, c, whole) for c in columns] for row in rows]
        return np.array(values, np.int64 if whole else np.float64).reshape(shape)

    def _number(self, row: Row, column: int, whole: bool) -> float:
        value = parse_number(row.cells[column], self._style)
        if value is not None and (not whole or (value.is_integer() and abs(value) <= 2**53)):
            return value
        where = self._table.place(row, column)
        value = required_number(row.cells[column], self._style, where)
        raise QtoolError(f"{where}: the model takes an integer, not {value}. Fix that row.")

    def _choose_columns(self, request: Request) -> tuple[dict[TensorSpec, list[int]], int | None]:
        table, inputs = self._table, request.inputs
        label = labels.label_column(table, request, labels.LABEL_NAMES)
        widths = [math.prod(_sample_shape(spec)) for spec in inputs]
        by_name = [column for s in inputs if (column := table.find([s.name])) is not None]
        if request.options.columns:
            features = [table.column(name, "--columns") for name in request.options.columns]
        elif len(by_name) == len(inputs) and set(widths) == {1}:
            features = by_name
        elif len(inputs) > 1:
            raise QtoolError(
                f"{table.path} needs a column for each input ({listing([s.name for s in inputs])}) "
                f"but has {table.columns_in_words()}. List them in that order with --columns."
            )
        else:
            features = _features_in_file_order(table, label, widths[0])
        if label is None and (other := table.find(labels.POSSIBLE_LABEL_NAMES)) not in features:
            label = other
        if len(inputs) == 1 and widths[0] < 0 and features:
            return {inputs[0]: features}, label
        if len(features) != sum(widths) or min(widths) < 1:
            raise QtoolError(
                f"{table.path} has {len(features)} feature columns, but the model takes "
                f"{'; '.join(map(str, inputs[:8]))}. The table has {table.columns_in_words()}. "
                "Choose features with --columns and labels with --label-column, "
                "or pass --tokenizer if this is text."
            )
        remaining = iter(features)
        return {
            spec: [next(remaining) for _ in range(width)]
            for spec, width in zip(inputs, widths, strict=True)
        }, label


def _features_in_file_order(table: Table, label: int | None, wanted: int) -> list[int]:
    """All columns but the label and the index, and then, if they are too many, notes or a score."""
    names = [folded(name) for name in table.header] or ["feature"] * table.width
    ignored = set(map(folded, labels.INDEX_NAMES))
    features = [c for c, name in enumerate(names) if name not in ignored and c != label]
    if not table.header:
        return features
    if len(features) > wanted > 0:
        rows = list(islice(table.rows(), 100))
        features = [c for c in features if any(is_number(row.cells[c]) for row in rows)]
    if label is None and len(features) == wanted + 1:
        score = table.find(labels.POSSIBLE_LABEL_NAMES)
        features = [column for column in features if column != score]
    if len(features) > 1 and wanted in (len(features), -1):
        _log.warning(
            "The model does not name its features, so they are taken in the file's order: %s. "
            "Pass --columns to confirm or change that.",
            listing([table.header[column] for column in features]),
        )
    return features


def _sample_shape(spec: TensorSpec) -> tuple[int, ...]:
    """-1 stands for a row of any length."""
    sizes = (None,) if spec.shape is None else spec.shape[1:]
    if all(isinstance(size, int) for size in sizes):
        return tuple(size for size in sizes if isinstance(size, int))
    if len(sizes) > 1:
        raise QtoolError(f"A table's row cannot fill the input {spec}. Use an .npz or --loader.")
    return (-1,)


def _takes_text(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind == "O"


def _is_data(cells: list[str], known: set[str]) -> bool:
    filled = [cell for cell in cells if cell]
    numbers = [cell for cell in filled if is_number(cell)]
    # pandas calls unnamed columns 0, 1, 2...
    counts_up = len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))]
    has_name = any(folded(cell) in known and not is_number(cell) for cell in filled)
    return 3 * len(numbers) >= len(filled) and not counts_up and not has_name
