"""Which columns of a table feed which input of the model, and which one is the label."""

import math

from qtool.data import labels
from qtool.data.conform import listing
from qtool.data.request import ReadRequest
from qtool.data.tables.cells import items_of
from qtool.data.tables.numbers import is_number
from qtool.data.tables.table import DataTable
from qtool.data.textfiles import folded
from qtool.errors import QtoolError
from qtool.notices import warn
from qtool.signature import TensorSpec


class Features:
    def __init__(self, table: DataTable, request: ReadRequest) -> None:
        self._table, self._request = table, request
        self._rows = table.first_rows(100)
        self._wanted = [math.prod(sample_shape(spec)) for spec in request.inputs]
        self.sizes = [len(items_of(cell)) for cell in self._rows[0].cells]
        """How many numbers each column holds."""
        self.label = labels.label_column(table, request, labels.LABEL_NAMES)
        columns = self._given() or self._named_as_inputs() or self._known() or self._in_file_order()
        self.by_input = self._shared_out(columns)
        names = tuple(table.header[column] for column in columns if table.header)
        self.names = names if len(set(map(folded, names))) == len(names) else ()
        if self.label is None or (self.label in columns and not request.options.label_column):
            self.label = None if (score := self._score()) in columns else score
        if not request.options.columns:
            table.inferred.append(f"The features are {table.named(columns)} of {table.path}.")

    def _given(self) -> list[int]:
        table, known = self._table, list(map(folded, self._request.known.features))
        given = self._request.options.columns or ()
        columns = [table.column(name, "--columns") for name in given]
        names = [folded(table.header[column]) for column in columns if table.header]
        if names != known and set(names) & set(known) and table.find(given) is None:
            raise QtoolError(
                f"--columns takes {table.named(columns)} of {table.path}, but the model's features "
                f"are {listing(self._request.known.features)}. Give the columns by name."
            )
        return columns

    def _named_as_inputs(self) -> list[int]:
        columns = []
        for spec, wanted in zip(self._request.inputs, self._wanted, strict=True):
            column = self._table.find([spec.name])
            if column is None:
                return []
            size = 1 if takes_text(spec) else self.sizes[column]
            if size != wanted and not wanted < 0 < size - 1:
                return []
            columns.append(column)
        return columns

    def _known(self) -> list[int]:
        table, names = self._table, self._request.known.features
        columns = [table.find([name]) for name in names if table.header]
        if None in columns:
            raise QtoolError(
                f"{table.path} has no column {names[columns.index(None)]!r}. The model or its "
                f"calibration data has the features {listing(names)}. Use the same names, or "
                "number the columns in the model's order with --columns."
            )
        return [column for column in columns if column is not None]

    def _in_file_order(self) -> list[int]:
        """All but the label and the index, and then, if they are too many, notes or a score."""
        table, inputs, wanted = self._table, self._request.inputs, self._wanted[0]
        if len(inputs) > 1:
            raise QtoolError(
                f"{table.path} needs a column for each input ({listing([s.name for s in inputs])}) "
                f"but has {table.columns_in_words()}. List them in that order with --columns."
            )
        columns = [column for column in range(table.width) if column != self.label]
        if not table.header:
            return columns
        indexes = set(map(folded, labels.INDEX_NAMES))
        columns = [column for column in columns if folded(table.header[column]) not in indexes]
        if self._count(columns) > wanted > 0 and (notes := list(filter(self._is_note, columns))):
            warn(f"{table.path} has no numbers in {table.named(notes)}: left out.")
            columns = [column for column in columns if column not in notes]
        if self.label is None and (score := self._score()) in columns:
            if wanted < 0:
                raise QtoolError(
                    f"In {table.path}, {table.header[-1]!r} may be a feature or the label. "
                    "Name the features with --columns, or the label with --label-column."
                )
            if self._count(columns) > wanted:
                columns = [column for column in columns if column != score]
        if len(columns) > 1 and wanted in (self._count(columns), -1):
            warn(
                "The model does not name its features, so they are taken in the file's order: "
                f"{listing([table.header[column] for column in columns])}. Pass --columns to "
                "confirm or change that."
            )
        return columns

    def _score(self) -> int | None:
        """A last column whose name suits a label, unless it is the y of a point."""
        names = [folded(name) for name in self._table.header]
        if not names or names[-1] not in labels.POSSIBLE_LABEL_NAMES:
            return None
        axes = [c for c, name in enumerate(names) if name in ("x", "z") and self.sizes[c] == 1]
        is_point = names[-1] == "y" and axes and (len(names) > 2 or self._wanted != [1])
        return None if is_point else len(names) - 1

    def _shared_out(self, columns: list[int]) -> dict[TensorSpec, list[int]]:
        table, inputs = self._table, self._request.inputs
        shares: dict[TensorSpec, list[int]] = {spec: [] for spec in inputs}
        left, missing = columns[::-1], False
        for spec, wanted in zip(inputs, self._wanted, strict=True):
            if wanted < 0:  # one input takes every column; among several, each takes one
                wanted = self._count(left if len(inputs) == 1 else left[-1:])
            while left and wanted > 0:
                shares[spec].append(column := left.pop())
                wanted -= 1 if takes_text(spec) else self.sizes[column]
            missing |= wanted != 0 or not shares[spec]
        if left or missing:
            count = self._count(columns)
            raise QtoolError(
                f"{table.path} has {len(columns)} feature columns"
                f"{f' with {count} values' if count != len(columns) else ''}, but the model takes "
                f"{'; '.join(map(str, inputs[:8]))}. The table has {table.columns_in_words()}. "
                "Choose features with --columns and labels with --label-column, "
                "or pass --tokenizer if this is text."
            )
        return shares

    def _count(self, columns: list[int]) -> int:
        return sum(self.sizes[column] for column in columns)

    def _is_note(self, column: int) -> bool:
        cells = [row.cells[column] for row in self._rows]
        return not any(is_number(item) for cell in cells for item in items_of(cell))


def sample_shape(spec: TensorSpec) -> tuple[int, ...]:
    """-1 stands for a row of any length."""
    sizes = (None,) if spec.shape is None else spec.shape[1:]
    if all(isinstance(size, int) for size in sizes):
        return tuple(size for size in sizes if isinstance(size, int))
    if len(sizes) > 1:
        raise QtoolError(f"A table's row cannot fill the input {spec}. Use an .npz or --loader.")
    return (-1,)


def takes_text(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind == "O"
