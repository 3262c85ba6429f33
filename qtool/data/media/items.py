"""Where images and clips are kept: as files in a folder, or in a column of a table."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from qtool.data.tables.cells import Row, as_text
from qtool.data.tables.table import DataTable
from qtool.errors import QtoolError


@dataclass(frozen=True)
class Item:
    name: str
    where: str
    """How messages name it."""
    content: Path | bytes | dict[str, Any]
    """A file, a file's bytes, or a clip that Hugging Face stored as numbers."""

    def source(self) -> Path | IO[bytes]:
        if isinstance(self.content, dict):
            raise QtoolError(f"{self.where} holds neither a file's bytes nor its path.")
        return self.content if isinstance(self.content, Path) else io.BytesIO(self.content)

    def digest(self) -> bytes:
        content = self.content.read_bytes() if isinstance(self.content, Path) else self.content
        return hashlib.sha256(
            repr(content).encode() if isinstance(content, dict) else content
        ).digest()


@dataclass(frozen=True)
class FileItems:
    folder: Path
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def take(self, indices: Sequence[int]) -> Iterator[Item]:
        for name in (self.names[index] for index in indices):
            yield Item(name, str(self.folder / name), self.folder / name)


@dataclass(frozen=True)
class TableItems:
    """A cell holds a file's bytes, its path, or both as Hugging Face's `{bytes, path}`."""

    table: DataTable
    column: int

    def __len__(self) -> int:
        return self.table.count

    def take(self, indices: Sequence[int]) -> Iterator[Item]:
        return map(self._item, self.table.rows([self.column], indices))

    def linked_files(self) -> list[Path]:
        """None are sought in a table that embeds its first sample."""
        if not isinstance(next(self.take([0])).content, Path):
            return []
        items = self.take(range(len(self)))
        return [item.content for item in items if isinstance(item.content, Path)]

    def _item(self, row: Row) -> Item:
        cell, where = row.cells[self.column], self.table.place(row, self.column)
        name = self.table.name_of(row)
        if isinstance(cell, dict) and cell.get("array") is not None:
            return Item(name, where, cell)
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return Item(name, where, cell)
        path = self.table.files[0].parent / as_text(cell).replace("\\", "/")
        if not (as_text(cell) and path.is_file()):
            fault = f"there is no file {path}" if as_text(cell) else "the cell is empty"
            raise QtoolError(f"{where}: {fault}. Fix or remove that row.")
        return Item(as_text(cell), str(path), path)


Items = FileItems | TableItems
