"""From a reader's raw samples to checked batches of the size that a model takes."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from qtool.data import conform, masks
from qtool.data.dataset import Batch, Conventions, Dataset
from qtool.data.details import Hints, Shown
from qtool.data.labels import Labels
from qtool.signature import Array, TensorSpec

_HASH_BATCH = 16
_LEAST_IMAGE_SIDE = 16


class Reader(ABC):
    """One kind of data. It keeps no file open between reads, so it can be sent to a worker."""

    where: str
    """How messages name the data."""
    count: int
    files: tuple[Path, ...] = ()
    inferred: tuple[str, ...] = ()
    conventions: Conventions = Conventions()
    class_names: tuple[str, ...] | None = None
    settings: tuple[Path, ...] = ()
    groups: Array | None = None
    hints: Hints = Hints()
    usual_samples: int | None = None
    """How many are used of more, unless the user says."""
    has_gaps: bool = False
    """Its feeds may hold NaN, which the model replaces."""
    whole_calls: bool = False
    made_masks: tuple[str, ...] = ()
    """The inputs that the reader fills itself, with 0 at padding."""
    labels: Array | None = None
    """Of all samples, where they come from a table."""

    @abstractmethod
    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        """The samples at these ascending positions, in pieces of at most `size`."""

    def use_labels(self, labels: Labels) -> None:
        self.labels = labels.values
        self.inferred += labels.inferred
        if labels.classes:
            self.class_names = labels.classes.names

    def show(self, index: int) -> Shown:
        """Arrays that look like an image are shown with their range stretched over the greys."""
        for feed in next(self.read([index], 1)).feeds.values():
            if feed.ndim == 4 and feed.dtype.kind in "fu" and not self.whole_calls:
                image = np.moveaxis(feed[0], 0, -1) if feed.shape[1] in (1, 3) else feed[0]
                if image.shape[2] in (1, 3) and min(image.shape[:2]) >= _LEAST_IMAGE_SIDE:
                    levels = (image - image.min()) / np.float32(np.ptp(image) or 1) * 255
                    return Shown(pixels=levels.astype(np.uint8).repeat(3 // image.shape[2], 2))
        return Shown()

    def identities(self, indices: Sequence[int]) -> Iterator[bytes] | None:
        """Bytes that stand for each sample, where they are cheaper or steadier than its feeds."""
        return None


class StreamedDataset(Dataset):
    def __init__(
        self, reader: Reader, inputs: Sequence[TensorSpec], indices: Sequence[int] | None = None
    ) -> None:
        self._reader = reader
        self._inputs = tuple(inputs)
        self._indices = range(reader.count) if indices is None else indices
        self._fingerprint: str | None = None
        self.files = tuple(dict.fromkeys((*reader.files, *reader.settings)))
        self.settings, self.hints = reader.settings, reader.hints
        self.inferred = tuple(dict.fromkeys(reader.inferred))
        self.conventions = reader.conventions
        self.class_names = reader.class_names
        if reader.groups is not None:
            self.groups = reader.groups if indices is None else reader.groups[list(indices)]

    def __len__(self) -> int:
        return len(self._indices)

    def batches(self, size: int) -> Iterator[Batch]:
        return _read_ahead(self._batches(size))

    def subset(self, indices: Sequence[int]) -> Dataset:
        if any(a >= b for a, b in pairwise([-1, *indices, len(self)])):
            raise ValueError("a subset's positions must ascend and lie inside the data")
        return StreamedDataset(self._reader, self._inputs, [self._indices[i] for i in indices])

    def show(self, position: int) -> Shown:
        return self._reader.show(self._indices[position])

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            digest = hashlib.sha256()
            for part in self._reader.identities(self._indices) or self._contents():
                digest.update(part)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def _batches(self, size: int) -> Generator[Batch, None, None]:
        fixed = conform.fixed_batch_size(self._inputs) if not self._reader.whole_calls else None
        size = fixed or size
        for batch in _regrouped(self._pieces(size), size):
            if fixed and batch.count < fixed:
                rows = np.arange(fixed) % batch.count
                batch = replace(batch, feeds={name: a[rows] for name, a in batch.feeds.items()})
            mask = masks.token_mask(batch.feeds, self.conventions.padding)
            if mask is not None and batch.token_mask is None:
                batch = replace(batch, token_mask=mask if batch.whole_call else mask[: batch.count])
            yield batch

    def _pieces(self, size: int) -> Iterator[Batch]:
        reader, padding = self._reader, self.conventions.padding
        for piece in reader.read(self._indices, size):
            feeds = {
                spec.name: conform.converted(
                    spec, piece.feeds[spec.name], piece.names, reader.where, reader.has_gaps
                )
                for spec in self._inputs
            }
            if padding and padding.value == 1 and padding.input in reader.made_masks:
                feeds[padding.input] = (feeds[padding.input] == 0).astype(
                    feeds[padding.input].dtype
                )
            yield replace(piece, feeds=feeds)

    def _contents(self) -> Iterator[bytes]:
        for piece in self._pieces(_HASH_BATCH):
            columns = [*piece.feeds.values(), *([] if piece.labels is None else [piece.labels])]
            for row in range(piece.count):
                for column in columns:
                    array = np.asarray(column if piece.whole_call else column[row])
                    yield repr(array.shape).encode()
                    yield repr(array.tolist()).encode() if array.dtype == "O" else array.tobytes()


def _regrouped(pieces: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Join neighbours of equal shapes into batches of up to `size`."""
    held: list[Batch] = []
    count = 0
    for piece in pieces:
        if held and _shapes(piece) != _shapes(held[0]):
            yield _joined(held)
            held, count = [], 0
        held.append(piece)
        count += piece.count
        if piece.whole_call or count == size:
            yield _joined(held)
            held, count = [], 0
        elif count > size:
            batch = _joined(held)
            yield _part(batch, slice(size))
            held, count = [_part(batch, slice(size, None))], count - size
    if held:
        yield _joined(held)


def _shapes(batch: Batch) -> list[tuple[int, ...]]:
    labels = [batch.labels] if isinstance(batch.labels, np.ndarray) else []
    return [array.shape[1:] for array in (*batch.feeds.values(), *labels)]


def _joined(pieces: Sequence[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    first = pieces[0]
    labels: Array | list[Array] | None = None
    if first.labels is not None:
        rows = [row for piece in pieces if piece.labels is not None for row in piece.labels]
        labels = rows if isinstance(first.labels, list) else np.stack(rows)
    masks = [piece.token_mask for piece in pieces if piece.token_mask is not None]
    return Batch(
        {name: np.concatenate([piece.feeds[name] for piece in pieces]) for name in first.feeds},
        tuple(name for piece in pieces for name in piece.names),
        labels,
        np.concatenate(masks) if masks else None,
        details=tuple(detail for piece in pieces for detail in piece.details),
    )


def _part(batch: Batch, rows: slice) -> Batch:
    return Batch(
        {name: array[rows] for name, array in batch.feeds.items()},
        batch.names[rows],
        None if batch.labels is None else batch.labels[rows],
        None if batch.token_mask is None else batch.token_mask[rows],
        details=batch.details[rows],
    )


def _read_ahead(batches: Generator[Batch, None, None]) -> Iterator[Batch]:
    """Decode the next batch on another thread while the caller works on this one."""
    with closing(batches), ThreadPoolExecutor(1, "qtool-data") as pool:
        coming = pool.submit(lambda: next(batches, None))
        while (batch := coming.result()) is not None:
            coming = pool.submit(lambda: next(batches, None))
            yield batch
