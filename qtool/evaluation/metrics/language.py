"""Perplexity and next-token accuracy of a causal language model."""

import numpy as np

from qtool.errors import QtoolError
from qtool.evaluation.metrics.base import SummedMetric, both, ratio
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample
from qtool.signature import Array

_LOSS, _RIGHT, _TOKENS = range(3)
LOGITS_AT_ONCE = 1 << 17  # elements, so that a block of logits is exponentiated in the cache

LOGITS = Need(
    "logits of shape [samples, tokens, vocabulary]",
    lambda r: bool(r.layout.tokens or r.generates) and r.output.ndim == 3,
)
_TOKEN_IDS = Need(
    "a model whose input is token ids", lambda r: r.evidence.sample.token_ids is not None
)
_CONTINUES = Need(
    "a model that continues its input. For an encoder-decoder, use kl or words_changed",
    lambda r: r.generates != "answer",
)
_CAUSAL = Need(
    "a model that predicts the next token, and this one sees the tokens that follow",
    lambda r: not r.sees_later_tokens,
)


@register(
    "perplexity",
    "language modelling",
    needs_labels=False,
    needs=(_CONTINUES, LOGITS, _TOKEN_IDS, _CAUSAL),
)
class NextToken(SummedMetric):
    """Each position predicts the input's next token, unless the labels name other targets."""

    sums_per_model = 3

    @classmethod
    def is_wanted(cls, reading: Reading, names: tuple[str, ...]) -> bool:
        return bool(names) or (reading.scores_next_token and "token_accuracy" in reading.names)

    def add(self, sample: Sample) -> None:
        outputs = both(sample, self._layout.name)
        targets = _targets(sample).ravel()
        rows = np.flatnonzero(targets >= 0)
        if targets.max(initial=0) >= self._layout.channels:
            raise QtoolError(
                f"Sample {sample.name} has the token {targets.max()}, but the output "
                f"{self._layout.name!r} has {self._layout.channels} classes. "
                "Perplexity needs a language model's logits and its own tokenizer."
            )
        sums = [self._sums(self._layout.all_rows(o), rows, targets[rows]) for o in outputs]
        self.sums.add(sample.position, sums)

    def results(self, level: float) -> dict[str, MetricResult]:
        return self.paired(
            "perplexity",
            lambda sums: float(np.exp(sums[_LOSS] / sums[_TOKENS])),
            level,
            higher_is_better=False,
            fraction=False,
            chance=self._layout.channels,
            possible=(1, np.inf),
        ) | self.paired(
            "token_accuracy", ratio(_RIGHT, _TOKENS), level, decisions=self.sums.total[0, _TOKENS]
        )

    def _sums(self, logits: Array, rows: Array, targets: Array) -> tuple[float, float, float]:
        loss, right, step = 0.0, 0, max(LOGITS_AT_ONCE // logits.shape[1], 1)
        with np.errstate(all="ignore"):
            for start in range(0, len(rows), step):
                block = logits[rows[start : start + step]].astype(np.float32, copy=False)
                if self._layout.probabilities:
                    np.log(np.maximum(block, 1e-30), out=block)
                each, wanted = np.arange(len(block)), targets[start : start + step]
                best = block.argmax(1)
                block -= block[each, best][:, None]
                shifted = block[each, wanted]
                losses = np.log(np.exp(block, out=block).sum(1)) - shifted
                loss += float(losses.sum(dtype=np.float64))
                right += int(np.sum((best == wanted) & ~np.isnan(losses)))
        return loss, right, len(rows)


def _targets(sample: Sample) -> Array:
    """The token that each position should predict, or -1."""
    ids, mask = sample.token_ids, sample.token_mask
    assert ids is not None
    assert mask is not None
    tokens = np.where(mask, ids, -1)
    if sample.label is not None and sample.label.size == ids.size:
        labels = np.where(mask, sample.label.reshape(ids.shape), -1).astype(np.int64)
        if not ((labels == ids) | (labels < 0)).all():
            return labels
        tokens = labels  # the inputs again, as Hugging Face writes them, with -100 to ignore
    targets = np.full(ids.shape, -1)
    targets[:, :-1] = np.where(mask[:, :-1], tokens[:, 1:], -1)
    return targets
