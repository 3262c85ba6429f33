"""Named arrays with samples on axis 0, in memory or in a NumPy file."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from qtool.data import conform, limits
from qtool.data.dataset import Batch
from qtool.data.npy import StoredArray
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.errors import QtoolError
from qtool.signature import Array, TensorSpec

Column = Array | StoredArray


class ArrayReader(Reader):
    def __init__(self, arrays: Mapping[str, Column], request: ReadRequest, where: str) -> None:
        inputs = request.inputs
        self.where = where
        self._columns = {
            n: arrays[key] for n, key in conform.keys_for(inputs, arrays, where).items()
        }
        for spec in inputs:
            conform.check_type(spec, self._columns[spec.name].dtype, where)
            conform.check_samples_shape(spec, self._columns[spec.name].shape, where)
        self._labels = arrays.get("labels") if request.with_labels else None
        self.is_labelled = self._labels is not None
        self.count = self._count()
        self.files = tuple({a.path for a in arrays.values() if isinstance(a, StoredArray)})
        if _scores_pairs(arrays.get("labels"), self.count):
            self.groups = np.arange(self.count) // 2
            self.inferred = (f"Neighbouring samples of {where} are pairs that share a score.",)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        columns = {name: _rows(column, indices, size) for name, column in self._columns.items()}
        labels = None if self._labels is None else _rows(self._labels, indices, size)
        for start in range(0, len(indices), size):
            yield Batch(
                {name: next(rows) for name, rows in columns.items()},
                tuple(map(str, indices[start : start + size])),
                None if labels is None else checked_labels(next(labels), self.where),
            )

    def _count(self) -> int:
        columns = self._columns | ({} if self._labels is None else {"labels": self._labels})
        counts = {name: column.shape[0] if column.shape else 0 for name, column in columns.items()}
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise QtoolError(
                f"The arrays of {self.where} differ in their number of samples: {found}. "
                f"Put samples on axis 0. {conform.FEEDS_HINT}"
            )
        if not any(math.prod(column.shape) for column in self._columns.values()):
            return 0
        if (count := max(counts.values())) > limits.MAX_SAMPLES:
            raise QtoolError(f"{self.where} has over {limits.MAX_SAMPLES:,} samples. Split it.")
        return count


def is_one_sample(arrays: Mapping[str, Column], inputs: Sequence[TensorSpec], where: str) -> bool:
    """Whether the arrays lack the batch axis."""
    keys = conform.keys_for(inputs, arrays, where)
    return all(s.shape and len(arrays[keys[s.name]].shape) == len(s.shape) - 1 for s in inputs)


def checked_labels(labels: Array, where: str) -> Array:
    if labels.dtype.kind in "biu":
        return labels.astype(np.int64, copy=False)
    if labels.dtype.kind != "f":
        raise QtoolError(f"The labels of {where} are {labels.dtype}. Save them as numbers.")
    if not np.isfinite(labels).all():
        raise QtoolError(f"The labels of {where} hold NaN or infinity. Remove those samples.")
    return labels


def _rows(column: Column, indices: Sequence[int], size: int) -> Iterator[Array]:
    if isinstance(column, StoredArray):
        return column.rows(indices, size)
    return (column[list(indices[i : i + size])] for i in range(0, len(indices), size))


def _scores_pairs(labels: Column | None, count: int) -> bool:
    """Whether samples 2i and 2i+1 share a score, as sentence pairs do."""
    if labels is None or labels.dtype.kind != "f" or labels.shape != (count,) or count % 2:
        return False
    first = next(_rows(labels, range(min(count, 64)), 64), np.empty(0))
    return bool((first[0::2] == first[1::2]).all() and len(np.unique(first)) > 1)
