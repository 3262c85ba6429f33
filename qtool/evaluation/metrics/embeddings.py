"""Metrics of embedding models: cosine to float, Spearman on pairs, and neighbour recall."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from qtool.evaluation.layout import Layout
from qtool.evaluation.metrics.base import (
    Metric,
    SummedMetric,
    both,
    label_of,
    paired,
    ratio,
    scores_of,
)
from qtool.evaluation.metrics.correlation import paired_correlations
from qtool.evaluation.metrics.reading import VECTORS, Reading
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

NEIGHBOURS = 10
MAX_NEIGHBOUR_SAMPLES = 1024
_MAX_NEIGHBOUR_VALUES = 1 << 21
_PAIRS = Need(
    "pairs: one score for each, or the embeddings of samples 2i and 2i + 1, both labelled with "
    "the pair's score",
    lambda r: r.gives_score or (r.layout.channels > 1 and r.has_paired_scores()),
)
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / np.sqrt(len(rows)),
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
}


@dataclass(frozen=True)
class Pooler:
    layout: Layout
    modes: tuple[str, ...]

    @classmethod
    def of(cls, reading: Reading) -> "Pooler":
        return cls(reading.layout, reading.pooling)

    def __call__(self, sample: Sample) -> Array:
        """[2, width]: the unit vectors of both models, or zeros for one that has no direction."""
        vectors = np.stack([self._pooled(o, sample) for o in both(sample, self.layout.name)])
        with np.errstate(all="ignore"):
            units = vectors / np.sqrt(np.square(vectors).sum(1, keepdims=True))
        return np.asarray(np.nan_to_num(units, posinf=0, neginf=0))

    def _pooled(self, output: Array, sample: Sample) -> Array:
        rows = self.layout.rows(output, sample).astype(np.float64)
        rows = rows if len(rows) else np.zeros((1, rows.shape[1]))
        return np.concatenate([_POOLINGS[mode](rows) for mode in self.modes])


@register(
    "embedding_cosine", "embedding", aliases=("cosine",), needs_labels=False, needs=(VECTORS,)
)
class Cosine(SummedMetric):
    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._pooler = Pooler.of(reading)

    def add(self, sample: Sample) -> None:
        reference, quantized = self._pooler(sample)
        if reference.any():
            self.sums.add(sample.position, [[1, 1], [min((reference * quantized).sum(), 1), 1]])

    def results(self, level: float) -> dict[str, MetricResult]:
        return self.paired(self.names[0], ratio(0, 1), level, possible=(-1, 1))


@register(
    "spearman",
    "embedding",
    needs=(_PAIRS,),
    undefined_since="it needs pairs with different scores",
)
class Spearman(Metric):
    """Of a pair's label with the model's score, or with the cosine of samples 2i and 2i + 1.

    It keeps 32 bytes a pair.
    """

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._pooler = None if reading.gives_score else Pooler.of(reading)
        self._waiting: dict[int, tuple[float, Array]] = {}
        self._pairs = array("d")
        self._unpaired = False

    def add(self, sample: Sample) -> None:
        truth = float(label_of(sample).ravel()[0])
        if self._pooler:
            self._meet(sample.position // 2, truth, self._pooler(sample))
        else:
            self._pairs.extend((sample.position, truth, *scores_of(sample, self._layout.name)))

    def merge(self, other: Self) -> None:
        self._pairs.extend(other._pairs)
        self._unpaired |= other._unpaired
        for pair, (score, vectors) in other._waiting.items():
            self._meet(pair, score, vectors)

    def results(self, level: float) -> dict[str, MetricResult]:
        return (
            {} if self._unpaired else paired_correlations("spearman", self._pairs, level, chance=0)
        )

    def _meet(self, pair: int, score: float, vectors: Array) -> None:
        if pair not in self._waiting:
            self._waiting[pair] = score, vectors
            return
        first_score, first = self._waiting.pop(pair)
        self._unpaired |= first_score != score
        self._pairs.extend((pair, score, *(first * vectors).sum(1)))


@register(
    "neighbour_recall",
    "embedding",
    aliases=("neighbor_recall",),
    needs_labels=False,
    needs=(VECTORS,),
    undefined_since="it needs at least 4 samples",
)
class NeighbourRecall(Metric):
    """The share of each sample's nearest neighbours under float that quantization keeps.

    Only evenly spaced samples take part, so memory is bounded.
    """

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._pooler = Pooler.of(reading)
        width = max(self._layout.channels, 1)  # the first sample's output may be empty
        room = min(MAX_NEIGHBOUR_SAMPLES, max(_MAX_NEIGHBOUR_VALUES // width, 64))
        self._stride = -(-len(reading.evidence.dataset) // room)
        self._kept: dict[int, Array] = {}

    def add(self, sample: Sample) -> None:
        if sample.position % self._stride == 0:
            self._kept[sample.position] = self._pooler(sample).astype(np.float32)

    def merge(self, other: Self) -> None:
        self._kept |= other._kept

    def results(self, level: float) -> dict[str, MetricResult]:
        count = len(self._kept)
        k = min(NEIGHBOURS, count // 4)
        if not k or len({vectors.shape for vectors in self._kept.values()}) > 1:
            return {}
        models = np.stack([self._kept[position] for position in sorted(self._kept)], axis=1)
        reference, quantized = (vectors @ vectors.T for vectors in models)
        for similarities in (reference, quantized):
            np.fill_diagonal(similarities, -np.inf)
        found = np.argpartition(-quantized, k - 1, axis=1)[:, :k]
        # A neighbour that ties with the k-th, such as a repeated sentence, is as good as it.
        bar = np.partition(reference, -k, axis=1)[:, -k, None] - 1e-6
        recalls = (np.take_along_axis(reference, found, axis=1) >= bar).mean(1)
        differences = (recalls - recalls.sum()) / (count - 1)
        return paired(
            self.names[0], 1, recalls.mean(), differences.tolist(), level, decisions=count * k
        )
