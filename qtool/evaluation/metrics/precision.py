"""Average precision by COCO's rule, from counts that merge across shards."""

from array import array
from collections import Counter

import numpy as np

from qtool.evaluation.metrics.boxes import Detections
from qtool.signature import Array

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
GROUPS = 16
"""Of samples, each of which is left out in turn for the interval."""

_SCORE_BINS = 2048
_RECALLS = np.linspace(0, 1, 101)
_FLAGS = np.arange(2 * len(IOU_THRESHOLDS))


class Curves:
    """Precision against recall for each class and group of samples.

    Detections are only counted, in bins of their score. Hits cost 8 bytes each, and there are no
    more of them than a few for each labelled object.
    """

    def __init__(self) -> None:
        self.groups: set[int] = set()
        self._objects: Counter[tuple[int, int]] = Counter()
        self._counts: dict[int, Array] = {}
        self._hits: dict[int, array[int]] = {}

    @property
    def objects(self) -> int:
        return self._objects.total()

    def objects_of(self, index: int) -> Array:
        """Of one class, in each group."""
        return np.array([self._objects[index, group] for group in range(GROUPS)])

    def add(
        self, group: int, found: Detections, labels: Array, hits: Array, ignored: Array
    ) -> None:
        """`hits` and `ignored` are [detections, thresholds]. `labels` has each object's class."""
        self.groups.add(group)
        self._objects.update((int(index), group) for index in labels)
        bits = np.hstack([hits, ignored]) @ (1 << _FLAGS)
        # Most detections have a low score, and the root gives those narrower bins.
        bins = np.clip((1 - np.sqrt(found.scores)) * _SCORE_BINS, 0, _SCORE_BINS - 1).astype(
            np.int64
        )
        for index in np.unique(found.classes).tolist():
            own = found.classes == index
            np.add.at(self._counts_of(index)[group], bins[own], 1)
            own &= bits > 0
            self._hits[index].extend((bits[own] * GROUPS + group) * _SCORE_BINS + bins[own])

    def merge(self, other: "Curves") -> None:
        self.groups |= other.groups
        self._objects += other._objects
        for index, counts in other._counts.items():
            self._counts_of(index)[:] += counts
            self._hits[index].extend(other._hits[index])

    def precisions(self) -> dict[int, Array]:
        """For each labelled class, [1 + groups, thresholds].

        The first row is of all samples, and the others have one group left out. A row is NaN if
        that leaves no object.
        """
        return {index: self._of_class(index) for index in sorted({x for x, _ in self._objects})}

    def _of_class(self, index: int) -> Array:
        counts, hits = self._counts_of(index), np.array(self._hits[index], np.int64)
        bits, groups = np.divmod(hits // _SCORE_BINS, GROUPS)
        bins, at = np.unique(hits % _SCORE_BINS, return_inverse=True)
        flags = np.zeros((GROUPS, len(bins), len(_FLAGS)))
        np.add.at(flags, (groups, at), bits[:, None] >> _FLAGS & 1)
        right, ignored = np.split(flags.cumsum(1), 2, axis=2)
        found = counts.cumsum(1, np.int64)[:, bins, None] - ignored
        curves = map(_all_then_without_each, (right, found, self.objects_of(index)))
        return np.array([_average_precisions(*parts) for parts in zip(*curves, strict=True)])

    def _counts_of(self, index: int) -> Array:
        if index not in self._counts:
            self._counts[index] = np.zeros((GROUPS, _SCORE_BINS), np.uint32)
            self._hits[index] = array("q")
        return self._counts[index]


def _all_then_without_each(groups: Array) -> Array:
    total = groups.sum(0, keepdims=True)
    return np.concatenate([total, total - groups])


def _average_precisions(right: Array, found: Array, objects: int) -> list[float]:
    """The mean, over 101 recalls, of the best precision at that recall or more."""
    if not objects:
        return [np.nan] * len(IOU_THRESHOLDS)
    precision = right / np.maximum(found, 1)
    best = np.maximum.accumulate(np.pad(precision, ((0, 1), (0, 0)))[::-1])[::-1]
    needed = _RECALLS * objects - 1e-9
    return [best[hits.searchsorted(needed), t].mean() for t, hits in enumerate(right.T)]
