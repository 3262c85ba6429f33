"""`qtool.quantize`: from a float model to a checked int8 one, with its reports."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from qtool.api.describe import describe
from qtool.api.keywords import gather
from qtool.api.outputs import Outputs
from qtool.calibration.collect import Collector
from qtool.calibration.file import read_calibration
from qtool.calibration.record import Calibration
from qtool.data.dataset import Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource, open_dataset
from qtool.errors import QtoolError, brief
from qtool.evaluation.compare import compare, unmeasured
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.gates import check_gates_without_data
from qtool.evaluation.options import EvalOptions, Gates
from qtool.evaluation.results import Coverage, Measurements
from qtool.evaluation.samples import spread
from qtool.files import StrPath
from qtool.graph import normalise
from qtool.graph.load import ModelFile, load_model
from qtool.graph.save import open_in_ort
from qtool.quantization.context import Context
from qtool.quantization.emit import emit
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.plan import Plan, Treatment
from qtool.quantization.planner import check_options, make_plan
from qtool.report.build import build_report, planned_coverage
from qtool.report.schema import Report
from qtool.runtime import OrtSession

QUICK_CHECK_SAMPLES = 32

_log = logging.getLogger("qtool")


@dataclass(frozen=True, kw_only=True)
class Request:
    model: StrPath
    output: Path
    data: DataSource | None
    calibration: StrPath | Calibration | None
    eval_data: DataSource | None
    reports: Sequence[Path]
    options: QuantizeOptions
    data_options: DataOptions
    eval_options: EvalOptions
    gates: Gates


def quantize(
    model: StrPath,
    output: StrPath,
    *,
    data: DataSource | None = None,
    calibration: StrPath | Calibration | None = None,
    eval_data: DataSource | None = None,
    report: StrPath | Sequence[StrPath] = (),
    **options: Any,
) -> Report:
    """Write an int8 model to `output` and its reports beside it, as `qtool quantize` does.

    `options` are the command's, with underscores: `effort="high"`, `max_drop=1`. A failed gate
    raises nothing: read `passed` in the result, and `models.quantized.path` for the file written.
    """
    own, data_options, eval_options, gates = gather(
        options, QuantizeOptions, DataOptions, EvalOptions, Gates
    )
    reports = [report] if isinstance(report, str | os.PathLike) else report
    return quantize_with(
        Request(
            model=model,
            output=Path(output),
            data=data,
            calibration=calibration,
            eval_data=eval_data,
            reports=[Path(path) for path in reports],
            options=own,
            data_options=data_options,
            eval_options=eval_options,
            gates=gates,
        )
    )


def quantize_with(request: Request) -> Report:
    file = load_model(request.model)
    context = Context(normalise.normalise(file), None, request.options)
    check_options(context)
    data, held_out = _open_data(request, file)
    outputs = Outputs(request.output, request.reports, _inputs(request, file, data, held_out))

    context.calibration = _calibration(request, file, context.model, data)
    plan = make_plan(context)
    _check_is_useful(plan, file)
    quantization = describe(context, plan)
    with outputs.staged(emit(context, plan)) as staged:
        _verify(staged, request, file, held_out or data)
        measured = _measure(
            request, file, staged, data, held_out, planned_coverage(quantization.layers)
        )
        report = build_report(
            "quantize",
            measured,
            request.gates,
            options=(request.data_options, request.eval_options),
            quantization=quantization,
            next_steps=_next_steps(request, measured),
        )
        return outputs.publish(staged, report)


def preview(file: ModelFile) -> Plan:
    """What `quantize` would do with no data, for `qtool inspect`."""
    return make_plan(
        Context(normalise.normalise(file), None, QuantizeOptions()), with_weights=False
    )


def _open_data(request: Request, file: ModelFile) -> tuple[Dataset | None, Dataset | None]:
    def opened(source: DataSource | None, with_labels: bool) -> Dataset | None:
        if source is None:
            return None
        options = request.data_options
        return open_dataset(
            source, file.inputs, options, outputs=file.outputs, with_labels=with_labels
        )

    if request.data is None:
        if request.options.effort == "high":
            raise QtoolError("--effort high measures its choices on samples. Add --data.")
        if request.eval_data is None:
            check_gates_without_data(request.gates)
        if request.calibration is None and request.options.activations == "static":
            raise QtoolError("--activations static needs ranges. Add --data or --calibration.")
    is_scored = request.eval_data is None and bool(
        request.gates.drops or request.eval_options.metrics
    )
    return opened(request.data, is_scored), opened(request.eval_data, True)


def _inputs(request: Request, file: ModelFile, *datasets: Dataset | None) -> list[Path]:
    named = (request.calibration, request.gates.baseline, *request.eval_options.op_libraries)
    return [
        *file.files,
        *(path for dataset in datasets if dataset for path in dataset.files),
        *(Path(path) for path in named if isinstance(path, str | os.PathLike)),
    ]


def _calibration(
    request: Request, file: ModelFile, model: ir.Model, data: Dataset | None
) -> Calibration | None:
    given, options = request.calibration, request.eval_options
    if given is None:
        if data is None:
            return None
        libraries = options.op_libraries
        return Collector(
            model, file.sha256, threads=options.threads, op_libraries=libraries
        ).collect(data)
    name = "The calibration" if isinstance(given, Calibration) else os.fspath(given)
    calibration = given if isinstance(given, Calibration) else read_calibration(Path(given))
    if calibration.model_sha256 != file.sha256:
        raise QtoolError(
            f"{name} was made for another model than {file.path}, or for an earlier export of it. "
            "Run `qtool calibrate` on this one."
        )
    if calibration.normaliser_version != normalise.VERSION:
        raise QtoolError(f"{name} was made by a later release of qtool. Upgrade qtool.")
    calibration.warn_of_missing_shards()
    return calibration


def _check_is_useful(plan: Plan, file: ModelFile) -> None:
    if any(layer.treatment is not Treatment.FLOAT for layer in plan.layers.values()):
        return
    reasons = "; ".join(dict.fromkeys(layer.reason for layer in plan.layers.values()))
    raise QtoolError(
        f"Nothing in {file.path} can be quantized: {reasons or 'it has no weighted layer'}. "
        "qtool quantizes Conv, Gemm and MatMul with constant weights, and embedding tables."
    )


def _verify(staged: ModelFile, request: Request, file: ModelFile, data: Dataset | None) -> None:
    """Never hand over a file that ONNX's checker or stock ONNX Runtime refuses."""
    libraries = request.eval_options.op_libraries
    try:
        session = OrtSession(staged.path, what="the quantized model", op_libraries=libraries)
        if data is not None and request.options.input_type == "float":
            session.run(next(data.subset([0]).batches(1)).feeds)
    except QtoolError as error:
        open_in_ort(file.model, what=str(file.path), op_libraries=libraries)
        raise RuntimeError(f"The float model loads, but {error}") from error
    del session
    try:
        onnx.checker.check_model(staged.path)
    except onnx.checker.ValidationError as error:
        try:
            onnx.checker.check_model(file.path)
        except onnx.checker.ValidationError as inherited:
            _log.warning(
                "ONNX's checker refuses the float model, and so its copy: %s", brief(inherited)
            )
        else:
            raise RuntimeError(f"The quantized model is not valid ONNX: {error}") from error


def _measure(
    request: Request,
    file: ModelFile,
    staged: ModelFile,
    data: Dataset | None,
    held_out: Dataset | None,
    planned: Coverage,
) -> Measurements:
    dataset, source = (held_out, request.eval_data) if held_out else (data, request.data)
    if dataset is None:
        return unmeasured(file, staged, request.eval_options, planned)
    if held_out is None and not request.gates.needing_data:
        dataset = spread(dataset, QUICK_CHECK_SAMPLES)
    is_unseen = held_out is not None and (data is None or not _same_files(held_out, data))
    return compare(
        Comparison(file, dataset, request.eval_options, request.gates),
        staged,
        measured_on="held_out" if is_unseen else "calibration",
        source=os.fspath(source) if isinstance(source, str | os.PathLike) else None,
        planned=planned,
    )


def _same_files(first: Dataset, second: Dataset) -> bool:
    files = [{path.resolve() for path in dataset.files} for dataset in (first, second)]
    return bool(files[0]) and files[0] == files[1]


def _next_steps(request: Request, measured: Measurements) -> list[str]:
    model, output = (shlex.quote(os.fspath(path)) for path in (request.model, request.output))
    steps = []
    if request.data is None and request.calibration is None:
        steps.append(
            f"Calibrate, for an int8 model that is faster and more accurate: "
            f"`qtool quantize {model} --data SAMPLES -o {output}`"
        )
    if measured.data.measured_on != "held_out":
        steps.append(f"Measure it on held-out data: `qtool eval {model} {output} --data SAMPLES`")
    return steps
