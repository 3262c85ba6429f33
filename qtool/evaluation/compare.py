"""Measure a quantized file against its float original."""

import logging
from dataclasses import replace

from qtool import progress
from qtool.evaluation import sanity
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.gates import undefined
from qtool.evaluation.latency import race
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.results import (
    Coverage,
    DataInfo,
    MeasuredOn,
    Measurements,
    ModelInfo,
    Models,
    Scores,
)
from qtool.evaluation.runners import check_pair, is_dynamic, open_engine, openvino_runner
from qtool.evaluation.tally import Tally
from qtool.graph.load import ModelFile

_log = logging.getLogger("qtool")


def compare(
    comparison: Comparison,
    quantized: ModelFile,
    *,
    measured_on: MeasuredOn = "held_out",
    source: str | None = None,
    planned: Coverage | None = None,
    tally: Tally | None = None,
) -> Measurements:
    """`source` names the data. `planned` is used only where another runtime runs the model.

    `tally` is given when the samples were run elsewhere.
    """
    options, gates, dataset = comparison.options, comparison.gates, comparison.dataset
    check_pair(comparison.model, quantized)
    calibrated = sanity.calibrated_ranges(quantized)
    engine = open_engine(quantized, options)
    dynamic = is_dynamic(quantized)
    if tally is None:
        with progress.task("Evaluating", len(dataset)) as advance:
            tally = comparison.tally(engine.run, dynamic=dynamic, advance=advance)
    scores = tally.scores(gates.level)

    feeds = next(dataset.subset([0]).batches(1)).feeds
    if total := tally.macs["total"]:
        int8 = tally.macs["int8"]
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
    gated = gates.min_speedup is not None
    latency = race(run_float, engine.run, feeds, runtime, gates.level, gated=gated)

    signs = sanity.collapse_signs(scores)
    warnings = [
        *(
            [f"The quantized model has COLLAPSED: {'; '.join(signs)}. Do not ship it."]
            if signs
            else []
        ),
        *sanity.chance_warnings(scores, tally.samples),
        *sanity.range_warnings(tally.inputs, calibrated, tally.samples),
        *_gaps(comparison, tally, scores),
    ]
    if not quantized.is_quantized:
        warnings.append(f"{quantized.path.name} holds no quantized operator.")
    for warning in warnings:
        _log.warning("%s", warning)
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
        latency=latency,
        collapsed=bool(signs),
        warnings=warnings,
    )


def unmeasured(
    model: ModelFile, quantized: ModelFile, options: EvalOptions, planned: Coverage
) -> Measurements:
    """What can be said with no data: the file loads, and has this size."""
    return Measurements(
        models=_models(model, quantized),
        data=DataInfo(measured_on="unmeasured"),
        engine=open_engine(quantized, options).info,
        coverage=planned,
    )


def _models(reference: ModelFile, quantized: ModelFile) -> Models:
    first, second = (
        ModelInfo(path=str(file.path), sha256=file.sha256, size_bytes=file.size_bytes)
        for file in (reference, quantized)
    )
    return Models(float=first, quantized=second)


def _gaps(comparison: Comparison, tally: Tally, scores: Scores) -> list[str]:
    """What the user may expect to be measured, and was not."""
    gaps = [undefined(name) for name in comparison.metric_names if name not in scores.metrics]
    if comparison.labelled and not comparison.metric_names:
        gaps.append(
            "The labels fit no output in a way that qtool knows, so there is no task metric. "
            "Name one with --metric."
        )
    for output in tally.outputs:
        faults = {
            "the float model gives NaN, which is left out": output.undefined_samples,
            "only the quantized model gives NaN or infinity": output.not_finite_samples,
            "the models give different shapes, which counts as lost": output.reshaped_samples,
        }
        where = f"of {tally.samples} samples of the output {output.layout.name!r}"
        gaps += [f"In {count} {where}, {fault}." for fault, count in faults.items() if count]
    return gaps
