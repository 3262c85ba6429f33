"""CSV, TSV and JSON Lines files as rows of text, however they were saved."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from qtool.data.conform import listing
from qtool.data.delimited import DelimitedFile, Row
from qtool.data.numbers import decimal_style, is_number
from qtool.data.options import DataOptions, Decimal
from qtool.data.textfiles import folded, numbered_lines, parse_json, read_json
from qtool.errors import QtoolError, suggestion

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES)

_TOTAL_NAMES = ("total", "totals", "grand_total", "sum")


class Table:
    """A header, which may be missing, and rows that are read again on each pass."""

    def __init__(
        self,
        path: Path,
        options: DataOptions,
        names: Collection[str],
        is_value: Callable[[str], bool] = is_number,
    ) -> None:
        """`names` are those that a header may have. `is_value` knows a cell of data."""
        self.path = path
        self._options = options
        self._file: DelimitedFile | None = None
        self.inferred: list[str] = []
        self.nested: set[str] = set()
        """The JSON fields that hold lists or objects."""
        if path.suffix.lower() in JSON_SUFFIXES:
            keys: dict[str, object] = {}
            for _, record in self._records():
                keys |= record
                self.nested |= {k for k, value in record.items() if isinstance(value, list | dict)}
            self.header, self.width = list(keys), len(keys)
        else:
            file = self._file = DelimitedFile(path, options, names, is_value)
            self.header, self.width, self.inferred = file.header, file.width, file.inferred
        if next(self.rows(), None) is None:
            raise QtoolError(f"{path} holds no samples. Give at least one row of data.")

    def rows(self) -> Iterator[Row]:
        """Data rows, each with `width` cells."""
        if self._file is None:
            for line, record in self._records():
                yield Row(line, [_json_cell(record.get(key)) for key in self.header])
            return
        row = None
        for row in self._file.rows():
            if any(row.cells[self.width :]):
                raise QtoolError(
                    f"{self.place(row)} has {row.width} fields, but the table has {self.width} "
                    f"columns. Put quotes around a field that holds a {self._file.separator}, "
                    "and remove any title."
                )
            yield Row(row.line, (row.cells + [""] * self.width)[: self.width])
        if row and self.width > 1 and folded(row.cells[0]).rstrip(":") in _TOTAL_NAMES:
            raise QtoolError(f"{self.place(row)} looks like a row of totals. Remove it.")

    def rows_at(self, indices: Sequence[int], size: int) -> Iterator[dict[int, Row]]:
        """The data rows at these ascending positions, `size` at a time."""
        rows = enumerate(self.rows())
        for start in range(0, len(indices), size):
            try:
                yield {
                    wanted: next(row for index, row in rows if index == wanted)
                    for wanted in indices[start : start + size]
                }
            except StopIteration:
                raise QtoolError(f"{self.path} changed while it was read. Run again.") from None

    def find(self, names: Iterable[str]) -> int | None:
        """The column with the first of these names that the header has."""
        header = [folded(cell) for cell in self.header]
        for name in map(folded, names):
            if header.count(name) > 1:
                raise QtoolError(f"{self.path} has two columns named {name!r}. Rename one.")
            if name in header:
                return header.index(name)
        return None

    def column(self, name: str, option: str) -> int:
        """The column that the user named, or numbered from 1."""
        found = self.find([name])
        if found is None and name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        if found is None:
            raise QtoolError(
                f"{option}: {self.path} has no column {name!r}. It has {self.columns_in_words()}."
                + suggestion(name, self.header)
            )
        return found

    def columns_in_words(self) -> str:
        return listing(self.header) if self.header else f"{self.width} columns and no header"

    def named(self, columns: Sequence[int]) -> str:
        """Such as `the columns 'a', 'b'`."""
        names = [self.header[column] if self.header else column + 1 for column in columns]
        return f"the column{'s' * (len(names) > 1)} {listing(names, 40)}"

    def place(self, row: Row, column: int | None = None) -> str:
        unit = "record" if self.path.suffix.lower() == ".json" else "line"
        where = f"{self.path}, {unit} {row.line}"
        if column is None:
            return where
        return f"{where}, column {repr(self.header[column]) if self.header else column + 1}"

    def decimal(self, columns: Sequence[int]) -> Decimal:
        cells = (
            (self.place(row, column), row.cells[column])
            for row in self.rows()
            for column in columns
            if not row.cells[column].isdecimal()
        )
        if self._options.decimal:
            return self._options.decimal
        commas_likely = self._file is not None and self._file.separator == "semicolon"
        style = decimal_style(cells, commas_likely=commas_likely)
        if style == "comma":
            self.inferred.append(f"The numbers of {self.path} have decimal commas.")
        return style

    def _records(self) -> Iterator[tuple[int, dict[str, object]]]:
        lines = numbered_lines(self.path, self._options.encoding)
        if next(lines, (0, ""))[1].startswith("["):
            records: Iterable[tuple[int, object]] = enumerate(
                read_json(self.path, self._options.encoding), 1
            )
        else:
            records = (
                (number, parse_json(line, f"{self.path}, line {number}"))
                for number, line in numbered_lines(self.path, self._options.encoding)
            )
        for number, record in records:
            if not isinstance(record, dict):
                raise QtoolError(
                    f'{self.path}: record {number} is not an object, such as {{"text": "..."}}.'
                )
            fields = {folded(key): value for key, value in record.items()}
            if len(fields) < len(record):
                raise QtoolError(
                    f"{self.path}: record {number} has two fields whose names differ only in case "
                    f"or spacing: {listing(record)}. Rename one."
                )
            yield number, fields


def _json_cell(value: object) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    # JSON can spell half of a surrogate pair, which is not text.
    return text.strip().encode(errors="replace").decode()
