"""Splitting a CSV or TSV file into rows, and telling its separator and its header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from statistics import median_low

import numpy as np

from qtool.data.options import DataOptions, Separator
from qtool.data.tables.cells import Row
from qtool.data.tables.numbers import any_number
from qtool.data.textfiles import folded, lines_of
from qtool.errors import QtoolError

_LEADING_ROWS = 40
_MARKS: dict[Separator, str] = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


class DelimitedFile:
    def __init__(
        self,
        path: Path,
        options: DataOptions,
        names: Collection[str],
        is_value: Callable[[str], bool],
    ) -> None:
        """`names` are those that a header may have. `is_value` knows a cell of data."""
        self._path, self._options, self._is_value = path, options, is_value
        self._names = {folded(name) for name in names if any_number(name) is None}
        self.inferred: list[str] = []
        self.separator = options.separator or self._choose_separator()
        self._quoted = self.separator not in ("tab", "bar") or self._is_quoted()
        first, *below = self._leading_rows(self.separator) or [Row(0, [])]
        has_header = self._has_header(first, below) if options.header is None else options.header
        self.width, self._first_line = _width(first), first.line + 1 if has_header else 0
        self.header = first.cells[: self.width] if has_header else []
        if options.header is None or self._first_line > 2:
            found = f"has its header on line {first.line}" if has_header else "has no header"
            self.inferred.append(f"{path} {found}.")

    def rows(self) -> Iterator[Row]:
        for row in self._split(self.separator, quoted=self._quoted):
            if row.line < self._first_line:
                continue
            if _width(row) > self.width:
                raise QtoolError(
                    f"{self._path}, line {row.line} has {_width(row)} fields, but the table has "
                    f"{self.width} columns. Put quotes around a field that holds a "
                    f"{self.separator}, and remove any title."
                )
            yield Row(row.line, (row.cells + [""] * self.width)[: self.width])

    def _choose_separator(self) -> Separator:
        """The one that finds the most known names, and then the most values in even rows."""
        suffix = self._path.suffix.lower()
        usual: Separator = "tab" if suffix in (".tsv", ".tab") else "comma"
        others: list[Separator] = [*_MARKS, "space"] if suffix == ".txt" else [*_MARKS]
        evidence = {}
        for name in dict.fromkeys([usual, *others]):
            rows = self._leading_rows(name)
            if name == "bar" and len({len(row.cells) for row in rows}) > 1:
                rows = self._leading_rows(name, quoted=False)  # LJSpeech leaves quotes open
            widths, named = {len(row.cells) for row in rows}, sum(map(self._named, rows[:1]))
            is_even = len(widths) == 1 and widths != {1}
            values = [self._is_value(cell) for row in rows for cell in row.cells if is_even]
            if name == usual or is_even or (named and _width(rows[0]) > 1):
                evidence[name] = (named, sum(values), is_even, -len(values))
        best = max(evidence, key=evidence.__getitem__)
        if best != usual:
            if not any(evidence[best][:2]):
                raise QtoolError(
                    f"Every row of {self._path} has a {best}, which may separate columns or belong "
                    f"to the text. Say which with --separator {best} or --separator {usual}."
                )
            self.inferred.append(f"The columns of {self._path} are separated by {best}s.")
        return best

    def _leading_rows(self, separator: Separator, *, quoted: bool = True) -> list[Row]:
        """Without titles. Those hold no value, and are short or lie above known names alone."""
        rows = list(islice(self._split(separator, quoted=quoted, strict=False), _LEADING_ROWS))
        if self._options.header is False:
            return rows
        filled = [sum(map(bool, row.cells[1:])) for row in rows]  # pandas names no first column
        for index, row in enumerate(rows):
            is_full = filled[index] >= median_low(filled[index:])
            if self._named(row) > (0 if is_full else 1):
                return rows[index:]
            if any(map(self._is_value, row.cells)):
                return rows[max(index - 1, 0) :]
            if is_full:
                is_title = any(
                    self._named(r) == _width(r) >= _width(row) for r in rows[index + 1 : index + 2]
                )
                return rows[index + is_title :]
        return rows

    def _has_header(self, first: Row, below: list[Row]) -> bool:
        cells, is_value = [cell for cell in first.cells if cell], self._is_value
        if self._named(first) or (len(cells) > 2 and cells == list(map(str, range(len(cells))))):
            return True
        # Only the columns that hold values can tell a name from a value.
        columns = zip_longest(first.cells, *(row.cells for row in below), fillvalue="")
        telling = [[top, *filter(is_value, rest)] for top, *rest in columns if top]
        telling = [column for column in telling if len(column) > 1]
        if not any(map(is_value, cells)):
            if telling or not below:
                return True
        elif all(is_value(top) for top, *_ in telling) and not _numbers_may_be_names(telling):
            return False
        raise QtoolError(
            f"{self._path}, line {first.line} may be a header or a sample: it has "
            f"{', '.join(cells)[:60]!r}. Say which with --header or --no-header."
        )

    def _named(self, row: Row) -> int:
        return len(self._names.intersection(map(folded, row.cells)))

    def _is_quoted(self) -> bool:
        """Between tabs or bars, spreadsheets quote as in CSV, and most scripts do not quote."""
        cells = (cell for row in self._split(self.separator, quoted=False) for cell in row.cells)
        if all('"' not in cell or _QUOTED_CELL.fullmatch(cell) for cell in cells):
            return True

        def misfits(quoted: bool) -> int:
            widths = Counter(len(row.cells) for row in self._split(self.separator, quoted=quoted))
            return widths.total() - max(widths.values(), default=0)

        try:
            return misfits(quoted=True) < misfits(quoted=False)
        except QtoolError:
            return False

    def _split(self, separator: Separator, *, quoted: bool, strict: bool = True) -> Iterator[Row]:
        lines = (line.rstrip(" \n") + "\n" for line in lines_of(self._path, self._options.encoding))
        reader = csv.reader(
            lines,
            delimiter=_MARKS.get(separator, " "),
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        line = 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise QtoolError(
                    f"{self._path}, line {line} has a stray quote or an endless field ({error}). "
                    'Put quotes around the whole field and double those inside it ("").'
                ) from error


def _numbers_may_be_names(columns: list[list[str]]) -> bool:
    """Whether a first row of distinct numbers, such as wavelengths, is unlike the rows below."""
    rows = list(zip(*columns, strict=False))
    table = np.array([[any_number(cell) for cell in row] for row in rows], float)
    if len(table) < 3 or np.isnan(table).any() or len(set(table[0])) < len(columns):
        return False
    first, below = table[0], table[1:]
    is_whole = np.array([all(map(str.isdecimal, row)) for row in rows])
    steps = np.diff(table)
    is_ordered = np.array([(row > 0).all() or (row < 0).all() for row in steps])
    # A few numbers are often in order by chance, but seldom evenly spaced.
    is_ordered &= len(first) > 5 or (len(first) > 2 and np.allclose(steps[0], steps[0, 0]))
    is_far = abs(first - np.median(below, axis=0)) > 3 * np.ptp(below, axis=0)
    is_unusual = any(has[0] and has[1:].mean() < 0.2 for has in (is_whole, is_ordered))
    return bool(is_unusual or list(first) == [0, 1] or (len(below) > 4 and is_far.all()))


def _width(row: Row) -> int:
    """Without empty cells at the end."""
    return max((index for index, cell in enumerate(row.cells, 1) if cell), default=0)
