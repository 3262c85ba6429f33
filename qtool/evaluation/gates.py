"""From measurements and limits to a verdict."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from qtool.data.dataset import Dataset
from qtool.errors import QtoolError, suggestion
from qtool.evaluation.baseline import check_same_data, load_baseline
from qtool.evaluation.metrics.registry import canonical, undefined
from qtool.evaluation.metrics.tasks import Task
from qtool.evaluation.options import Gates, MetricLimit
from qtool.evaluation.results import GateResult, Interval, Measurements, MetricResult, Scores
from qtool.evaluation.samples import Outputs
from qtool.evaluation.sanity import guessing

BASELINE_POINTS, BASELINE_PERCENT, BASELINE_DB = 0.5, 1.0, 3.0
COLLAPSE = "collapse"

_SAME_SQNR_DB = 1.0  # runtimes round differently, and a smaller gap is chance

Unit = Literal["points", "%", "dB", "x", "bytes", ""]


@dataclass(frozen=True)
class _Demand:
    name: str
    subject: str
    value: float
    bound: Literal["min", "max"]
    limit: float
    unit: Unit
    interval: Interval | None = None
    sampled: bool = True
    """The value is estimated from the samples, so more of them narrow the interval."""


def check_gates_without_data(gates: Gates) -> None:
    if options := gates.needing_data:
        raise QtoolError(
            f"{' and '.join(options)} cannot be checked without data. Give --data or --eval-data."
        )


def check_gates(gates: Gates, task: Task, outputs: Outputs, dataset: Dataset) -> None:
    """Raise for a gate that is sure to be uncomputable, before the data is run through."""
    for limit in gates.drops:
        _metric_name("--max-drop", limit.metric, task.metric_names)
    for limit in gates.floors:
        _metric_name("--min-metric", limit.metric, task.metric_names)
    no_floats = all(output.dtype.kind != "f" for output in outputs.values())
    if no_floats and (gates.min_sqnr is not None or gates.min_channel_sqnr is not None):
        raise _no_sqnr()
    if gates.agreement is not None and task.name == "regression":
        raise _no_agreement(task.name)
    if gates.baseline is not None:
        baseline = load_baseline(gates.baseline)
        check_same_data(baseline, gates.baseline, dataset.fingerprint(), len(dataset))
        _tolerances(gates, baseline, task.metric_names)


def judge_accuracy(gates: Gates, scores: Scores, samples: int) -> list[GateResult]:
    """The gates that a search for a budget tries to meet: drop, SQNR, agreement and collapse."""
    demands = (*_accuracy_demands(gates, scores, samples), *_collapse_demands(gates, scores))
    return [_decide(demand, gates, samples) for demand in demands]


def judge_outputs(gates: Gates, scores: Scores, samples: int) -> list[GateResult]:
    """Every gate that reads the outputs. The collapse gate comes last."""
    demands = (
        *_accuracy_demands(gates, scores, samples),
        *_floor_demands(gates, scores),
        *_baseline_demands(gates, scores, samples),
        *_collapse_demands(gates, scores),
    )
    return [_decide(demand, gates, samples) for demand in demands]


def judge(gates: Gates, measured: Measurements) -> list[GateResult]:
    costs = [_decide(demand, gates, 0) for demand in _cost_demands(gates, measured)]
    if measured.data.measured_on == "unmeasured":
        check_gates_without_data(gates)
        return costs
    results = [*judge_outputs(gates, measured, measured.data.samples), *costs]
    return sorted(results, key=lambda gate: gate.name == COLLAPSE)


def worse_runtime(gates: Gates, by_runtime: Mapping[str, Scores], samples: int) -> str:
    """The first, unless another fails more gates or is clearly further from float."""
    first = next(iter(by_runtime))

    def badness(runtime: str) -> tuple[float, ...]:
        scores = by_runtime[runtime]
        failures = sum(not gate.passed for gate in judge_outputs(gates, scores, samples))
        lead = _SAME_SQNR_DB if runtime == first else 0
        return bool(scores.collapse_signs), failures, lead - (scores.lowest_sqnr_db or 0)

    return max(by_runtime, key=badness)


def _decide(demand: _Demand, gates: Gates, samples: int) -> GateResult:
    sign = 1 if demand.bound == "min" else -1
    # Rounded, since 0.91 - 0.90 is a hair over one point in binary.
    value, *ends = (
        round(sign * (x - demand.limit), 9) + 0.0 for x in (demand.value, *(demand.interval or ()))
    )
    margin = max(ends) if ends and gates.confidence else value
    decided = min(ends) >= 0 or max(ends) < 0 if ends else not demand.sampled
    needed = None
    if not decided and ends and value and demand.sampled and samples:
        rough = samples * (max(abs(end - value) for end in ends) / value) ** 2
        step = 10 ** max(int(math.log10(rough)) - 1, 0)
        needed = math.ceil(rough / step) * step
    return GateResult(
        name=demand.name,
        subject=demand.subject,
        passed=margin >= 0,
        value=demand.value,
        bound=demand.bound,
        limit=demand.limit,
        margin=margin,
        unit=demand.unit,
        interval=demand.interval,
        decided=decided,
        samples_to_decide=needed,
    )


def _collapse_demands(gates: Gates, scores: Scores) -> Iterator[_Demand]:
    if not gates.allow_collapse:
        signs = len(scores.collapse_signs)
        yield _Demand(
            COLLAPSE, "the count of signs of collapse", signs, "max", 0, "", sampled=False
        )


def _floor_demands(gates: Gates, scores: Scores) -> Iterator[_Demand]:
    for limit in gates.floors:
        name, metric = _metric("--min-metric", limit.metric, scores)
        if limit.in_percent and not metric.fraction:
            raise QtoolError(f"--min-metric: {name} is no percentage. Leave out the %.")
        # No fraction is above 1, so 0.9, 90 and 90% can only mean the same.
        is_scaled = limit.in_percent or abs(limit.amount) > 1
        yield _Demand(
            f"min-metric {name}",
            name,
            metric.quantized * metric.scale,
            "min" if metric.higher_is_better else "max",
            limit.amount if is_scaled else limit.amount * metric.scale,
            "%" if metric.fraction else "",
            sampled=False,
        )


def _accuracy_demands(gates: Gates, scores: Scores, samples: int) -> Iterator[_Demand]:
    for limit in gates.drops:
        name, metric = _telling_metric("--max-drop", limit.metric, scores, samples)
        subject = f"{name} {'drop' if metric.higher_is_better else 'rise'}"
        yield _drop(f"max-drop {name}", subject, metric, limit)
    if gates.min_sqnr is not None:
        db, bounds, name = _lowest_sqnr(scores, channel=False)
        yield _Demand("min-sqnr", f"SQNR of {name}", db, "min", gates.min_sqnr, "dB", bounds)
    if (least := gates.min_channel_sqnr) is not None:
        db, bounds, name = _lowest_sqnr(scores, channel=True)
        subject = f"worst-channel SQNR of {name}"
        yield _Demand("min-channel-sqnr", subject, db, "min", least, "dB", bounds)
    if gates.agreement is not None:
        share, bounds, name = _lowest_agreement(scores)
        subject, least = f"agreement of {name}", 100 * gates.agreement
        yield _Demand("min-agreement", subject, share, "min", least, "%", bounds)


def _cost_demands(gates: Gates, measured: Measurements) -> Iterator[_Demand]:
    if gates.int8_share is not None:
        share, least = 100 * measured.coverage.int8_mac_fraction, 100 * gates.int8_share
        yield _Demand("min-int8-share", "int8 share", share, "min", least, "%", sampled=False)
    if gates.size and gates.size.in_bytes:
        size = measured.models.quantized.size_bytes
        yield _Demand("max-size", "size", size, "max", gates.size.amount, "bytes", sampled=False)
    elif gates.size:
        share, most = 100 * measured.models.size_ratio, 100 * gates.size.amount
        yield _Demand("max-size", "size against float", share, "max", most, "%", sampled=False)
    if (speedup := gates.min_speedup) is not None:
        assert measured.latency is not None
        value, bounds = measured.latency.speedup, measured.latency.speedup_interval
        yield _Demand("min-speedup", "speed-up", value, "min", speedup, "x", bounds, sampled=False)


def _baseline_demands(gates: Gates, measured: Scores, samples: int) -> Iterator[_Demand]:
    if gates.baseline is None:
        return
    baseline = load_baseline(gates.baseline)
    for name, limit in _tolerances(gates, baseline, _metric_names(measured)).items():
        if name == "sqnr":
            before = _lowest_sqnr(baseline, channel=False)[0]
            db, bounds, output = _lowest_sqnr(measured, channel=False)
            lost = bounds and (before - bounds[1], before - bounds[0])
            subject = f"SQNR of {output} below baseline"
            yield _Demand("baseline sqnr", subject, before - db, "max", limit.amount, "dB", lost)
        elif name == "agreement":
            before = _lowest_agreement(baseline)[0]
            share, bounds, output = _lowest_agreement(measured)
            lost = bounds and (before - bounds[1], before - bounds[0])
            subject = f"agreement of {output} below baseline"
            yield _Demand(
                "baseline agreement", subject, before - share, "max", limit.amount, "points", lost
            )
        else:
            _, metric = _telling_metric("--baseline", name, measured, samples)
            subject = f"{name} {'drop' if metric.higher_is_better else 'rise'} beyond baseline"
            yield _drop(f"baseline {name}", subject, metric, limit, baseline.metrics[name])


def _tolerances(gates: Gates, baseline: Scores, names: list[str]) -> dict[str, MetricLimit]:
    """The baseline's primary metric, its SQNR (agreement, if it has none), and any named."""
    has_sqnr = any(output.sqnr_db is not None for output in baseline.outputs.values())
    closeness = "sqnr" if has_sqnr else "agreement"
    found = {}
    if primary := baseline.metrics.get(baseline.primary_metric or ""):
        amount = BASELINE_POINTS if primary.fraction else BASELINE_PERCENT
        found[str(baseline.primary_metric)] = MetricLimit(None, amount, not primary.fraction)
    found[closeness] = MetricLimit(None, BASELINE_DB if has_sqnr else BASELINE_POINTS)
    for limit in gates.tolerances:
        name = limit.metric or next(iter(found))
        if name == closeness and limit.in_percent:
            raise QtoolError(f"--baseline-tolerance for {name} is no percentage. Leave out the %.")
        found[_spelled(name, [*baseline.metrics, closeness], "The baseline has")] = limit
    for name in found.keys() - {closeness}:
        _metric_name("--baseline", name, names)
    return found


def _drop(
    name: str,
    subject: str,
    metric: MetricResult,
    limit: MetricLimit,
    baseline: MetricResult | None = None,
) -> _Demand:
    def scale(of: MetricResult) -> float:
        if limit.in_percent and not of.float:
            raise QtoolError(
                f"The gate {name} is a percentage of the float model's value, which is 0. "
                "Leave out the %."
            )
        return 100 / abs(of.float) if limit.in_percent else of.scale

    # A baseline that beat its float model was lucky, and no model is asked to repeat that.
    before = max(baseline.drop, 0) * scale(baseline) if baseline else 0.0
    value, *ends = (
        x * scale(metric) - before for x in (metric.drop, *(metric.drop_interval or ()))
    )
    unit: Unit = "%" if limit.in_percent else "points" if metric.fraction else ""
    return _Demand(
        name, subject, value, "max", limit.amount, unit, (ends[0], ends[1]) if ends else None
    )


def _metric_names(scores: Scores) -> list[str]:
    return list(dict.fromkeys(filter(None, [scores.primary_metric, *scores.metrics])))


def _metric(option: str, asked: str | None, scores: Scores) -> tuple[str, MetricResult]:
    name = asked and (asked if asked in scores.metrics else canonical(asked))
    name = name or _metric_name(option, None, _metric_names(scores))
    if name not in scores.metrics:
        raise QtoolError(f"{option} cannot be checked: {undefined(name)}")
    return name, scores.metrics[name]


def _telling_metric(
    option: str, asked: str | None, scores: Scores, samples: int
) -> tuple[str, MetricResult]:
    """A model that only guesses has nothing to lose, so a limit on its drop could never fail."""
    name, metric = _metric(option, asked, scores)
    if finding := guessing(scores, samples, name):
        raise QtoolError(
            f"{option} would mean nothing. {finding} Or gate on --min-agreement or --min-sqnr."
        )
    return name, metric


def _metric_name(option: str, asked: str | None, names: list[str]) -> str:
    if not names:
        raise QtoolError(
            f"{option} needs a task metric, and none follows from this model and data. Give "
            "labels that fit an output, name one with --metric, or gate on --min-agreement or "
            "--min-sqnr, which need no labels."
        )
    return names[0] if asked is None else _spelled(asked, names, f"{option}: this run has")


def _spelled(asked: str, names: Collection[str], who_has: str) -> str:
    name = asked if asked in names else canonical(asked)
    if name not in names:
        raise QtoolError(
            f"{who_has} no metric {asked!r}, only {', '.join(names)}.{suggestion(asked, names)}"
        )
    return name


def _lowest_sqnr(scores: Scores, *, channel: bool) -> tuple[float, Interval | None, str]:
    found = [
        (db, o.worst_channel_interval if channel else o.sqnr_interval, name)
        for name, o in scores.outputs.items()
        if (db := o.worst_channel_sqnr_db if channel else o.sqnr_db) is not None
    ]
    if not found:
        raise _no_sqnr()
    return min(found, key=lambda each: each[0])


def _lowest_agreement(scores: Scores) -> tuple[float, Interval | None, str]:
    """In percent. Beside a task's output, only maps and what is no float have answers too."""
    task = scores.outputs.get(scores.task_output or "")
    found = [
        (100 * o.agreement, (b := o.agreement_interval) and (100 * b[0], 100 * b[1]), name)
        for name, o in scores.outputs.items()
        if o.agreement is not None
        and (task in (None, o) or o.agreement_kind in ("exact", "overlap"))
    ]
    if not found or (task and task.agreement is None):
        raise _no_agreement(scores.task)
    return min(found, key=lambda each: each[0])


def _no_sqnr() -> QtoolError:
    return QtoolError("An SQNR gate needs an output with floats in it. Use --min-agreement.")


def _no_agreement(task: str | None) -> QtoolError:
    metrics = {"detection": "detection_agreement", "segmentation": "mask_overlap"}
    if task in metrics:
        return QtoolError(f"--min-agreement cannot be checked: {undefined(metrics[task])}")
    return QtoolError(
        "--min-agreement cannot be checked, since the outputs choose no class. "
        "Use --max-drop or --min-sqnr."
    )
