"""Which task a model does, and so which metrics to compute."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from qtool import hooks
from qtool.errors import QtoolError, suggestion
from qtool.evaluation.layout import Layout
from qtool.evaluation.metrics.base import Metric
from qtool.evaluation.metrics.custom import Custom
from qtool.evaluation.metrics.evidence import Evidence
from qtool.evaluation.metrics.implied import fit, implied_by, inferences
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import canonical, definitions, find, task_of
from qtool.evaluation.options import EvalOptions


@dataclass
class Task:
    name: str | None = None
    output: str | None = None
    second_output: str | None = None
    """The scores of an answer's end, where `output` has those of its start."""
    metric_names: list[str] = field(default_factory=list)
    """Those to report; the first is the primary one."""
    metrics: list[Metric] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)


def choose_task(
    evidence: Evidence, layouts: dict[str, Layout], options: EvalOptions, gated: Sequence[str]
) -> Task:
    """`gated` metrics are added to those that the user names or, failing that, the task implies.

    The entry in `layouts` of the task's output is corrected by what the task shows.
    """
    chosen = [
        Custom(hooks.resolve(choice, "--metric") if isinstance(choice, str) else choice)
        if not isinstance(choice, str) or ":" in choice
        else _known(choice)
        for choice in options.metric
    ]
    customs = [metric for metric in chosen if isinstance(metric, Custom)]
    order = [metric if isinstance(metric, str) else metric.names[0] for metric in chosen]
    own = [custom.names[0] for custom in customs]
    named = [metric for metric in chosen if isinstance(metric, str)]
    if len(set(own)) < len(own) or set(own) & set(named):
        raise QtoolError("Two metrics have the same name. Rename one of the functions.")
    extra = [name for name in map(canonical, gated) if name not in own and find(name)]

    readings = [Reading(evidence, layout, options, named) for layout in _offered(layouts, options)]
    reading = max(readings, key=lambda each: fit(each, named))
    task, implied = implied_by(reading)
    names = list(dict.fromkeys([*(named if chosen else implied), *extra]))
    if "mae" in names and "rmse" not in names:
        names.append("rmse")  # it tells whether the float model only guesses
    if not set(names) <= set(implied) and (named or not task) and not reading.generates:
        task = task_of(names[0])
    if reading.head:
        output = evidence.sample.reference[reading.layout.name]
        layouts[reading.layout.name] = reading.layout.with_channels_at(
            reading.head.feature_axis, output
        )
    elif "mask_overlap" in names:
        layouts[reading.layout.name] = replace(layouts[reading.layout.name], is_map=True)
    reading.task, reading.names = task, names
    inferred = inferences(reading)
    if names and (inferred or not chosen or len(readings) > 1):
        inferred.insert(0, f"The output {reading.layout.name!r} is judged as {task}.")
    return Task(
        name=task,
        output=reading.layout.name if task else None,
        second_output=reading.span_end,
        metric_names=list(dict.fromkeys([*order, *names])),
        metrics=[*_built_in(reading), *customs],
        inferred=inferred,
    )


def _built_in(reading: Reading) -> list[Metric]:
    wanted: dict[type[Metric], tuple[str, ...]] = {x.metric: () for x in definitions()}
    for name in reading.names:
        definition = find(name)
        assert definition is not None
        reading.check(name, definition)
        wanted[definition.metric] += (name,)
    return [kind(reading, own) for kind, own in wanted.items() if kind.is_wanted(reading, own)]


def _known(choice: str) -> str:
    if not find(name := canonical(choice)):
        known = [x.name for x in definitions()]
        raise QtoolError(
            f"There is no metric {choice!r}.{suggestion(choice, known)} "
            f"Choose from {', '.join(known)}, or give module:function."
        )
    return name


def _offered(layouts: dict[str, Layout], options: EvalOptions) -> list[Layout]:
    name = options.metric_output
    if name is not None and name not in layouts:
        raise QtoolError(
            f"--metric-output: the model has no output {name!r}. Its outputs: {', '.join(layouts)}."
        )
    return list(layouts.values()) if name is None else [layouts[name]]
