"""Choosing some of the samples, without parting those that belong together."""

import random
from collections.abc import Iterable

import numpy as np

from qtool.data.dataset import Dataset


class _Groups:
    def __init__(self, dataset: Dataset, plain_size: int) -> None:
        """Where the data names no groups, runs of `plain_size` samples stand for them."""
        self._size, self._samples = plain_size, len(dataset)
        self._ids = dataset.groups
        self._names = None if self._ids is None else np.unique(self._ids)
        self.count = len(dataset) // plain_size if self._names is None else len(self._names)

    def holding(self, samples: int) -> int:
        """How many groups have about this many samples."""
        if self._ids is None:
            return max(samples // self._size, 1)
        return max(samples * self.count // self._samples, 1)

    def positions(self, chosen: Iterable[int]) -> list[int]:
        groups = sorted(map(int, chosen))
        if self._ids is None or self._names is None:
            return [group * self._size + i for group in groups for i in range(self._size)]
        return list(map(int, np.flatnonzero(np.isin(self._ids, self._names[groups]))))


def _in_twos(dataset: Dataset, count: int) -> _Groups:
    """Pairs in an .npz do not always announce themselves, so neighbours stay together."""
    return _Groups(dataset, 2 if count > 1 else 1)


def group_count(dataset: Dataset) -> int:
    return _Groups(dataset, 1).count


def sampled(dataset: Dataset, count: int | None, seed: int) -> Dataset:
    """The subset that --samples takes."""
    if count is None or count >= len(dataset):
        return dataset
    groups = _Groups(dataset, 1)
    chosen = random.Random(seed).sample(range(groups.count), groups.holding(count))
    return dataset.subset(groups.positions(chosen))


def spread(dataset: Dataset, count: int) -> Dataset:
    """About `count` evenly spaced samples."""
    if count >= len(dataset):
        return dataset
    groups = _in_twos(dataset, count)
    chosen = np.linspace(0, groups.count, groups.holding(count), endpoint=False)
    return dataset.subset(groups.positions(chosen))


def draw(dataset: Dataset, count: int, seed: int) -> list[int]:
    """The ascending positions of about `count` random samples."""
    if count >= len(dataset):
        return list(range(len(dataset)))
    groups = _in_twos(dataset, count)
    order = np.random.default_rng(seed).permutation(groups.count)
    return groups.positions(order[: groups.holding(count)])
