"""Signs that the data is wrongly prepared: its range, and a float model that only guesses."""

import math

import numpy as np

from qtool.evaluation.metadata import read_metadata
from qtool.evaluation.results import MetricResult, Scores
from qtool.graph.load import ModelFile
from qtool.graph.query import constant, input_at, is_op
from qtool.signature import Feeds

Range = tuple[float, float]

_PREPROCESSING = "The preprocessing is probably wrong"


class InputRanges:
    """The least and the greatest value of each input that is not an index."""

    def __init__(self) -> None:
        self.seen: dict[str, Range] = {}

    def add(self, feeds: Feeds) -> None:
        for name, feed in feeds.items():
            if feed.dtype.kind == "f" and feed.size:
                low, high = (float(end.reduce(feed, None)) for end in (np.fmin, np.fmax))
                if not math.isnan(low):  # NaN is a missing value
                    self._widen(name, low, high)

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


def range_warnings(seen: InputRanges, calibrated: dict[str, Range], samples: int) -> dict[str, str]:
    """By the name of each input that is unlike the calibration's."""
    warnings = {}
    for name, (low, high) in seen.seen.items():
        if name not in calibrated:
            continue
        start, end = calibrated[name]
        width = end - start
        outside = max(start - low, high - end) > width > 0
        # Photos scaled to 0..1 for a model calibrated on 0..255 stay inside its range.
        squeezed = samples >= 8 and 0 < high - low < width / 32
        if outside or squeezed:
            warnings[name] = (
                f"The input {name!r} runs from {low:.4g} to {high:.4g}, "
                f"{'far outside' if outside else 'a sliver of'} its calibrated range of "
                f"{start:.4g} to {end:.4g}. {_PREPROCESSING}: check the scaling, mean and std "
                "of both data sets."
            )
    return warnings


def guessing(scores: Scores, samples: int, name: str | None = None) -> str | None:
    """Says so if the float model only guesses: in this metric, or in the first that can tell."""
    known = {key: metric for key, metric in scores.metrics.items() if metric.chance is not None}
    # Only rmse knows what guessing would score, and it speaks for mae too.
    name = "rmse" if name == "mae" else name or next(iter(known), None)
    if name not in known or not is_near_chance(name, metric := known[name], samples):
        return None
    assert metric.chance is not None
    unit = "%" if metric.fraction else ""
    return (
        f"The float model is near chance: {name} is {metric.float * metric.scale:.4g}{unit}, and "
        f"guessing gives {metric.chance * metric.scale:.4g}{unit}. {_PREPROCESSING}: check the "
        "options for images or audio, the tokenizer, and the order of the classes."
    )


def is_near_chance(name: str, metric: MetricResult, samples: int) -> bool:
    chance = metric.chance or 0.0
    if name == "perplexity":
        return metric.float > chance / 4
    if not metric.higher_is_better:
        return metric.float > 0.99 * chance
    luck = 3 * math.sqrt(max(chance * (1 - chance), 0) / max(samples, 1))
    lead = min(max(luck, 0.05 * (1 - chance)), 0.3 * (1 - chance))
    return metric.float < chance + lead
