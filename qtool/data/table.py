"""CSV, TSV and JSON Lines files as rows of text, however they were saved."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from qtool.data.conform import listing
from qtool.data.numbers import decimal_style
from qtool.data.options import DataOptions, Decimal
from qtool.data.textfiles import folded, lines_of, numbered_lines, parse_json, read_json
from qtool.errors import QtoolError, suggestion

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES)

_LEADING_ROWS = 40
_DELIMITERS = "\t;,|"
_TOTAL_NAMES = ("total", "totals", "grand_total", "sum")
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    """Stripped of spaces."""


class Table:
    """A header, which may be missing, and rows that are read again on each pass."""

    def __init__(
        self,
        path: Path,
        options: DataOptions,
        names: Collection[str],
        is_data: Callable[[list[str]], bool] | None = None,
    ) -> None:
        """The header is the leading row with most of `names`. Rows above it are titles.

        Where `is_data` can tell a data row by its cells, the header may be missing or unnamed.
        """
        self.path = path
        self._options = options
        self._is_json = path.suffix.lower() in JSON_SUFFIXES
        self._delimiter = "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
        self._quoted = True
        self._first_line = 0
        self.header: list[str] = []
        if self._is_json:
            keys = (key for _, record in islice(self._records(), _LEADING_ROWS) for key in record)
            self.header = list(dict.fromkeys(keys))
            self.width = len(self.header)
        else:
            known = set(map(folded, names))
            self._choose_dialect(known)
            self._find_header(known, is_data)
        if next(self.rows(), None) is None:
            raise QtoolError(f"{path} holds no samples. Give at least one row of data.")

    def rows(self) -> Iterator[Row]:
        """Data rows, each with `width` cells."""
        if self._is_json:
            for line, record in self._records():
                yield Row(line, [record.get(key, "") for key in self.header])
            return
        row = None
        for row in self._split(self._delimiter, quoted=self._quoted):
            if row.line < self._first_line:
                continue
            if any(row.cells[self.width :]):
                raise QtoolError(
                    f"{self.place(row)} has {_width(row)} fields, but the table has {self.width} "
                    f"columns. Put quotes around a field that holds {self._delimiter!r}."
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
        return self._options.decimal or decimal_style(cells, commas_likely=self._delimiter == ";")

    def _choose_dialect(self, known: set[str]) -> None:
        lines = numbered_lines(self.path, self._options.encoding)
        leading = [line for _, line in islice(lines, _LEADING_ROWS)]

        def merit(delimiter: str) -> tuple[int, int]:
            rows = [_split_line(line, delimiter) for line in leading]
            named = max((len(known.intersection(map(folded, row))) for row in rows), default=0)
            return named, sum(len(row) > 1 for row in rows)

        # On a tie the earlier one wins: commas also stand in sentences and in numbers.
        best = max(_DELIMITERS, key=merit)
        if self.path.suffix.lower() == ".txt" and 2 * merit(best)[1] < len(leading):
            best = " "
        is_one_column = bool(leading) and merit(best)[0] == 1 and folded(leading[0]) in known
        if merit(best)[1] and not is_one_column:
            self._delimiter = best
        self._quoted = self._delimiter != "\t" or self._tabs_are_quoted()

    def _tabs_are_quoted(self) -> bool:
        """Spreadsheets quote a TSV's fields as in CSV; most scripts leave quotes as they come."""
        cells = (cell for row in self._split("\t", quoted=False) for cell in row.cells)
        if all('"' not in cell or _QUOTED_CELL.fullmatch(cell) for cell in cells):
            return True

        def misfits(quoted: bool) -> int:
            widths = Counter(len(row.cells) for row in self._split("\t", quoted=quoted))
            return widths.total() - max(widths.values(), default=0)

        try:
            return misfits(quoted=True) < misfits(quoted=False)
        except QtoolError:
            return False

    def _find_header(self, known: set[str], is_data: Callable[[list[str]], bool] | None) -> None:
        leading = list(islice(self._split(self._delimiter, quoted=self._quoted), _LEADING_ROWS))
        data = [row for row in leading if is_data and is_data(row.cells)]
        self.width = _width(data[0]) if data else max(map(_width, leading), default=0)

        def named(row: Row) -> int:
            return len(known.intersection(map(folded, row.cells)))

        if data:
            self._first_line = data[0].line
            above = [row for row in leading if row.line < data[0].line]
            candidates = [row for row in above if named(row) or _width(row) >= self.width]
        else:
            candidates = [row for row in leading if named(row) or is_data]
        if candidates:
            header = max(candidates, key=lambda row: (named(row), sum(map(bool, row.cells))))
            self.width = _width(header)
            self.header = header.cells[: self.width]
            self._first_line = header.line + 1

    def _split(self, delimiter: str, *, quoted: bool) -> Iterator[Row]:
        lines = (line.rstrip(" \n") + "\n" for line in lines_of(self.path, self._options.encoding))
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise QtoolError(
                f"{self.path}, line {line} has a stray quote or an endless field ({error}). "
                'Put quotes around the whole field and double those inside it ("").'
            ) from error

    def _records(self) -> Iterator[tuple[int, dict[str, str]]]:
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
            yield number, {folded(key): _json_cell(value) for key, value in record.items()}


def _json_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    # JSON can spell half of a surrogate pair, which is not text.
    return text.strip().encode(errors="replace").decode()


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _width(row: Row) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell)
