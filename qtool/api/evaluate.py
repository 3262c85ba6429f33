"""`qtool.evaluate`: what quantization cost, and whether that is acceptable."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import PlainValidator

from qtool import notices
from qtool.api.data import conventions_in, open_data_for
from qtool.api.inputs import named_files
from qtool.api.models import open_for
from qtool.api.options import ReportOptions
from qtool.api.shapes import filled_in
from qtool.calibration.digest import Sketch, is_held_out, overlap_with_record
from qtool.cluster import passes
from qtool.data.dataset import Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource
from qtool.errors import QtoolError
from qtool.evaluation.compare import compare
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.layers.analysis import LayerAnalysis
from qtool.evaluation.metadata import Interface, read_metadata, target_of
from qtool.evaluation.options import EvalOptions, Gates, LayerOptions
from qtool.evaluation.results import MeasuredOn
from qtool.evaluation.runners import check_pair
from qtool.files import StrPath
from qtool.generation.model import open_like
from qtool.graph.load import ModelFile
from qtool.graph.normalise import normalise
from qtool.options import gather
from qtool.report.build import build_report
from qtool.report.gallery import gallery
from qtool.report.schema import CalibrationInfo, PlannedLayer, Quantization, Report
from qtool.report.write import check_report_paths, write_report


@notices.gathering()
def evaluate(
    float_model: StrPath,
    quantized_model: StrPath,
    data: DataSource,
    *,
    report: StrPath | Sequence[StrPath] = (),
    **options: Any,
) -> Report:
    """Compare a quantized model with its float original, as `qtool eval` does.

    `options` are the command's, with underscores: `max_drop=1`, `metric="f1"`, `layers=True`.
    A failed gate raises nothing: read `passed` in the result, which has the JSON report's fields.
    """
    data_options, running, gates, layer_options, outputs = gather(
        {**options, "report": report}, DataOptions, EvalOptions, Gates, LayerOptions, ReportOptions
    )
    started = time.monotonic()
    reference = open_for(float_model, data, data_options)
    quantized = open_like(reference, quantized_model)
    check_pair(reference, quantized)
    quantization = _recorded_in(quantized)
    is_for_npu = target_of(quantized) == "qnn"
    has_blocks = quantization is not None and quantization.has_blocks
    if layer_options.layers and (reference.generates or has_blocks or is_for_npu):
        raise QtoolError(
            "--layers cannot analyse a generative model, weights in blocks or a file for the NPU. "
            "Leave it out: the report of `qtool quantize` lists what each of those layers costs."
        )
    if running.eval_samples is not None:
        data_options = replace(data_options, samples=running.eval_samples)
    inputs = filled_in(reference.inputs, {spec.name: spec.shape for spec in quantized.inputs})
    dataset = open_data_for(
        reference, data, data_options, running, known=conventions_in(quantized), inputs=inputs
    )
    named = named_files(data_options, running, gates)
    check_report_paths(outputs.report, [*reference.files, *quantized.files, *dataset.files, *named])

    comparison = Comparison(reference, dataset, running, gates)
    ranking = None
    with passes.open_cluster(running) as cluster:
        if layer_options.layers:
            sums = passes.layer_sums(cluster, reference, quantized, running)
            ranking = LayerAnalysis(normalise(reference), quantized, running).run(
                dataset, layer_options.layer_samples, data_options.seed, sums
            )
        tallies = passes.tally(cluster, comparison, quantized)
    source = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    measured = compare(
        comparison,
        quantized,
        measured_on=_role_of(dataset, quantized),
        source=source,
        tallies=tallies,
    )
    result = build_report(
        "eval",
        measured,
        gates,
        started=started,
        options=(data_options, running, layer_options),
        quantization=quantization,
        ranking=ranking,
    )
    has_page = any(path.suffix.lower() == ".html" for path in outputs.report)
    cards = gallery(result, dataset) if has_page and not outputs.hide_samples else []
    for path in outputs.report:
        write_report(result, path, cards)
    return result


def _recorded_in(quantized: ModelFile) -> Quantization | None:
    plan = read_metadata(quantized, "qtool.plan", list[PlannedLayer])
    interface = read_metadata(quantized, "qtool.interface", Interface)
    calibration = read_metadata(quantized, "qtool.calibration", CalibrationInfo)
    if not (plan or interface):
        return None
    return Quantization(layers=plan or [], interface=interface, calibration=calibration)


class _Seen(CalibrationInfo):
    sketch: Annotated[Sketch, PlainValidator(lambda text: Sketch.from_text(str(text)))] = Sketch()


def _role_of(dataset: Dataset, quantized: ModelFile) -> MeasuredOn:
    seen = read_metadata(quantized, "qtool.calibration", _Seen)
    if seen is None:
        return "held_out"
    overlap = overlap_with_record(dataset, seen.sketch, seen.samples, seen.sha256 or "")
    return "held_out" if is_held_out(overlap) else "calibration"
