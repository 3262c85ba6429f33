"""How far the regions that two probability maps mark lie on each other."""

from qtool.evaluation.metrics.base import SummedMetric, both, ratio
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.results import MetricResult
from qtool.evaluation.samples import Sample


@register(
    "mask_overlap",
    "segmentation",
    aliases=("overlap",),
    needs_labels=False,
    needs=(Need("scores for each position", lambda r: r.is_float and r.output.ndim > 2),),
    undefined_since="neither model marks anything. Check the samples and their preprocessing",
)
class MaskOverlap(SummedMetric):
    def add(self, sample: Sample) -> None:
        rows = (self._layout.rows(output, sample) for output in both(sample, self._layout.name))
        shared, either = self._layout.overlap(*rows)
        self.sums.add(sample.position, [[either, either], [shared, either]])

    def results(self, level: float) -> dict[str, MetricResult]:
        return self.paired(self.names[0], ratio(0, 1), level, decisions=self.sums.total[0, 1])
