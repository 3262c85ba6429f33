"""Mean absolute and root mean square error."""

import numpy as np

from qtool.errors import QtoolError
from qtool.evaluation.metrics.base import SummedMetric, both, label_of, ratio
from qtool.evaluation.metrics.registry import register
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample

_ABSOLUTE, _SQUARED, _VALUES, _LABELS, _LABELS_SQUARED = range(5)


@register("mae", "regression")
@register("rmse", "regression")
class Errors(SummedMetric):
    sums_per_model = 5

    def add(self, sample: Sample) -> None:
        outputs, label = both(sample, self._layout.name), label_of(sample)
        if label.size != outputs[0].size or label.dtype.kind not in "biuf":
            raise QtoolError(
                f"mae and rmse need one number in the labels for each of the {outputs[0].size} in "
                f"the output {self._layout.name!r}, and sample {sample.name} has {label.size} of "
                f"type {label.dtype}. Check the labels, or choose the output with --metric-output."
            )
        truth = self._layout.rows(label.reshape(outputs[0].shape), sample).astype(np.float64)
        known = ~np.isnan(truth)
        truth = truth[known]
        errors = (self._layout.rows(output, sample)[known] - truth for output in outputs)
        labels = [truth.size, truth.sum(), np.square(truth).sum()]
        self.sums.add(sample.position, [[abs(e).sum(), (e * e).sum(), *labels] for e in errors])

    def results(self, level: float) -> dict[str, MetricResult]:
        total, mean_square = self.sums.total[0], ratio(_SQUARED, _VALUES)
        count = max(total[_VALUES], 1)
        spread = max(total[_LABELS_SQUARED] / count - (total[_LABELS] / count) ** 2, 0) ** 0.5
        return self.paired(
            "mae", ratio(_ABSOLUTE, _VALUES), level, higher_is_better=False, fraction=False
        ) | self.paired(
            "rmse",
            lambda sums: float(np.sqrt(mean_square(sums))),
            level,
            higher_is_better=False,
            fraction=False,
            chance=spread if 0 < spread < np.inf else None,
        )
