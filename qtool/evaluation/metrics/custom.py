"""A user's own metric: the mean over the samples of `function(outputs, labels)`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qtool import hooks
from qtool.errors import QtoolError
from qtool.evaluation.intervals import GroupedSums
from qtool.evaluation.metrics.base import SummedMetric, ratio
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Outputs, Sample
from qtool.signature import Array


class Custom(SummedMetric):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.names = (getattr(function, "__name__", type(function).__name__).strip("<>"),)
        self._function = function
        self._what = f"--metric {self.names[0]}"
        with hooks.users_code(self._what):
            self._wants_inputs = "inputs" in inspect.signature(function).parameters
        self.sums = GroupedSums(2, 2)

    def add(self, sample: Sample) -> None:
        values = [self._value(outputs, sample) for outputs in (sample.reference, sample.quantized)]
        if not np.isnan(values[0]):
            self.sums.add(sample.position, [[value, 1] for value in values])

    def results(self, level: float) -> dict[str, MetricResult]:
        higher = bool(getattr(self._function, "higher_is_better", True))
        fraction = bool(getattr(self._function, "fraction", False))
        return self.paired(
            self.names[0],
            ratio(0, 1),
            level,
            higher_is_better=higher,
            fraction=fraction,
            possible=(-math.inf, math.inf),
        )

    def _value(self, outputs: Outputs, sample: Sample) -> float:
        labels = None if sample.label is None else _read_only(sample.label[None])
        inputs = {name: _read_only(feed) for name, feed in sample.feeds.items()}
        with hooks.users_code(f"{self._what}, on sample {sample.name},"):
            given = {name: _read_only(output) for name, output in outputs.items()}
            result = self._function(
                given, labels, **({"inputs": inputs} if self._wants_inputs else {})
            )
            values = np.asarray(result)
        if values.dtype.kind not in "biuf" or not values.size:
            raise QtoolError(
                f"{self._what} returned a {type(result).__name__} for sample {sample.name}. "
                "Return a number, or NaN to leave the sample out."
            )
        return float(values.mean())


def _read_only(array: Array) -> Array:
    """Other metrics read the same memory."""
    view = array.view()
    view.flags.writeable = False
    return view
