"""Everything accumulated over the samples. It pickles, and tallies of shards merge."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from qtool.evaluation.collapse import metric_signs, output_signs
from qtool.evaluation.fidelity import Fidelity
from qtool.evaluation.intervals import within
from qtool.evaluation.metrics.base import Change
from qtool.evaluation.metrics.tasks import Task
from qtool.evaluation.options import DEFAULT_CONFIDENCE
from qtool.evaluation.results import ChangedSample, Changes, MetricResult, OutputResult, Scores
from qtool.evaluation.samples import Sample
from qtool.evaluation.sanity import InputRanges

LISTED_SAMPLES = 20

_EFFECTS = ("broke", "changed", "fixed", None)
# Where the best class means nothing, an output's agreement is the task's own.
_AGREEMENTS = {"detection_agreement": "detections", "embedding_cosine": "cosine"}


class Tally:
    def __init__(self, task: Task, outputs: list[Fidelity], inputs: InputRanges) -> None:
        self.task, self.outputs, self.inputs = task, outputs, inputs
        self.samples = 0
        self._effects: Counter[str] = Counter()
        self._listed: list[ChangedSample] = []

    def add(self, sample: Sample) -> None:
        self.samples += 1
        self.inputs.add(sample.feeds)
        with np.errstate(all="ignore"):  # a broken model's NaN is a result, not an accident
            sqnrs = [db for output in self.outputs if (db := output.add(sample)) is not None]
            changes = [change for metric in self.task.metrics if (change := metric.add(sample))]
        if changes:
            self._effects[changes[0].effect] += 1
        if changes or (sqnrs and not self._compares_answers):
            change = changes[0] if changes else None
            self._list([_listing(sample, min(sqnrs, default=None), change)])

    def merge(self, other: "Tally") -> None:
        self.samples += other.samples
        self.inputs.merge(other.inputs)
        for output, theirs in zip(self.outputs, other.outputs, strict=True):
            output.merge(theirs)
        for metric, their_metric in zip(self.task.metrics, other.task.metrics, strict=True):
            metric.merge(their_metric)
        self._effects += other._effects
        self._list(other._listed)

    def scores(self, level: float) -> Scores:
        task, found = self.task, self._metrics(level)
        outputs = {output.layout.name: output.result(level) for output in self.outputs}
        if task.output and task.name in ("detection", "embedding", "regression"):
            outputs[task.output] = _with_task_agreement(outputs[task.output], found)
        # The user's level of confidence has no say in a collapse.
        strict = found if level == DEFAULT_CONFIDENCE else self._metrics(DEFAULT_CONFIDENCE)
        findings = [metric_signs(strict, self.samples)]
        for output in self.outputs:
            name = output.layout.name
            findings.append(output_signs(output, outputs[name], name == task.output))
        return Scores(
            task=task.name,
            task_output=task.output,
            primary_metric=next(iter(task.metric_names), None),
            confidence=level,
            metrics=found,
            collapse_signs=[sign for signs in findings for sign in islice(signs, 1)],
            outputs=outputs,
            changes=Changes(
                total=self._effects.total() if self._compares_answers else None,
                broke=self._effects["broke"],
                fixed=self._effects["fixed"],
                listed=self._listed,
            ),
        )

    def _metrics(self, level: float) -> dict[str, MetricResult]:
        found: dict[str, MetricResult] = {}
        for metric in self.task.metrics:
            found |= metric.results(level)
        return {name: found[name] for name in self.task.metric_names if name in found}

    @property
    def _compares_answers(self) -> bool:
        return any(metric.compares_answers for metric in self.task.metrics)

    def _list(self, more: list[ChangedSample]) -> None:
        self._listed += more
        self._listed.sort(key=lambda s: (_EFFECTS.index(s.effect), s.sqnr_db or 0, s.position))
        del self._listed[LISTED_SAMPLES:]


@dataclass
class Tallies:
    """One tally for each runtime that ran the quantized model on the same samples."""

    by_runtime: dict[str, Tally]
    macs: Counter[str] = field(default_factory=Counter)
    """The "int8" and the "total" work, if it was done by an engine in another process."""

    def merge(self, other: "Tallies") -> None:
        for runtime, tally in self.by_runtime.items():
            tally.merge(other.by_runtime[runtime])
        self.macs += other.macs

    def scores(self, level: float) -> dict[str, Scores]:
        return {runtime: tally.scores(level) for runtime, tally in self.by_runtime.items()}


def _listing(sample: Sample, sqnr_db: float | None, change: Change | None) -> ChangedSample:
    return ChangedSample(
        position=sample.position,
        name=sample.name,
        sqnr_db=sqnr_db,
        effect=change.effect if change else None,
        label=change.label if change else None,
        float=change.reference if change else None,
        quantized=change.quantized if change else None,
    )


def _with_task_agreement(output: OutputResult, metrics: dict[str, MetricResult]) -> OutputResult:
    update: dict[str, object] = dict.fromkeys(("agreement", "agreement_interval", "agreement_kind"))
    for name, kind in _AGREEMENTS.items():
        if metric := metrics.get(name):
            drop = metric.drop_interval
            update = {
                "agreement": metric.quantized,
                "agreement_interval": within(drop and (1 - drop[1], 1 - drop[0]), -1, 1),
                "agreement_kind": kind,
            }
    return output.model_copy(update=update)
