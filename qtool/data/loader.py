"""Samples from the user's own Python: a `--loader` function, or any iterable given to the API."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from qtool import hooks
from qtool.data.arrays import ArrayReader, is_one_sample
from qtool.data.calls import whole_call
from qtool.data.dataset import Batch
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.errors import QtoolError
from qtool.signature import Array


@dataclass(frozen=True)
class LoaderItems:
    """Calls the function anew for each pass, so that it may be a generator."""

    name: str
    path: Path

    def __iter__(self) -> Iterator[Any]:
        items = hooks.resolve(self.name, "--loader")(self.path)
        return iter([items] if isinstance(items, Mapping | np.ndarray) else items)

    def source_files(self) -> list[Path]:
        """The function's file, once it has been imported."""
        where = self.name.rpartition(":")[0]
        file = where if where.endswith(".py") else getattr(sys.modules.get(where), "__file__", None)
        return [Path(file)] if file else []


class ItemReader(Reader):
    """An item is a sample or a batch: arrays by name, one array, or (either of those, labels)."""

    def __init__(self, items: Iterable[Any], request: ReadRequest, where: str) -> None:
        self.where = where
        self.whole_calls = request.options.feeds
        self._items = items
        self._request = request
        self.count, labelled = 0, set()
        for arrays in self._arrays():
            self.count += 1 if self.whole_calls else self._samples(arrays).count
            labelled.add("labels" in arrays)
        if len(labelled) > 1 and request.with_labels:
            raise QtoolError(f"{where} gives labels for only some samples. Give all or none.")

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        start, done = 0, 0
        for arrays in self._arrays():
            samples = None if self.whole_calls else self._samples(arrays)
            end = start + (samples.count if samples else 1)
            rows = []
            while done < len(indices) and indices[done] < end:
                rows.append(indices[done] - start)
                done += 1
            if samples:
                for piece in samples.read(rows, size):
                    yield replace(piece, names=tuple(str(start + int(n)) for n in piece.names))
            elif rows:
                yield whole_call(arrays, self._request, str(start), self.where)
            if done == len(indices):
                return
            start = end
        raise QtoolError(
            f"{self.where} gave {self.count} samples at first and {start} now. "
            "It must give the same samples in the same order each time it is called."
        )

    def _samples(self, arrays: dict[str, Array]) -> ArrayReader:
        if is_one_sample(arrays, self._request.inputs, self.where):
            arrays = {name: array[None] for name, array in arrays.items()}
        elif "labels" in arrays:
            arrays = arrays | {"labels": np.atleast_1d(arrays["labels"])}
        return ArrayReader(arrays, self._request, self.where)

    def _arrays(self) -> Iterator[dict[str, Array]]:
        with hooks.users_code(self.where):
            for item in self._items:
                is_pair = isinstance(item, tuple | list) and len(item) == 2
                is_pair = is_pair and (isinstance(item[0], Mapping) or hasattr(item[0], "shape"))
                feeds = item[0] if is_pair else item
                named = dict(feeds) if isinstance(feeds, Mapping) else {"arr_0": feeds}
                named |= {"labels": item[1]} if is_pair else {}
                yield {name: np.asarray(value) for name, value in named.items()}
