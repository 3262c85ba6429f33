"""Measure a quantized file against its float original."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qtool import progress, qnn
from qtool.data.subsets import spread
from qtool.evaluation import sanity, spot_check
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.continuations import with_continuations
from qtool.evaluation.gates import judge_outputs, worse_runtime
from qtool.evaluation.latency import race
from qtool.evaluation.metadata import target_of
from qtool.evaluation.metrics.registry import undefined
from qtool.evaluation.npu import placement, placement_warnings
from qtool.evaluation.options import EvalOptions, Gates
from qtool.evaluation.portability import portability
from qtool.evaluation.results import (
    SIMULATOR,
    Coverage,
    DataInfo,
    Latency,
    MeasuredOn,
    Measurements,
    ModelInfo,
    Models,
    NpuPlacement,
    RuntimeResult,
    Scores,
)
from qtool.evaluation.runners import (
    Runner,
    check_pair,
    is_dynamic,
    open_engine,
    openvino_runner,
    runners_to_judge,
)
from qtool.evaluation.tally import Tallies, Tally
from qtool.generation.runner import Generator
from qtool.graph.load import ModelFile
from qtool.graph.randomness import is_random
from qtool.memory import LARGE_MODEL_BYTES
from qtool.signature import Feeds

LARGE_GAP_DB = 3.0
FLOAT_ROUNDING_DB = 80.0
"""Above this, two runtimes differ by the order of their float sums."""


def compare(
    comparison: Comparison,
    quantized: ModelFile,
    *,
    measured_on: MeasuredOn = "held_out",
    source: str | None = None,
    planned: Coverage | None = None,
    tallies: Tallies | None = None,
) -> Measurements:
    """`source` names the data. `planned` is used only where another runtime runs the model.

    `tallies` are given when the samples were run elsewhere. Warnings are returned and not logged,
    since a search may yet replace this model.
    """
    options, gates, dataset = comparison.options, comparison.gates, comparison.dataset
    check_pair(comparison.model, quantized)
    calibrated = sanity.calibrated_ranges(quantized)
    dynamic, stock = is_dynamic(quantized), None
    is_large = comparison.model.size_bytes > LARGE_MODEL_BYTES
    if is_large and options.engine == "qtool" and tallies is None:
        comparison.close_float()  # a runtime needs the most memory while it loads a file
        stock = _stock_alone(comparison, quantized)
        comparison.close_float()
    engine = open_engine(quantized, options)
    runners = {"qtool": engine.run} if stock else runners_to_judge(quantized, engine, options)
    tallies = tallies or _tallied(comparison, runners, quantized)
    tallies.by_runtime |= stock.tallies.by_runtime if stock else {}
    by_runtime = tallies.scores(gates.level)
    judged_in = worse_runtime(gates, by_runtime, len(dataset))
    scores, tally = by_runtime[judged_in], tallies.by_runtime[judged_in]

    feeds = next(dataset.subset([0]).batches(1)).feeds
    if total := tallies.macs["total"]:
        int8 = tallies.macs["int8"]
        planned = Coverage(int8_mac_fraction=int8 / total, int8_macs=int8, total_macs=total)
    elif engine.coverage or not planned:
        counter = engine
        if not engine.coverage:
            counter = open_engine(quantized, replace(options, engine="qtool"))
            counter.run(feeds)
        assert counter.coverage is not None
        planned = counter.coverage()
    runtime, run_float = "onnxruntime", comparison.run_float
    if options.engine == "openvino":
        runtime, run_float = "openvino", openvino_runner(comparison.model, options)
    latency, is_for_npu = None, target_of(quantized) == "qnn"
    # Neither the simulator's time nor a CPU's says anything of the NPU's.
    is_stand_in = engine.info.isa == SIMULATOR or (is_for_npu and options.engine != "qnn")
    if gates.min_speedup is not None or not is_stand_in:
        latency = _timed([run_float, *runners.values()], feeds, runtime, gates)
    if stock and latency:
        latency = latency.model_copy(update={"onnxruntime_ms": latency.float_ms / stock.speedup})
    judged = runners.get(judged_in, engine.run)
    if quantized.generates == "continuation":
        assert isinstance(run_float, Generator)
        assert isinstance(judged, Generator)
        scores = with_continuations(scores, dataset, run_float, judged)

    off_range = sanity.range_warnings(tally.inputs, calibrated, tally.samples)
    refused, faults = engine.refused, list[str]()
    if options.engine == "qtool" and is_for_npu and qnn.is_usable():
        calls = [batch.feeds for batch in spread(dataset, spot_check.SAMPLES).batches(1)]
        # A list, such as that of TopK, changes its order even in a sound model.
        names = [output.layout.name for output in tally.outputs if not output.layout.is_list]
        with progress.task("Checking on the NPU or its simulator", 1):
            faults, refused = spot_check.run(
                quantized.path, calls, names, (run_float, judged), options
            )
        scores = scores.model_copy(update={"collapse_signs": [*faults, *scores.collapse_signs]})
    npu = _on_npu(quantized, refused, faults)
    warnings = [
        *filter(None, [sanity.guessing(scores, tally.samples)]),
        *off_range.values(),
        *_runtime_gap(by_runtime),
        *_hazards(quantized, npu),
        *_omissions(comparison, tally, scores),
    ]
    if not quantized.is_quantized:
        warnings.append(f"{quantized.path.name} holds no quantized operator.")
    inferred = [*dataset.inferred, *comparison.inferred, *_fixed(comparison.model, quantized)]
    if quantized.generates:
        inferred.append("Text is generated greedily, and the latency is that of one more token.")
    if is_random(comparison.model):
        inferred.append("The model draws random numbers, so both models were given the same ones.")
    return Measurements(
        **dict(scores),
        models=_models(comparison.model, quantized),
        data=DataInfo(
            measured_on=measured_on,
            samples=tally.samples,
            source=source,
            fingerprint=dataset.fingerprint(),
            batch_size=comparison.batch_size(dynamic),
        ),
        engine=engine.info,
        coverage=planned,
        npu=npu,
        latency=latency,
        collapsed=bool(scores.collapse_signs),
        runtimes={name: _summary(gates, x, tally.samples) for name, x in by_runtime.items()},
        judged_in=judged_in,
        unlike_calibration=list(off_range),
        inferred=inferred,
        warnings=warnings,
    )


class _Stock(NamedTuple):
    tallies: Tallies
    speedup: float


def _stock_alone(comparison: Comparison, quantized: ModelFile) -> _Stock:
    """ONNX Runtime's results, for a model too large to be held by both runtimes at once."""
    run = open_engine(quantized, replace(comparison.options, engine="onnxruntime")).run
    tallies = _tallied(comparison, {"onnxruntime": run}, quantized)
    feeds = next(comparison.dataset.subset([0]).batches(1)).feeds
    return _Stock(
        tallies, _timed([comparison.run_float, run], feeds, "onnxruntime", Gates()).speedup
    )


def _tallied(
    comparison: Comparison, runners: Mapping[str, Runner], quantized: ModelFile
) -> Tallies:
    with progress.task("Evaluating", len(comparison.dataset)) as advance:
        return comparison.tally(runners, dynamic=is_dynamic(quantized), advance=advance)


def _timed(runners: Sequence[Runner], feeds: Feeds, runtime: str, gates: Gates) -> Latency:
    """The float model comes first."""
    first, *others = (x.one_step(feeds) if isinstance(x, Generator) else x for x in runners)
    return race(first, others, feeds, runtime, gates.level, gated=gates.min_speedup is not None)


def unmeasured(
    model: ModelFile, quantized: ModelFile, options: EvalOptions, planned: Coverage
) -> Measurements:
    """What can be said with no data: the file loads, and has this size."""
    engine = open_engine(quantized, options)
    npu = _on_npu(quantized, engine.refused)
    return Measurements(
        models=_models(model, quantized),
        data=DataInfo(measured_on="unmeasured"),
        engine=engine.info,
        coverage=planned,
        npu=npu,
        inferred=list(_fixed(model, quantized)),
        warnings=_hazards(quantized, npu),
    )


def _models(reference: ModelFile, quantized: ModelFile) -> Models:
    first, second = (
        ModelInfo(
            path=str(file.folder or file.path), sha256=file.sha256, size_bytes=file.size_bytes
        )
        for file in (reference, quantized)
    )
    return Models(float=first, quantized=second)


def _on_npu(
    quantized: ModelFile, refused: set[str] | None, faults: Sequence[str] = ()
) -> NpuPlacement | None:
    if refused is None and target_of(quantized) != "qnn":
        return None
    return placement(quantized.model, refused).model_copy(update={"faults": list(faults)})


def _fixed(model: ModelFile, quantized: ModelFile) -> Iterator[str]:
    shapes = {spec.name: spec.shape for spec in model.inputs}
    changed = [str(spec) for spec in quantized.inputs if spec.shape != shapes.get(spec.name)]
    if changed and target_of(quantized) == "qnn":
        yield f"The NPU needs fixed shapes, so the file takes only {'; '.join(changed)} (--shape)."


def _hazards(quantized: ModelFile, npu: NpuPlacement | None) -> list[str]:
    """Where the file goes wrong, which no run on this machine need show."""
    findings = (finding for part in quantized.parts for finding in portability(part))
    unsafe = dict.fromkeys(finding.text for finding in findings if not finding.is_safe)
    return [*unsafe, *(placement_warnings(npu) if npu else ())]


def _summary(gates: Gates, scores: Scores, samples: int) -> RuntimeResult:
    metric = scores.metrics.get(scores.primary_metric or "")
    return RuntimeResult(
        sqnr_db=scores.lowest_sqnr_db,
        primary_metric=metric.quantized if metric else None,
        passed=all(gate.passed for gate in judge_outputs(gates, scores, samples)),
    )


def _runtime_gap(by_runtime: Mapping[str, Scores]) -> Iterator[str]:
    if len(by_runtime) == 1:
        return
    ours, theirs = (by_runtime[name].lowest_sqnr_db or 0 for name in ("qtool", "onnxruntime"))
    if abs(ours - theirs) > LARGE_GAP_DB and min(ours, theirs) < FLOAT_ROUNDING_DB:
        yield (
            f"The runtimes disagree: this file has {theirs:.1f} dB in ONNX Runtime on this "
            f"machine, and {ours:.1f} dB on qtool's engine. The worse result is judged."
        )


def _omissions(comparison: Comparison, tally: Tally, scores: Scores) -> Iterator[str]:
    """What the user may expect to be measured, and was not."""
    yield from (undefined(name) for name in comparison.metric_names if name not in scores.metrics)
    yield from (warning for metric in tally.task.metrics for warning in metric.warnings())
    if comparison.labelled and not comparison.metric_names:
        yield (
            "The labels fit no output in a way that qtool knows, so there is no task metric. "
            "Name one with --metric."
        )
    for output in tally.outputs:
        if output.reshaped_samples:
            yield (
                f"In {output.reshaped_samples} of {tally.samples} samples the models give the "
                f"output {output.layout.name!r} different shapes. Its SQNR counts those as lost."
            )
