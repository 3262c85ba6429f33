"""Parquet files as rows. Only the columns and the row groups that are needed are read."""

import json
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qtool.data import limits
from qtool.data.conform import listing
from qtool.data.tables.cells import Row, tidied
from qtool.errors import QtoolError, brief, install_command

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

_BATCH_BYTES, _MOST_BATCH_ROWS = 1 << 22, 4096


class ParquetFiles:
    """One table, which may be spread over several files."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self.count = paths, 0
        for path in paths:
            with _opened(path) as file:
                schema, groups = file.schema_arrow, _row_groups(file)
            limits.check_unpacked(path, sum(group.total_byte_size for group in groups), "Split it.")
            self.count += sum(group.num_rows for group in groups)
            if path is paths[0]:
                self._describe(schema, path)
            elif set(schema.names) != set(self.header):
                raise QtoolError(
                    f"{path} has the columns {listing(schema.names)}, but {paths[0]} has "
                    f"{listing(self.header)}. Give the files of one table."
                )
            elif _class_names(schema, self.header) != self.class_names:
                raise QtoolError(
                    f"{path} and {paths[0]} list different classes for their labels. "
                    "Give the files of one table."
                )
        if self.count > limits.MAX_SAMPLES:
            raise QtoolError(f"{paths[0]} has over {limits.MAX_SAMPLES:,} rows. Split it.")

    def rows(self, columns: Collection[int] | None, indices: Sequence[int]) -> Iterator[Row]:
        """The rows at these ascending positions. Cells of other columns are None."""
        columns = sorted(set(range(self.width) if columns is None else columns))
        for positions, batch in self._batches([self.header[c] for c in columns], indices):
            for position, record in zip(positions, batch, strict=True):
                yield Row(position + 1, [tidied(record.get(name)) for name in self.header])

    def _batches(
        self, names: list[str], indices: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], list[dict[str, Any]]]]:
        def within(start: int, count: int) -> Sequence[int]:
            return indices[bisect_left(indices, start) : bisect_left(indices, start + count)]

        start = 0
        for path in self._paths:
            with _opened(path) as file:
                for number, group in enumerate(_row_groups(file)):
                    at, start = start, start + group.num_rows
                    if not (wanted := within(at, group.num_rows)):
                        continue
                    size = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                    size = min(max(size, 1), _MOST_BATCH_ROWS)
                    for batch in file.iter_batches(size, [number], names, use_threads=False):
                        if positions := within(at, len(batch)):
                            yield positions, batch.take([p - at for p in positions]).to_pylist()
                        if (at := at + len(batch)) > wanted[-1]:
                            break

    def _describe(self, schema: Any, path: Path) -> None:
        from pyarrow import types

        self.header: list[str] = schema.names
        self.width = len(self.header)
        if len(set(self.header)) < self.width:
            raise QtoolError(f"{path} has two columns of the same name. Rename one.")
        kinds = [kind.value_type if types.is_dictionary(kind) else kind for kind in schema.types]
        self.textual = {c for c, kind in enumerate(kinds) if "string" in str(kind)}
        self.nested = {
            c for c, kind in enumerate(kinds) if types.is_nested(kind) or "binary" in str(kind)
        }
        self.class_names = _class_names(schema, self.header)


def _class_names(schema: Any, header: Sequence[str]) -> dict[int, tuple[str, ...]]:
    features = _hugging_face_features(schema.metadata or {})
    names = {c: features.get(name, {}).get("names") for c, name in enumerate(header)}
    return {c: tuple(map(str, x)) for c, x in names.items() if isinstance(x, list)}


def _hugging_face_features(metadata: dict[bytes, bytes]) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: kind for name, kind in features.items() if isinstance(kind, dict)}
    except (KeyError, TypeError, ValueError, AttributeError):  # another program wrote the file
        return {}


def _row_groups(file: Any) -> list[Any]:
    return [file.metadata.row_group(number) for number in range(file.num_row_groups)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise QtoolError(f"Parquet needs pyarrow: {install_command('parquet')}") from None
    try:
        with path.open("rb") as stream:
            yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise QtoolError(
            f"Cannot read {path} as Parquet: {brief(error, 200)} "
            "Copy it again, or run `git lfs pull` if it comes from a repository."
        ) from error
