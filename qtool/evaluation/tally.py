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
_AGREEMENTS = {
    "detection_agreement": "detections",
    "embedding_cosine": "cosine",
    "rank_correlation": "ranks",
    "span_agreement": "spans",
    "words_changed": "words",
}
_OWN_AGREEMENT = (
    *("detection", "embedding", "regression"),
    *("question answering", "ranking", "speech recognition"),
)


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
        lowest = min(sqnrs, default=None)
        if changes:
            self._note(changes[0], (sample.position, sample.name), lowest)
        elif sqnrs and not self._compares_answers:
            self._list([ChangedSample(position=sample.position, name=sample.name, sqnr_db=lowest)])

    def merge(self, other: "Tally") -> None:
        self.samples += other.samples
        self.inputs.merge(other.inputs)
        for output, theirs in zip(self.outputs, other.outputs, strict=True):
            output.merge(theirs)
        for metric, their_metric in zip(self.task.metrics, other.task.metrics, strict=True):
            for change in metric.merge(their_metric) or ():
                self._note(change, (0, ""), None)
        self._effects += other._effects
        self._list(other._listed)

    def scores(self, level: float) -> Scores:
        task, every = self.task, self._metrics(level)
        found = self._named(every)
        outputs = {output.layout.name: output.result(level) for output in self.outputs}
        for name in filter(None, (task.output, task.second_output)):
            if task.name in _OWN_AGREEMENT:
                outputs[name] = _with_task_agreement(outputs[name], every)
        # The user's level of confidence has no say in a collapse.
        strict = (
            found if level == DEFAULT_CONFIDENCE else self._named(self._metrics(DEFAULT_CONFIDENCE))
        )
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
            classes=[result for metric in task.metrics for result in metric.by_class()],
            changes=Changes(
                answers=next(filter(None, (metric.answers for metric in task.metrics)), None),
                total=self._effects.total() if self._compares_answers else None,
                broke=self._effects["broke"],
                fixed=self._effects["fixed"],
                listed=self._listed,
            ),
        )

    def _named(self, found: dict[str, MetricResult]) -> dict[str, MetricResult]:
        return {name: found[name] for name in self.task.metric_names if name in found}

    def _metrics(self, level: float) -> dict[str, MetricResult]:
        """Also those that were not asked for, and that cost nothing more."""
        return {k: x for metric in self.task.metrics for k, x in metric.results(level).items()}

    def _note(self, change: Change, sample: tuple[int, str], sqnr_db: float | None) -> None:
        self._effects[change.effect] += 1
        position, name = change.sample or sample
        listing = ChangedSample(
            position=position,
            name=name,
            sqnr_db=None if change.sample else sqnr_db,
            effect=change.effect,
            label=change.label,
            float=change.reference,
            quantized=change.quantized,
            texts=change.texts,
            boxes=change.boxes,
            chosen=change.chosen,
        )
        self._list([listing])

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


def _with_task_agreement(output: OutputResult, metrics: dict[str, MetricResult]) -> OutputResult:
    update: dict[str, object] = dict.fromkeys(("agreement", "agreement_interval", "agreement_kind"))
    for name, kind in _AGREEMENTS.items():
        if metric := metrics.get(name):
            drop = metric.drop_interval
            update = {
                "agreement": max(1 - metric.drop, -1),
                "agreement_interval": within(drop and (1 - drop[1], 1 - drop[0]), -1, 1),
                "agreement_kind": kind,
            }
    return output.model_copy(update=update)
