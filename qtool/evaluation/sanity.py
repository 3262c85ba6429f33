"""Warnings about results that need no gate to be wrong."""

import math

import numpy as np

from qtool.evaluation.metadata import read_metadata
from qtool.evaluation.results import MetricResult, Scores
from qtool.graph.load import ModelFile
from qtool.graph.query import constant, input_at, is_op
from qtool.signature import Feeds

Range = tuple[float, float]

COLLAPSE_SQNR_DB = 5.0
COLLAPSE_SHARE = 0.25
"""Of a metric's float value."""

_PREPROCESSING = "The preprocessing is probably wrong"


class InputRanges:
    """The least and the greatest value of each input that is not an index."""

    def __init__(self) -> None:
        self.seen: dict[str, Range] = {}

    def add(self, feeds: Feeds) -> None:
        for name, feed in feeds.items():
            if feed.dtype.kind == "f" and feed.size:
                self._widen(name, float(feed.min()), float(feed.max()))

    def merge(self, other: "InputRanges") -> None:
        for name, bounds in other.seen.items():
            self._widen(name, *bounds)

    def _widen(self, name: str, low: float, high: float) -> None:
        before = self.seen.get(name, (low, high))
        self.seen[name] = min(before[0], low), max(before[1], high)


def calibrated_ranges(quantized: ModelFile) -> dict[str, Range]:
    """From qtool's metadata or, in another tool's file, from the inputs' own quantizers."""
    ranges = {}
    for value in quantized.model.graph.inputs:
        for node in (node for node in value.consumers() if is_op(node, "QuantizeLinear")):
            scale, zero = constant(input_at(node, 1)), constant(input_at(node, 2))
            if scale is None or zero is None or zero.dtype.kind not in "iu":
                continue
            if scale.size == zero.size == 1:
                step, offset, codes = float(scale.item()), int(zero.item()), np.iinfo(zero.dtype)
                ranges[str(value.name)] = (codes.min - offset) * step, (codes.max - offset) * step
    return ranges | (read_metadata(quantized, "qtool.input_ranges", dict[str, Range]) or {})


def range_warnings(seen: InputRanges, calibrated: dict[str, Range], samples: int) -> list[str]:
    warnings = []
    for name, (low, high) in seen.seen.items():
        if name not in calibrated:
            continue
        start, end = calibrated[name]
        width = end - start
        outside = max(start - low, high - end) > width > 0
        # Photos scaled to 0..1 for a model calibrated on 0..255 stay inside its range.
        squeezed = samples >= 8 and 0 < high - low < width / 32
        if outside or squeezed:
            warnings.append(
                f"The input {name!r} runs from {low:.4g} to {high:.4g}, "
                f"{'far outside' if outside else 'a sliver of'} its calibrated range of "
                f"{start:.4g} to {end:.4g}. {_PREPROCESSING}: check the scaling, mean and std "
                "of both data sets."
            )
    return warnings


def chance_warnings(scores: Scores, samples: int) -> list[str]:
    name = next((name for name, m in scores.metrics.items() if m.chance is not None), None)
    if name is None or not _near_chance(name, metric := scores.metrics[name], samples):
        return []
    assert metric.chance is not None
    unit = "%" if metric.fraction else ""
    return [
        f"The float model is near chance: {name} is {metric.float * metric.scale:.4g}{unit}, and "
        f"guessing gives {metric.chance * metric.scale:.4g}{unit}, so its drop says little. "
        f"{_PREPROCESSING}: check the image options or the tokenizer, and the order of the classes."
    ]


def _near_chance(name: str, metric: MetricResult, samples: int) -> bool:
    chance = metric.chance or 0.0
    if name == "perplexity":
        return metric.float > chance / 4
    if not metric.higher_is_better:
        return metric.float > 0.95 * chance
    luck = min(3 * math.sqrt(chance * (1 - chance) / samples), 0.15)
    return chance < 1 and metric.float < chance + max(luck, 0.05 * (1 - chance))


def collapse_signs(scores: Scores) -> list[str]:
    signs = []
    for name, metric in scores.metrics.items():
        # Near-ties reorder neighbours in a sound model, and an error near 0 doubles easily.
        telling = name == "perplexity" or (metric.fraction and name != "neighbour_recall")
        least = metric.drop_interval[0] if metric.drop_interval else metric.drop
        share = 1.0 if name == "perplexity" else COLLAPSE_SHARE
        if telling and least > 0 and metric.drop > share * abs(metric.float) > 0.01:
            unit = "%" if metric.fraction else ""
            before, after = metric.float * metric.scale, metric.quantized * metric.scale
            signs.append(f"{name} went from {before:.4g}{unit} to {after:.4g}{unit}")
            break
    for name, output in scores.outputs.items():
        few_agree = output.agreement is not None and output.agreement < 0.5
        if output.sqnr_db is not None and output.sqnr_db < COLLAPSE_SQNR_DB:
            signs.append(f"{name!r} has an SQNR of {output.sqnr_db:.1f} dB")
        elif few_agree and (output.sqnr_db is None or output.sqnr_db < 15):
            signs.append(f"{name!r} agrees with float only {output.agreement:.0%} of the time")
    return signs[:3]
