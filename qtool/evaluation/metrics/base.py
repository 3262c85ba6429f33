"""What every task metric looks like."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self, TypedDict, Unpack

import numpy as np

from qtool.errors import QtoolError
from qtool.evaluation.intervals import GroupedSums, interval, within
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.results import Box, ClassResult, Interval, MetricResult, Texts
from qtool.evaluation.samples import Sample
from qtool.signature import Array

# JSON has no infinity, and a model that gives NaN must still fail its gate.
_WORST = math.sqrt(sys.float_info.max)

Effect = Literal["broke", "fixed", "changed"]


@dataclass(frozen=True)
class Change:
    """A sample's answer before and after."""

    effect: Effect
    reference: str
    quantized: str
    label: str | None = None
    sample: tuple[int, str] | None = None
    """The position and the name to list it under, for the answer of a group of samples."""
    texts: Texts | None = None
    boxes: tuple[tuple[Box, ...], tuple[Box, ...]] | None = None
    chosen: tuple[int, int] | None = None
    """These three are as in `ChangedSample`."""


def effect(was_right: bool, is_right: bool) -> Effect:
    return "changed" if was_right == is_right else "broke" if was_right else "fixed"


class Traits(TypedDict, total=False):
    """The first three are as in `MetricResult`, and `decisions` as in `interval`."""

    higher_is_better: bool
    fraction: bool
    chance: float | None
    decisions: float
    possible: Interval
    """The values that the metric can take. By default 0 to 1 for a fraction, else 0 and above."""


class Metric(ABC):
    """One or more metrics that share their work. It is pickled, so it must not keep `reading`."""

    compares_answers = False
    """Whether `add` reports changes."""

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        """`names` are those of its registered names that are wanted."""
        self.names, self._layout = names, reading.layout

    @classmethod
    def is_wanted(cls, reading: Reading, names: tuple[str, ...]) -> bool:
        return bool(names)

    @abstractmethod
    def add(self, sample: Sample) -> Change | None: ...

    @abstractmethod
    def merge(self, other: Self) -> Sequence[Change] | None:
        """Returns the changes that show only now, in groups that the shards had parted."""

    @abstractmethod
    def results(self, level: float) -> dict[str, MetricResult]:
        """A metric that the data left undefined is missing."""

    @property
    def answers(self) -> int | None:
        """How many it compares, if that is not one for each sample."""
        return None

    def by_class(self) -> list[ClassResult]:
        return []

    def warnings(self) -> list[str]:
        return []


class SummedMetric(Metric):
    """A function of sums over the samples: row 0 for the float model, row 1 for the quantized."""

    sums_per_model = 2
    """By default a total and a count."""

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self.sums = GroupedSums(2, self.sums_per_model)

    def merge(self, other: Self) -> Sequence[Change] | None:
        self.sums.merge(other.sums)
        return None

    def paired(
        self, name: str, value: Callable[[Array], float], level: float, **traits: Unpack[Traits]
    ) -> dict[str, MetricResult]:
        with np.errstate(all="ignore"):
            reference, quantized = map(value, self.sums.total[:2])
        differences = self.sums.replicates(lambda total: value(total[0]) - value(total[1]))
        return paired(name, reference, quantized, differences, level, **traits)


def paired(
    name: str,
    reference: float,
    quantized: float,
    differences: Sequence[float],
    level: float,
    **traits: Unpack[Traits],
) -> dict[str, MetricResult]:
    """`differences` are jackknife replicates of float minus quantized."""
    if not math.isfinite(reference):
        return {}
    sign, fraction = 1 if traits.get("higher_is_better", True) else -1, traits.get("fraction", True)
    broken = not abs(quantized) < _WORST
    if broken:
        quantized = 0.0 if fraction and sign > 0 else -sign * _WORST
    drop = sign * (reference - quantized) + 0.0
    bounds: Interval | None = drop, drop
    if not broken:
        drops = [sign * difference for difference in differences]
        better = 0 if fraction else -1  # no one sample can ruin a fraction
        bounds = interval(drop, drops, level, decisions=traits.get("decisions"), better=better)
        possible = traits.get("possible", (0, 1 if fraction else math.inf))
        bounds = within(bounds, *sorted(sign * (reference - end) + 0.0 for end in possible))
    result = MetricResult(
        float=reference,
        quantized=quantized,
        drop=drop,
        drop_interval=bounds,
        higher_is_better=sign > 0,
        fraction=fraction,
        chance=traits.get("chance"),
    )
    return {name: result}


def ratio(numerator: int, denominator: int) -> Callable[[Array], float]:
    return lambda sums: float(sums[numerator] / sums[denominator])


def both(sample: Sample, output: str) -> tuple[Array, Array]:
    """The output that a metric reads, from the float and from the quantized model."""
    reference, quantized = sample.reference.get(output), sample.quantized.get(output)
    if reference is None or quantized is None:
        raise QtoolError(f"The output {output!r} has no batch axis. Use --batch-size 1.")
    if reference.shape != quantized.shape:
        raise QtoolError(
            f"On sample {sample.name}, the output {output!r} has the shape {list(reference.shape)} "
            f"in the float model and {list(quantized.shape)} in the quantized one. "
            "Check that the files belong together, or choose another with --metric-output."
        )
    return reference, quantized


def scores_of(sample: Sample, output: str) -> Array:
    """One from each model. Of two classes, it is the lead of the second. NaN ranks last."""
    scores = [x.item() if x.size == 1 else np.diff(x.ravel()).item() for x in both(sample, output)]
    return np.nan_to_num(np.array(scores, np.float64), nan=-np.inf)


def label_of(sample: Sample) -> Array:
    if sample.label is None:
        raise QtoolError(f"Sample {sample.name} has no label. Label every sample, or none.")
    return sample.label


def class_name(index: object, names: Sequence[str] | None) -> str:
    if names and isinstance(index, int | np.integer) and 0 <= index < len(names):
        return names[int(index)]
    return "NaN" if index == -1 else str(index)
