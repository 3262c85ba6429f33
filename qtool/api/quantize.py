"""`qtool.quantize`: from a float model to a checked int8 one, with its reports."""

import gc
import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from qtool.api.budget import Attempt, BudgetSearch, Found, is_budget, summarise, warnings_withheld
from qtool.api.describe import describe
from qtool.api.keywords import gather
from qtool.api.outputs import Outputs
from qtool.calibration.file import read_calibration
from qtool.calibration.record import Calibration
from qtool.cluster import passes
from qtool.data.dataset import Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource, open_dataset
from qtool.errors import QtoolError, brief
from qtool.evaluation.compare import compare, unmeasured
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.gates import check_gates_without_data
from qtool.evaluation.layers.analysis import LayerAnalysis
from qtool.evaluation.options import EvalOptions, Gates
from qtool.evaluation.results import Measurements
from qtool.evaluation.samples import spread
from qtool.files import StrPath
from qtool.graph import normalise
from qtool.graph.load import ModelFile, load_model
from qtool.graph.save import open_in_ort
from qtool.quantization.context import Context
from qtool.quantization.emit import emit
from qtool.quantization.options import PlanOptions, QuantizeOptions
from qtool.quantization.plan import Plan, Treatment
from qtool.quantization.planner import check_options, make_plan
from qtool.quantization.refine import refine
from qtool.quantization.saved import read_plan, write_plan
from qtool.quantization.selection import Overrides
from qtool.report.build import build_report, planned_coverage
from qtool.report.schema import Budget, Report
from qtool.runtime import OrtSession

if TYPE_CHECKING:
    from qtool.cluster.connection import Cluster

QUICK_CHECK_SAMPLES = 32
HIGH_EFFORT_SAMPLES = 512
LOCAL_SQNR_MAX_BYTES = 1 << 30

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
    plan_options: PlanOptions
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
    own, plan_options, data_options, eval_options, gates = gather(
        options, QuantizeOptions, PlanOptions, DataOptions, EvalOptions, Gates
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
            plan_options=plan_options,
            data_options=data_options,
            eval_options=eval_options,
            gates=gates,
        )
    )


def quantize_with(request: Request) -> Report:
    with passes.open_cluster(request.eval_options) as cluster:
        return _quantize(request, _Job(request, cluster))


def _quantize(request: Request, job: "_Job") -> Report:
    gates = request.gates
    may_search = request.plan_options.search and job.saved is None and is_budget(gates)
    with job.built(job.saved.overrides if job.saved else {}) as (plan, staged):
        if not may_search:
            return job.publish(plan, job.measure(plan, staged))
        with warnings_withheld():
            default = job.measure(plan, staged)
        found = None if default.meets(gates) else job.search(default)
        if found is None:
            for warning in default.measured.warnings:
                _log.warning("%s", warning)
            return job.publish(plan, default, summarise(gates, default, default, 0))
    with job.built(found.overrides) as (plan, staged):
        final = job.measure(plan, staged, found.unseen)
        return job.publish(plan, final, summarise(gates, default, final, found.samples_searched))


class _Job:
    """Checks all that it can, then calibrates. Any number of models can be built from that."""

    def __init__(self, request: Request, cluster: "Cluster | None") -> None:
        self._cluster = cluster
        replayed, kept = request.plan_options.plan, request.plan_options.save_plan
        self.saved = None if replayed is None else read_plan(Path(replayed))
        if self.saved:
            request = replace(request, options=self.saved.options_under(request.options))
        self.request, self.file = request, load_model(request.model)
        self.context = Context(normalise.normalise(self.file), None, request.options)
        if self.saved:
            self.saved.check_layers(self.context)
        check_options(self.context)
        self.data, self.held_out = _open_data(request, self.file)
        self._judged_on = self.held_out or self.data
        self._is_unseen = self.held_out is not None and not _same_files(self.held_out, self.data)
        self._plan_path = None if kept is None else Path(kept)
        inputs = _inputs(request, self.file, self.data, self.held_out)
        self.outputs = Outputs(request.output, request.reports, inputs, self._plan_path)
        if self._judged_on and request.gates.needing_data:  # refuses a gate that cannot be computed
            Comparison(self.file, self._judged_on, request.eval_options, request.gates)
        if request.calibration is not None:
            self.context.calibration = _given_calibration(request.calibration, self.file)
        elif self.data is not None:
            self.context.calibration = passes.collect(
                cluster, self.file, self.context.model, self.data, request.eval_options
            )

    @contextmanager
    def built(self, overrides: Overrides) -> Iterator[tuple[Plan, ModelFile]]:
        plan = self._plan(overrides)
        _check_is_useful(plan, self.file)
        if self.saved:
            self.saved.check_followed(self.context, plan)
        with self.outputs.staged(emit(self.context, plan)) as staged:
            if len(staged.files) > 1:  # a large model: make room for running it beside the original
                plan.drop_weights()
                gc.collect()
            _verify(staged, self.request, self.file, self._judged_on)
            yield plan, staged

    def measure(self, plan: Plan, staged: ModelFile, judged_on: Dataset | None = None) -> Attempt:
        request, dataset = self.request, judged_on or self._judged_on
        quantization = describe(self.context, plan, self._local_sqnrs(staged))
        planned = planned_coverage(quantization.layers)
        if dataset is None:
            measured = unmeasured(self.file, staged, request.eval_options, planned)
        else:
            cluster = self._cluster
            if self.held_out is None and not request.gates.needing_data:
                dataset, cluster = spread(dataset, QUICK_CHECK_SAMPLES), None
            source = request.eval_data if self.held_out else request.data
            comparison = Comparison(self.file, dataset, request.eval_options, request.gates)
            measured = compare(
                comparison,
                staged,
                measured_on="held_out" if self._is_unseen else "calibration",
                source=os.fspath(source) if isinstance(source, str | os.PathLike) else None,
                planned=planned,
                tally=passes.tally(cluster, comparison, staged),
            )
        return Attempt(staged, quantization, measured)

    def search(self, default: Attempt) -> Found | None:
        options, gates = self.request.eval_options, self.request.gates
        seed = self.request.data_options.seed
        search = BudgetSearch(self.file, self.context, options, gates, seed, self.outputs.staged)
        assert self._judged_on is not None
        return search.run(default, self._judged_on, self.data if self._is_unseen else None)

    def publish(self, plan: Plan, attempt: Attempt, budget: Budget | None = None) -> Report:
        request = self.request
        report = build_report(
            "quantize",
            attempt.measured,
            request.gates,
            options=(request.data_options, request.eval_options, request.plan_options),
            quantization=attempt.quantization.model_copy(update={"budget": budget}),
            next_steps=_next_steps(request, attempt.measured),
        )
        report = self.outputs.publish(
            attempt.file, report, lambda path: write_plan(path, request.options, plan)
        )
        if self._plan_path is not None and not report.passed:
            _log.warning("%s was not written, since a gate failed.", self._plan_path)
        return report

    def _plan(self, overrides: Overrides) -> Plan:
        if self.request.options.effort != "high" or self.data is None:
            return make_plan(self.context, overrides)
        samples, options = spread(self.data, HIGH_EFFORT_SAMPLES), self.request.eval_options
        return refine(
            self.context,
            samples,
            overrides,
            threads=options.threads,
            op_libraries=options.op_libraries,
        )

    def _local_sqnrs(self, staged: ModelFile) -> dict[str, float | None]:
        dataset = self.data or self.held_out
        if dataset is None or self.file.size_bytes > LOCAL_SQNR_MAX_BYTES:
            return {}
        try:
            analysis = LayerAnalysis(self.context.model, staged, self.request.eval_options)
            return analysis.local_sqnrs(dataset)
        except QtoolError as error:  # a chart is not worth losing the model for
            _log.warning("The report has no SQNR by layer. %s", error)
            return {}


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
    gates, held_out = request.gates, opened(request.eval_data, True)
    if held_out is None:
        is_scored = gates.drops or gates.baseline or request.eval_options.metrics
        return opened(request.data, bool(is_scored)), None
    if gates.drops:
        with suppress(QtoolError):  # a budget search can use labels here, but needs none
            return opened(request.data, True), held_out
    return opened(request.data, False), held_out


def _inputs(request: Request, file: ModelFile, *datasets: Dataset | None) -> list[Path]:
    named = (
        request.calibration,
        request.gates.baseline,
        request.plan_options.plan,
        *request.eval_options.op_libraries,
    )
    return [
        *file.files,
        *(path for dataset in datasets if dataset for path in dataset.files),
        *(Path(path) for path in named if isinstance(path, str | os.PathLike)),
    ]


def _given_calibration(given: StrPath | Calibration, file: ModelFile) -> Calibration:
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


def _same_files(first: Dataset, second: Dataset | None) -> bool:
    if second is None:
        return False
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
