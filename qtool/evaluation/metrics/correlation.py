"""Spearman's rank correlation, for both models."""

from collections.abc import Sequence

import numpy as np

from qtool.evaluation.metrics.base import paired
from qtool.evaluation.results import MetricResult
from qtool.signature import Array

_GROUPS = 64


def paired_correlations(
    name: str, values: Sequence[float], level: float, chance: float | None = None
) -> dict[str, MetricResult]:
    """`values` has four numbers a sample: its position, the truth, and each model's score."""
    rows = np.array(values).reshape(-1, 4)
    if len(rows) < 2:
        return {}
    groups = rows[:, 0] % _GROUPS
    left_out = (_correlations(rows[groups != group, 1:]) for group in np.unique(groups))
    differences = [reference - quantized for reference, quantized in left_out]
    found = _correlations(rows[:, 1:])
    return paired(name, *found, differences, level, chance=chance, possible=(-1, 1))


def _correlations(columns: Array) -> tuple[float, float]:
    """Of the second and the third column with the first."""
    gold, *models = (_centred_ranks(column) for column in columns.T)
    with np.errstate(all="ignore"):
        reference, quantized = (
            (gold * m).sum() / np.sqrt((gold**2).sum() * (m**2).sum()) for m in models
        )
    return float(reference), float(quantized)


def _centred_ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    ordered = np.sort(values)
    below, through = ordered.searchsorted(values, "left"), ordered.searchsorted(values, "right")
    return np.asarray((below + through - len(values)) / 2)
