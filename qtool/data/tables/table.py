"""A table of any format as rows, however it was saved."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from qtool.data.conform import listing
from qtool.data.options import DataOptions, Decimal
from qtool.data.tables.cells import Row
from qtool.data.tables.delimited import DelimitedFile
from qtool.data.tables.numbers import decimal_style, is_number
from qtool.data.tables.parquet import PARQUET_SUFFIXES, ParquetFiles
from qtool.data.tables.records import JSON_SUFFIXES, JsonRecords
from qtool.data.textfiles import folded
from qtool.errors import QtoolError, suggestion

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES, *PARQUET_SUFFIXES)

_TOTAL_NAMES = ("total", "totals", "grand_total", "sum")


class DataTable:
    """A header, which may be missing, and rows that are read again on each pass."""

    _source: DelimitedFile | JsonRecords | ParquetFiles

    def __init__(
        self,
        path: Path,
        options: DataOptions,
        names: Collection[str],
        is_value: Callable[[str], bool] = is_number,
        *,
        parts: Sequence[Path] = (),
    ) -> None:
        """`names` are those that a header may have. `is_value` knows a cell of data.

        `parts` are the Parquet files of a table that is a folder.
        """
        self.path, self._options, self.files = path, options, tuple(parts) or (path,)
        self.inferred: list[str] = []
        self.nested: set[int] = set()
        """The columns that hold lists, objects or bytes."""
        self.class_names: Mapping[int, tuple[str, ...]] = {}
        """By column, the names that the file gives to class indices."""
        suffix, self._unit = self.files[0].suffix.lower(), "line"
        if suffix in PARQUET_SUFFIXES:
            self._source, self._unit = ParquetFiles(self.files), "row"
            self.nested, self.class_names = self._source.nested, self._source.class_names
        elif suffix in JSON_SUFFIXES:
            self._source = JsonRecords(path, options.encoding)
            self.nested = self._source.nested
        else:
            self._source = DelimitedFile(path, options, names, is_value)
            self.inferred = self._source.inferred
        self.has_types = not isinstance(self._source, DelimitedFile)
        self.header, self.width = self._source.header, self._source.width
        self.count = self._count()
        if not self.count:
            raise QtoolError(f"{path} holds no samples. Give at least one row of data.")

    def rows(
        self, columns: Collection[int] | None = None, indices: Sequence[int] | None = None
    ) -> Iterator[Row]:
        """All rows, or those at these ascending positions. Other `columns` may be left empty."""
        indices, done = range(self.count) if indices is None else indices, 0
        if isinstance(self._source, ParquetFiles):
            rows = self._source.rows(columns, indices)
        else:
            wanted = indices if isinstance(indices, range) else set(indices)
            rows = (row for index, row in enumerate(self._source.rows()) if index in wanted)
        for row in islice(rows, len(indices)):
            done += 1
            yield row
        if done < len(indices):
            raise QtoolError(f"{self.path} changed while it was read. Run again.")

    def first_rows(self, count: int, columns: Collection[int] | None = None) -> list[Row]:
        return list(self.rows(columns, range(min(count, self.count))))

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

    def name_of(self, row: Row) -> str:
        """As a sample's name."""
        return f"{self._unit} {row.line}"

    def place(self, row: Row, column: int | None = None) -> str:
        unit = "record" if self.path.suffix.lower() == ".json" else self._unit
        where = f"{self.path}, {unit} {row.line}"
        if column is None:
            return where
        return f"{where}, column {repr(self.header[column]) if self.header else column + 1}"

    def decimal(self, columns: Sequence[int]) -> Decimal:
        """How the numbers that these columns spell as text are written."""
        source = self._source
        if isinstance(source, ParquetFiles):
            columns = [column for column in columns if column in source.textual]
        if self._options.decimal or not columns:
            return self._options.decimal or "point"
        cells = (
            (self.place(row, column), cell)
            for row in self.rows(columns)
            for column in columns
            if isinstance(cell := row.cells[column], str) and not cell.isdecimal()
        )
        commas_likely = isinstance(source, DelimitedFile) and source.separator == "semicolon"
        style = decimal_style(cells, commas_likely)
        if style == "comma":
            self.inferred.append(f"The numbers of {self.path} have decimal commas.")
        return style

    def _count(self) -> int:
        if isinstance(self._source, ParquetFiles):
            return self._source.count
        count = 0
        for row in self._source.rows():
            count, last = count + 1, row
        may_sum = count and isinstance(self._source, DelimitedFile) and self.width > 1
        if may_sum and folded(last.cells[0]).rstrip(":") in _TOTAL_NAMES:
            raise QtoolError(f"{self.place(last)} looks like a row of totals. Remove it.")
        return count
