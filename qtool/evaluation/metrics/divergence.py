"""How far a language model's predictions are from the float model's."""

import numpy as np

from qtool.evaluation.metrics.base import SummedMetric, both, ratio
from qtool.evaluation.metrics.language import LOGITS, LOGITS_AT_ONCE
from qtool.evaluation.metrics.registry import register
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

_NATS, _AGREED, _TOKENS = range(3)
_LEAST_LOGIT = -1e4  # a barred token's is minus infinity


@register(
    "kl", "language modelling", aliases=("kl_divergence",), needs_labels=False, needs=(LOGITS,)
)
@register("token_agreement", "language modelling", needs_labels=False, needs=(LOGITS,))
class Divergence(SummedMetric):
    """Both are means over tokens, and the float model is perfect by both."""

    sums_per_model = 3

    def add(self, sample: Sample) -> None:
        before, after = (self._layout.rows(x, sample) for x in both(sample, self._layout.name))
        nats, agreed, step = 0.0, 0, max(LOGITS_AT_ONCE // before.shape[1], 1)
        for start in range(0, len(before), step):
            (ours, best), (theirs, chosen) = (
                self._log_chances(x[start : start + step]) for x in (before, after)
            )
            terms = np.einsum("tv,tv->t", np.exp(ours), ours - theirs)
            nats += float(np.maximum(terms, 0).sum(dtype=np.float64))
            agreed += int(np.sum((best == chosen) & ~np.isnan(terms)))
        self.sums.add(sample.position, [(0, len(before), len(before)), (nats, agreed, len(before))])

    def results(self, level: float) -> dict[str, MetricResult]:
        return self.paired(
            "kl", ratio(_NATS, _TOKENS), level, higher_is_better=False, fraction=False
        ) | self.paired(
            "token_agreement", ratio(_AGREED, _TOKENS), level, decisions=self.sums.total[0, _TOKENS]
        )

    def _log_chances(self, rows: Array) -> tuple[Array, Array]:
        """With the likeliest token of each row."""
        rows = rows.astype(np.float32)
        if self._layout.probabilities:
            np.log(rows, out=rows)
        best = rows.argmax(1)
        rows -= rows[np.arange(len(rows)), best][:, None]
        np.maximum(rows, _LEAST_LOGIT, out=rows)
        rows -= np.log(np.exp(rows).sum(1, keepdims=True))
        return rows, best
