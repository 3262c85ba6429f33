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


class DataTable:
    """A header, which may be missing, and rows that are read again on each pass."""

    def __init__(
        self,
        path: Path,
        options: DataOptions,
        names: Collection[str],
        is_value: Callable[[str], bool] = is_number,
    ) -> None:
        """`names` are those that a header may have. `is_value` knows a cell of data."""
        self.path, self._options = path, options
        self._file: DelimitedFile | None = None
        self.inferred: list[str] = []
        self.nested: set[int] = set()
        """The columns of JSON records that hold lists or objects."""
        if path.suffix.lower() in JSON_SUFFIXES:
            columns: dict[str, int] = {}
            for key, value in (item for _, record in self._records() for item in record.items()):
                columns.setdefault(key, len(columns))
                self.nested |= {columns[key]} if isinstance(value, list | dict) else set()
            self.header, self.width = list(columns), len(columns)
        else:
            file = self._file = DelimitedFile(path, options, names, is_value)
            self.header, self.width, self.inferred = file.header, file.width, file.inferred
        self.count = 0
        for row in self.rows():
            self.count, last = self.count + 1, row
        if not self.count:
            raise QtoolError(f"{path} holds no samples. Give at least one row of data.")
        if self._file and self.width > 1 and folded(last.cells[0]).rstrip(":") in _TOTAL_NAMES:
            raise QtoolError(f"{self.place(last)} looks like a row of totals. Remove it.")

    def rows(self) -> Iterator[Row]:
        """Data rows, each with `width` cells."""
        if self._file:
            return self._file.rows()
        return (Row(n, [_json_cell(x.get(key)) for key in self.header]) for n, x in self._records())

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
        if self._options.decimal:
            return self._options.decimal
        cells = ((row, c) for row in self.rows() for c in columns if not row.cells[c].isdecimal())
        commas_likely = self._file is not None and self._file.separator == "semicolon"
        style = decimal_style(((self.place(r, c), r.cells[c]) for r, c in cells), commas_likely)
        if style == "comma":
            self.inferred.append(f"The numbers of {self.path} have decimal commas.")
        return style

    def _records(self) -> Iterator[tuple[int, dict[str, object]]]:
        path, encoding = self.path, self._options.encoding
        records: Iterable[tuple[int, object]] = (
            (n, parse_json(line, f"{path}, line {n}")) for n, line in numbered_lines(path, encoding)
        )
        if next(numbered_lines(path, encoding), (0, ""))[1].startswith("["):
            records = enumerate(read_json(path, encoding), 1)
        for number, record in records:
            if not isinstance(record, dict):
                raise QtoolError(f'{path}: record {number} is not an object, such as {{"a": 1}}.')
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
