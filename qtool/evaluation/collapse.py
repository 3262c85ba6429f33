"""Whether a quantized model has lost most of its use, whatever limits the user has set."""

import math
from collections.abc import Iterator, Mapping

from qtool.evaluation.fidelity import Fidelity
from qtool.evaluation.results import MetricResult, OutputResult
from qtool.evaluation.sanity import is_near_chance

LOST_SHARE = 0.25
"""Of an accuracy's float value."""

_LEAST_CHANGED_ANSWERS, _LEAST_CHANGED_POSITIONS = 3, 16
_SWAYED_BY_TIES = ("neighbour_recall", "token_agreement")


def metric_signs(metrics: Mapping[str, MetricResult], samples: int) -> Iterator[str]:
    for name, metric in metrics.items():
        is_significant = (metric.drop_interval or (metric.drop,))[0] > 0
        if is_significant and metric.drop > _bearable_drop(name, metric, samples):
            unit = "%" if metric.fraction else ""
            before, after = metric.float * metric.scale, metric.quantized * metric.scale
            yield f"{name} went from {before:.4g}{unit} to {after:.4g}{unit}"


def output_signs(fidelity: Fidelity, result: OutputResult, is_task: bool) -> Iterator[str]:
    name = fidelity.layout.name
    yield from (f"{name!r} {sign}" for sign in fidelity.collapse_signs())
    if result.agreement is not None and result.agreement < _least_agreement(
        fidelity, result, is_task
    ):
        yield f"{name!r} agrees with float only {result.agreement:.0%} of the time"


def _bearable_drop(name: str, metric: MetricResult, samples: int) -> float:
    # Near-ties reorder neighbours in a sound model, and an error near 0 doubles easily.
    limits = [float("inf")]
    if name == "perplexity":
        limits.append(metric.float)
    elif metric.fraction and metric.higher_is_better and name not in _SWAYED_BY_TIES:
        limits.append(max(LOST_SHARE * metric.float, 0.01))
    elif name == "kl":
        limits.append(math.log(2))  # as bad as twice the perplexity
    elif name in ("wer", "cer"):
        limits.append(max(LOST_SHARE * (1 - metric.float), 0.01))
    if metric.chance is not None and not is_near_chance(name, metric, samples):
        limits.append(abs(metric.float - metric.chance) / 2)
    return min(limits)


def _least_agreement(fidelity: Fidelity, result: OutputResult, is_task: bool) -> float:
    """Half-way from guessing to agreeing always, where the output makes a choice."""
    layout, kind = fidelity.layout, result.agreement_kind
    if kind in ("cosine", "detections", "ranks", "spans", "words"):
        return 0.5
    if kind == "overlap":
        return 0.5 if fidelity.changed_answers >= _LEAST_CHANGED_POSITIONS else 0.0
    # The brightest colour of a picture and the sign of a waveform are nobody's answer.
    is_signal = kind != "exact" and layout.channels in (1, 3) and fidelity.rows_per_sample > 1
    is_choice = is_task or layout.probabilities or layout.tokens or not is_signal
    is_choice &= not fidelity.has_varying_channels
    if layout.is_list or not is_choice or fidelity.changed_answers < _LEAST_CHANGED_ANSWERS:
        return 0.0
    return 0.5 if kind == "exact" else (1 + 1 / max(layout.channels, 2)) / 2
