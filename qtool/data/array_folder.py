"""A folder of NumPy files, each with one sample or several, in shapes that may differ."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path

from qtool.data.arrays import ArrayReader, is_one_sample
from qtool.data.dataset import Batch
from qtool.data.npy import StoredArray, stored_arrays
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.errors import QtoolError


def open_array_folder(folder: Path, names: Sequence[str], request: ReadRequest) -> Reader:
    stems = {name[:-4]: name for name in names if name.lower().endswith(".npy")}
    wanted = [spec.name for spec in request.inputs]
    if set(wanted) <= set(stems) <= {*wanted, "labels"} and len(stems) == len(names):
        columns = {stem: stored_arrays(folder / name)["arr_0"] for stem, name in stems.items()}
        return ArrayReader(columns, request, str(folder))
    return _FolderReader(folder, names, request)


class _FolderReader(Reader):
    def __init__(self, folder: Path, names: Sequence[str], request: ReadRequest) -> None:
        self.where = str(folder)
        self.files = tuple(folder / name for name in names)
        self._names = names
        self._parts = [_open(path, request) for path in self.files]
        self._starts = [0, *accumulate(part.count for part in self._parts)]
        self.count = self._starts[-1]
        unlabelled = [part.where for part in self._parts if not part.is_labelled]
        if 0 < len(unlabelled) < len(names):
            raise QtoolError(
                f"{unlabelled[0]} has no `labels`, but other files of {folder} have. "
                "Add them, or pass --no-labels."
            )

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        for number, group in groupby(indices, lambda i: bisect_right(self._starts, i) - 1):
            part, name = self._parts[number], self._names[number]
            for piece in part.read([index - self._starts[number] for index in group], size):
                rows = tuple(f"{name}:{row}" for row in piece.names)
                yield replace(piece, names=(name,) if part.count == 1 else rows)


def _open(path: Path, request: ReadRequest) -> ArrayReader:
    arrays: dict[str, StoredArray] = stored_arrays(path)
    if is_one_sample(arrays, request.inputs, str(path)):
        arrays = {name: array.as_one_row() for name, array in arrays.items()}
    return ArrayReader(arrays, request, str(path))
