"""Splitting a CSV or TSV file into rows, and telling its separator and its header."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_low

import numpy as np

from qtool.data.numbers import any_number
from qtool.data.options import DataOptions, Separator
from qtool.data.textfiles import folded, lines_of
from qtool.errors import QtoolError

_LEADING_ROWS = 40
_MARKS: dict[Separator, str] = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    """Stripped of spaces."""

    @property
    def width(self) -> int:
        return max(index for index, cell in enumerate(self.cells, 1) if cell)


class DelimitedFile:
    def __init__(
        self,
        path: Path,
        options: DataOptions,
        names: Collection[str],
        is_value: Callable[[str], bool],
    ) -> None:
        """`names` are those that a header may have. `is_value` knows a cell of data."""
        self._path, self._options = path, options
        self._names = {folded(name) for name in names if any_number(name) is None}
        self.inferred: list[str] = []
        self.separator, rows = self._choose_separator(is_value)
        self._quoted = self.separator != "tab" or self._tabs_are_quoted()
        self.header: list[str] = []
        self.width = max((row.width for row in rows[:1]), default=0)
        self._first_line = 0
        if rows and self._has_header(rows, is_value):
            self.header, self._first_line = rows[0].cells[: self.width], rows[0].line + 1
        if options.header is None or self._first_line > 2:
            found = f"has its header on line {rows[0].line}" if self.header else "has no header"
            self.inferred.append(f"{path} {found}.")

    def rows(self) -> Iterator[Row]:
        rows = self._split(self.separator, quoted=self._quoted)
        return (row for row in rows if row.line >= self._first_line)

    def _choose_separator(self, is_value: Callable[[str], bool]) -> tuple[Separator, list[Row]]:
        """Also gives the leading rows, from the header on."""
        suffix, given = self._path.suffix.lower(), self._options.separator
        usual: Separator = given or ("tab" if suffix in (".tsv", ".tab") else "comma")
        others: list[Separator] = [*_MARKS, "space"] if suffix == ".txt" else [*_MARKS]
        readings, evidence = {}, {}
        for name in [given] if given else dict.fromkeys([usual, *others]):
            leading = list(islice(self._split(name, quoted=True, strict=False), _LEADING_ROWS))
            rows = readings[name] = self._without_titles(leading, is_value)
            widths, named = {len(row.cells) for row in rows}, sum(map(self._named, rows[:1]))
            is_even = len(widths) == 1 and widths != {1}
            cells = [cell for row in rows for cell in row.cells if is_even]
            values = sum(map(is_value, cells))
            if name == usual or is_even or (named and rows[0].width > 1):
                evidence[name] = (named, values, values / max(len(cells), 1), is_even)
        best = max(evidence, key=evidence.__getitem__)
        if best != usual:
            if not any(evidence[best][:2]):
                raise QtoolError(
                    f"Every row of {self._path} has a {best}, which may separate columns or belong "
                    f"to the text. Say which with --separator {best} or --separator {usual}."
                )
            self.inferred.append(f"The columns of {self._path} are separated by {best}s.")
        return best, readings[best]

    def _without_titles(self, rows: list[Row], is_value: Callable[[str], bool]) -> list[Row]:
        """A title holds no value. It is shorter than the rest, or lies above known names alone."""
        if self._options.header is False:
            return rows
        filled = [sum(map(bool, row.cells[1:])) for row in rows]  # pandas names no first column
        for index, row in enumerate(rows):
            is_full = filled[index] >= median_low(filled[index:])
            if self._named(row) > (0 if is_full else 1):
                return rows[index:]
            if any(map(is_value, row.cells)):
                return rows[max(index - 1, 0) :]
            if is_full:
                is_title = any(
                    self._named(r) == r.width >= row.width for r in rows[index + 1 : index + 2]
                )
                return rows[index + is_title :]
        return rows

    def _has_header(self, rows: list[Row], is_value: Callable[[str], bool]) -> bool:
        first, below = rows[0], rows[1:]
        if self._options.header is not None:
            return self._options.header
        cells = [cell for cell in first.cells if cell]
        if self._named(first) or (len(cells) > 2 and cells == list(map(str, range(len(cells))))):
            return True
        # Only the columns that hold values can tell a name from a value.
        columns = [
            (top, values)
            for index, top in enumerate(first.cells)
            if top
            and (
                values := [c for row in below for c in row.cells[index : index + 1] if is_value(c)]
            )
        ]
        if not any(map(is_value, cells)):
            if columns or not below:
                return True
        elif all(is_value(top) for top, _ in columns) and not _numbers_may_be_names(columns):
            return False
        raise QtoolError(
            f"{self._path}, line {first.line} may be a header or a sample: it has "
            f"{', '.join(cells)[:60]!r}. Say which with --header or --no-header."
        )

    def _named(self, row: Row) -> int:
        return len(self._names.intersection(map(folded, row.cells)))

    def _tabs_are_quoted(self) -> bool:
        """Spreadsheets quote a TSV's fields as in CSV; most scripts leave quotes as they come."""
        cells = (cell for row in self._split("tab", quoted=False) for cell in row.cells)
        if all('"' not in cell or _QUOTED_CELL.fullmatch(cell) for cell in cells):
            return True

        def misfits(quoted: bool) -> int:
            widths = Counter(len(row.cells) for row in self._split("tab", quoted=quoted))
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


def _numbers_may_be_names(columns: Sequence[tuple[str, list[str]]]) -> bool:
    """Whether a first row of distinct numbers, such as wavelengths, is unlike the rows below."""
    rows = [[top for top, _ in columns], *zip(*(cells for _, cells in columns), strict=False)]
    table = np.array([[any_number(cell) for cell in row] for row in rows], float)
    first, below = table[0], table[1:]
    if len(below) < 2 or np.isnan(table).any() or len(set(first)) < len(first):
        return False
    is_whole = np.array([all(map(str.isdecimal, row)) for row in rows])
    steps = np.diff(table)
    is_ordered = np.array([(row > 0).all() or (row < 0).all() for row in steps])
    # A few numbers are often in order by chance, but seldom evenly spaced.
    is_ordered &= len(first) > 5 or (len(first) > 2 and np.allclose(steps[0], steps[0, 0]))
    is_far = abs(first - np.median(below, axis=0)) > 3 * np.ptp(below, axis=0)
    is_unusual = any(has[0] and has[1:].mean() < 0.2 for has in (is_whole, is_ordered))
    return bool(is_unusual or list(first) == [0, 1] or (len(below) > 4 and is_far.all()))
