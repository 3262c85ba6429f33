"""How well a query's documents are ordered, by a cross-encoder's scores or by embeddings."""

from array import array
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from qtool.evaluation.intervals import GroupedSums
from qtool.evaluation.metrics.base import Change, Metric, effect, label_of, ratio, scores_of
from qtool.evaluation.metrics.correlation import paired_correlations
from qtool.evaluation.metrics.embeddings import Pooler
from qtool.evaluation.metrics.grouped import GroupedMetric
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

USUAL_DEPTH = 10

_RANKINGS = Need(
    "rows of a query with its positives and negatives, and a model that scores or embeds them",
    lambda reading: reading.ranks,
)
_TRAITS = {
    "needs": (_RANKINGS,),
    "undefined_since": "no query has both a relevant document and a less relevant one",
}


class _Document(NamedTuple):
    position: int
    name: str
    relevance: float
    """Negative for a query that is embedded on its own."""
    values: Array
    """From the float and the quantized model: a score each, or a unit vector each."""


@register("ndcg", "ranking", pattern="ndcg([1-9][0-9]{0,5})?", **_TRAITS)
@register("mrr", "ranking", pattern="mrr([1-9][0-9]{0,5})?", **_TRAITS)
class Ranked(GroupedMetric[_Document]):
    """Documents of equal score count as if their order were drawn by lot."""

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._pooler = None if reading.gives_score else Pooler.of(reading)
        # The third row is what equal scores for all would get.
        self.sums = GroupedSums(3, len(names) + 1)

    def part_of(self, sample: Sample) -> _Document:
        values = self._pooler(sample) if self._pooler else scores_of(sample, self._layout.name)
        return _Document(sample.position, sample.name, float(label_of(sample).item()), values)

    def add_group(self, group: int, parts: list[_Document]) -> Change | None:
        documents = parts[1:] if self._pooler else parts
        relevances = np.array([max(document.relevance, 0) for document in documents])
        if not documents or relevances.min() == relevances.max():
            return None
        values = np.array([document.values for document in documents])
        scores = ((values * parts[0].values).sum(2) if self._pooler else values).T
        rows = (*scores, np.zeros(len(documents)))
        self.sums.add(
            group, [[*(_value(n, row, relevances) for n in self.names), 1] for row in rows]
        )
        before, after = (documents[best] for best in scores.argmax(1))
        if before is after:
            return None
        return Change(
            effect(before.relevance > 0, after.relevance > 0),
            before.name,
            after.name,
            sample=(before.position, before.name),
            chosen=(before.position, after.position),
        )

    def results(self, level: float) -> dict[str, MetricResult]:
        found: dict[str, MetricResult] = {}
        for index, name in enumerate(self.names if self.sums.samples else ()):
            value, queries = ratio(index, -1), self.sums.samples
            chance = value(self.sums.total[2])
            found |= self.paired(name, value, level, chance=chance, decisions=queries)
        return found


def _value(name: str, scores: Array, relevances: Array) -> float:
    kind = name.rstrip("0123456789")
    depth = int(name.removeprefix(kind) or USUAL_DEPTH)
    order = np.argsort(-scores, kind="stable")
    ties = [relevances[list(tied)] for _, tied in groupby(order, scores.__getitem__)]
    if kind == "mrr":
        return _reciprocal_rank(ties, depth)
    gains = np.concatenate([np.full(len(tied), tied.mean()) for tied in ties])[:depth]
    discounts = 1 / np.log2(np.arange(len(gains)) + 2)
    return float(gains @ discounts / (np.sort(relevances)[::-1][:depth] @ discounts))


def _reciprocal_rank(ties: list[Array], depth: int) -> float:
    first = next(number for number, tied in enumerate(ties) if tied.any())
    above, size, relevant = sum(map(len, ties[:first])), len(ties[first]), (ties[first] > 0).sum()
    total, none_yet = 0.0, 1.0
    for place in range(min(size - relevant + 1, depth - above)):
        is_here = relevant / (size - place)
        total, none_yet = total + none_yet * is_here / (above + place + 1), none_yet * (1 - is_here)
    return total


@register(
    "rank_correlation",
    "ranking",
    needs_labels=False,
    needs=(Need("one score for each sample", lambda reading: reading.gives_score),),
    undefined_since="the float model gives every sample the same score",
)
class RankCorrelation(Metric):
    """Spearman's correlation of the quantized model's scores with the float model's."""

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._rows = array("d")

    def add(self, sample: Sample) -> None:
        before, after = scores_of(sample, self._layout.name)
        self._rows.extend((sample.position, before, before, after))

    def merge(self, other: Self) -> None:
        self._rows.extend(other._rows)

    def results(self, level: float) -> dict[str, MetricResult]:
        return paired_correlations(self.names[0], self._rows, level)
