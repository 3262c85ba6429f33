"""Finding the classes or the transcripts of images and clips."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qtool.data import labels
from qtool.data.conform import listing
from qtool.data.folders import suffix_of
from qtool.data.labels import Labels
from qtool.data.media.class_folders import labels_from_folders
from qtool.data.media.finder import Finder
from qtool.data.media.items import FileItems, Items, TableItems
from qtool.data.request import ReadRequest
from qtool.data.tables.cells import as_text
from qtool.data.tables.numbers import is_number
from qtool.data.tables.table import DataTable
from qtool.errors import QtoolError
from qtool.notices import warn

FILE_COLUMNS = ("file", "filename", "file_name", "path", "filepath", "image", "audio")
_ID_COLUMNS = ("image_id", "name", "id")
_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "normalized_text", "text", "sentence")
_TABLE_FILES = (
    *(f"labels.{suffix}" for suffix in ("csv", "tsv", "jsonl")),
    *(f"metadata.{suffix}" for suffix in ("csv", "jsonl", "parquet")),
)


@dataclass(frozen=True)
class Labelled:
    items: Items
    """Those to use, which are fewer if some have no label."""
    labels: Labels | None = None
    files: tuple[Path, ...] = ()


def label_tables(names: Sequence[str]) -> list[str]:
    """The folder's own tables or, if it has none, those of its sub-folders."""
    tables = [name for name in names if posixpath.basename(name).lower() in _TABLE_FILES]
    return [name for name in tables if "/" not in name] or tables


@dataclass(frozen=True)
class Labeller:
    request: ReadRequest
    suffixes: Collection[str]
    """Of the samples' files."""
    transcribes: bool = False
    """Labels are what is said, and not classes."""

    def __call__(self, items: Items, others: Sequence[str]) -> Labelled:
        """`others` are the folder's files that are no samples."""
        if not self.request.with_labels:
            return Labelled(items)
        if isinstance(items, TableItems):
            return self._from_own_table(items)
        folder, options = items.folder, self.request.options
        if options.labels:
            return self._from_tables(items, {"": Path(options.labels)})
        if tables := label_tables(others):
            by_folder = {posixpath.dirname(name): folder / name for name in tables}
            if len(by_folder) < len(tables):
                raise QtoolError(
                    f"{folder} has the tables {listing(tables)}. Choose one with --labels."
                )
            return self._from_tables(items, by_folder)
        classes = {name.split("/")[0] for name in items.names if "/" in name}
        if self.request.score_widths and len(classes) > (0 if options.classes else 1):
            return Labelled(items, labels_from_folders(folder, items.names, self.request))
        if tables := [name for name in others if suffix_of(name) in (".csv", ".tsv")]:
            warn(f"{folder / tables[0]} is not read. If it holds labels, pass it to --labels.")
        return Labelled(items)

    @property
    def column_names(self) -> list[str]:
        """Those that a header may have."""
        return [*FILE_COLUMNS, *_ID_COLUMNS, *self._label_names]

    @property
    def _label_names(self) -> list[str]:
        return [
            *(_TRANSCRIPT_COLUMNS if self.transcribes else ()),
            *labels.label_names(self.request),
        ]

    def _read(self, table: DataTable, column: int) -> Labels:
        read = labels.read_transcripts if self.transcribes else labels.read_labels
        return read(table, column, self.request)

    def _from_own_table(self, items: TableItems) -> Labelled:
        if self.request.options.labels:
            raise QtoolError(
                f"--labels is for folders. Name a column of {items.table.path} with --label-column."
            )
        column = labels.label_column(items.table, self.request, self._label_names)
        return Labelled(items, None if column is None else self._read(items.table, column))

    def _from_tables(self, items: FileItems, tables: dict[str, Path]) -> Labelled:
        """Each table names the files under its own sub-folder."""
        found: dict[int, object] = {}
        inferred: list[str] = []
        for folder, path in tables.items():
            prefix = folder and f"{folder}/"
            inside = [index for index, name in enumerate(items.names) if name.startswith(prefix)]
            names = [items.names[index].removeprefix(prefix) for index in inside]
            listed, read = self._from_table(path, names)
            found |= zip((inside[index] for index in listed), read.values, strict=True)
            inferred += read.inferred
        if unlisted := [name for index, name in enumerate(items.names) if index not in found]:
            warn(f"Not scored, since {path} has no label for them: {listing(unlisted, 3)}.")
        order = sorted(found)
        values = np.array([found[index] for index in order], object if self.transcribes else None)
        return Labelled(
            replace(items, names=[items.names[index] for index in order]),
            Labels(values, read.classes, tuple(inferred)),
            tuple(tables.values()),
        )

    def _from_table(self, path: Path, names: Sequence[str]) -> tuple[list[int], Labels]:
        """For each row, the position of its file among `names`, and its label."""
        finder = Finder(names)

        def is_file(cell: str) -> bool:
            return suffix_of(cell) in self.suffixes or bool(finder.find(cell))

        options = self.request.options
        table = DataTable(path, options, self.column_names, lambda x: is_file(x) or is_number(x))
        first = list(map(as_text, table.first_rows(1)[0].cells))
        label = labels.label_column(table, self.request, self._label_names)
        candidates = [c for c, cell in enumerate(first) if c != label and is_file(cell)]
        named = table.find((*FILE_COLUMNS, *_ID_COLUMNS))
        candidates.sort(key=lambda c: (suffix_of(first[c]) not in self.suffixes, c != named))
        file = candidates[0] if candidates else named
        if label is None and file is not None and table.width == 2:
            label = 1 - file
        if file is None or label is None:
            raise QtoolError(
                f"{path} needs a column of file names and one of labels, but has "
                f"{table.columns_in_words()}. Call them file and {self._label_names[0]}, or pass "
                "--label-column."
            )
        listed: dict[int, None] = {}
        for row in table.rows([file]):
            found = finder.find(name := as_text(row.cells[file]))
            if len(found) != 1 or found[0] in listed:
                fault = "is listed twice" if len(found) == 1 else f"matches {len(found)} files"
                raise QtoolError(
                    f"{table.place(row, file)}: {name[:200]!r} {fault}. "
                    "Name each file once, by its path inside the folder."
                )
            listed[found[0]] = None
        read = self._read(table, label)
        where = f"The files are named in {table.named([file])} of {path}."
        return list(listed), replace(read, inferred=(*table.inferred, where, *read.inferred))
