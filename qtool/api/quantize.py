"""`qtool.quantize`: from a float model to a checked int8 one, with its reports."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtool import notices
from qtool.api import npu
from qtool.api.budget import (
    AnyPlanner,
    Attempt,
    BudgetSearch,
    Found,
    is_budget,
    limits_of,
    size_limits,
    sought,
    summarise,
)
from qtool.api.describe import describe
from qtool.api.models import open_for
from qtool.api.options import ReportOptions
from qtool.api.outputs import Destinations, open_outputs
from qtool.api.request import (
    QuantizeRequest,
    check_given,
    input_files,
    is_unseen,
    open_data,
    read_given,
    sample_files,
)
from qtool.api.verify import check_is_useful, verify
from qtool.calibration.record import Calibration
from qtool.cluster import passes
from qtool.data.dataset import Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource, has_splits
from qtool.data.subsets import spread
from qtool.errors import QtoolError
from qtool.evaluation.compare import compare, unmeasured
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.options import EvalOptions, Gates
from qtool.files import StrPath
from qtool.generation.model import GenerativeModel
from qtool.generation.view import calibrated_graph
from qtool.graph.load import ModelFile, load_model
from qtool.memory import LARGE_MODEL_BYTES, release_memory
from qtool.options import gather
from qtool.quantization.blocks.parts import Parts
from qtool.quantization.blocks.planner import BlockPlanner
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.npu.context import NpuContext
from qtool.quantization.npu.planner import NpuPlanner
from qtool.quantization.options import PlanOptions, QuantizeOptions
from qtool.quantization.plan import Plan
from qtool.quantization.planner import Decisions, Planner, check_options, make_plan
from qtool.quantization.refine import refine
from qtool.quantization.saved import read_plan, write_plan
from qtool.quantization.search.ladder import Rung
from qtool.quantization.search.limits import Limits
from qtool.quantization.sensitivity.simulation import Simulation
from qtool.report.build import build_report, planned_coverage
from qtool.report.gallery import gallery
from qtool.report.schema import Budget, Report
from qtool.signature import TensorSpec

if TYPE_CHECKING:
    from qtool.cluster.connection import Cluster

QUICK_CHECK_SAMPLES = 16
HIGH_EFFORT_SAMPLES = 512
_MOST_FITTINGS = 2  # to --max-size and --min-int8-share, whose costs are predicted only roughly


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
    """Write a quantized model to `output` and its reports beside it, as `qtool quantize` does.

    If `model` is a folder, `output` is one too, unless its name ends in `.onnx`.

    `options` are the command's, with underscores: `effort="high"`, `max_drop=1`. A failed gate
    raises nothing: read `passed` in the result, and `models.quantized.path` for the file written.
    """
    groups = QuantizeOptions, PlanOptions, DataOptions, EvalOptions, Gates, ReportOptions
    own, plan_options, data_options, eval_options, gates, outputs = gather(
        {**options, "report": report}, *groups
    )
    data, eval_data = (list(x) if isinstance(x, Iterator) else x for x in (data, eval_data))
    request = QuantizeRequest(
        model=model,
        output=Path(output),
        data=data,
        calibration=calibration,
        eval_data=data
        if eval_data is None and has_splits(data) and gates.needing_data
        else eval_data,
        reporting=outputs,
        options=own,
        explicit={name: value for name, value in vars(own).items() if name in options},
        plan_options=plan_options,
        data_options=data_options,
        eval_options=eval_options,
        gates=gates,
    )
    with notices.gathering(), passes.open_cluster(request.eval_options) as cluster:
        return _quantize(request, _Job(request, cluster))


def _quantize(request: QuantizeRequest, job: "_Job") -> Report:
    gates = request.gates
    with job.default() as (rung, plan, default):
        if not job.may_search:
            return job.publish(plan, default)
        found = job.search(rung, default)
        if found is None:
            budget = summarise(gates, default, default, 0) if is_budget(gates) else None
            return job.publish(plan, default, budget)
    del plan
    with job.built(found.decisions) as (plan, staged):
        final = job.measure(plan, staged, found.unseen)
        return job.publish(plan, final, summarise(gates, default, final, found.samples_searched))


class _Job:
    """Checks all that it can, then calibrates. Any number of models can be built from that."""

    def __init__(self, request: QuantizeRequest, cluster: "Cluster | None") -> None:
        self._cluster, self._started = cluster, time.monotonic()
        replayed = request.plan_options.plan
        self.saved = None if replayed is None else read_plan(replayed)
        if self.saved:
            request = replace(request, options=self.saved.options_under(request.explicit))
        given = None if request.calibration is None else read_given(request.calibration)
        self.request, self.file = request, _open(request, given)
        self.context = PlanningContext(calibrated_graph(self.file), None, request.options)
        is_npu = self.context.target.is_npu
        if self.saved and not is_npu:
            self.saved = self.saved.fitted_to(self.context)
        check_options(self.context)
        if given is not None:
            self.context.calibration = check_given(given, request.calibration, self.file)
        datasets = self._open_data()
        if is_npu:
            npu.check_request(request, self.file, self.context.calibration)
        self._plan_path = request.plan_options.save_plan
        inputs = input_files(request, self.file, *datasets)
        samples = [*sample_files(*datasets), *filter(None, [request.data_options.labels])]
        self.outputs = open_outputs(
            self.file,
            Destinations(
                request.output, request.reporting.report, self._plan_path, inputs, samples
            ),
        )
        if self._judged_on and request.gates.needing_data:  # refuses a gate that cannot be computed
            Comparison(self.file, self._judged_on, request.eval_options, request.gates)
        if request.calibration is None and self.data is not None:
            self.context.calibration = passes.collect(
                cluster,
                self.file,
                self.context.model,
                self.data,
                request.eval_options,
                with_correlations=request.options.weights == "int4",
                for_npu=is_npu,
            )
            self.context.calibration.check_is_varied()
        self._is_unseen = is_unseen(self.held_out, self.data, self.context.calibration)
        if is_npu and self.context.calibration:
            fixed = npu.fixed_inputs(request, self.file, self.context.calibration)
            self.context = npu.for_npu(self.context, fixed)
            self.saved = self.saved and self.saved.fitted_to(self.context)
            self._open_data(fixed)
        self.may_search = request.plan_options.search and self.saved is None
        self._parts = (
            Parts(self.file, self.context) if isinstance(self.file, GenerativeModel) else None
        )
        self.planner = self._new_planner()

    @contextmanager
    def default(self) -> Iterator[tuple[Rung, Plan, Attempt]]:
        """Made again more cheaply if it is too large, or has too little of its work in int8."""
        rung = self._first_rung()
        for fittings_left in range(_MOST_FITTINGS * self.may_search, -1, -1):
            decisions = self.planner.decisions(rung)
            if self.saved and self.saved.prices:
                decisions = replace(decisions, prices=self.saved.prices)
            with self.built(decisions) as (plan, staged):
                attempt, tried = self.measure(plan, staged), rung
                if fittings_left and not (limits := self._limits(attempt, rung)).hold_for(rung):
                    rung = self.planner.default(limits)
                if rung.picks == tried.picks:
                    yield rung, plan, attempt
                    return

    @contextmanager
    def built(self, decisions: Decisions) -> Iterator[tuple[Plan, ModelFile]]:
        plan = self._plan(decisions)
        check_is_useful(plan, self.file)
        if self.saved:
            self.saved.check_followed(self.context, plan)
        with self._staged(plan) as staged:
            if self.file.size_bytes > LARGE_MODEL_BYTES:  # make room for running both models
                plan.drop_weights()
                if self.context.calibration:
                    self.context.calibration.put_aside()
                if isinstance(self.planner, BlockPlanner):
                    self.planner.forget_weights()
                release_memory(self.file.size_bytes)
            verify(staged, self.request, self.file, self._judged_on)
            yield plan, staged

    def measure(self, plan: Plan, staged: ModelFile, judged_on: Dataset | None = None) -> Attempt:
        request, dataset = self.request, judged_on or self._judged_on
        quantization = describe(self.context, plan, self._local_sqnrs(plan))
        planned = planned_coverage(quantization.layers)
        if dataset is None:
            measured = unmeasured(self.file, staged, request.eval_options, planned)
        else:
            cluster = self._cluster
            is_sized = request.eval_options.eval_samples is not None
            if self.held_out is None and not (request.gates.needing_data or is_sized):
                dataset, cluster = spread(dataset, QUICK_CHECK_SAMPLES), None
            source = request.eval_data if self.held_out else request.data
            comparison = Comparison(self.file, dataset, request.eval_options, request.gates)
            measured = compare(
                comparison,
                staged,
                measured_on="held_out" if self._is_unseen else "calibration",
                source=os.fspath(source) if isinstance(source, str | os.PathLike) else None,
                planned=planned,
                tallies=passes.tally(cluster, comparison, staged),
            )
        return Attempt(staged, quantization, measured, dataset)

    def search(self, start: Rung, default: Attempt) -> Found | None:
        """None if the default meets the budget or its own aim, or if nothing better was found."""
        request, gates = self.request, sought(self.request.gates, default)
        if self._judged_on is None or default.meets(gates):
            return None
        search = BudgetSearch(
            file=self.file,
            planner=self.planner,
            start=start,
            limits=self._limits(default, start),
            options=request.eval_options,
            demanded=request.gates,
            gates=gates,
            seed=request.data_options.seed,
            stage=self._staged,
        )
        return search.run(default, self._judged_on, self._scored if self._is_unseen else None)

    def publish(self, plan: Plan, attempt: Attempt, budget: Budget | None = None) -> Report:
        request = self.request
        report = build_report(
            "quantize",
            attempt.measured,
            request.gates,
            started=self._started,
            # Beside a plan, even a default value is needed to repeat the run.
            recorded=_paths(request) | dict(request.explicit if self.saved else {}),
            options=(
                request.options,
                request.data_options,
                request.eval_options,
                request.plan_options,
                replace(request.reporting, report=()),
            ),
            quantization=attempt.quantization.model_copy(update={"budget": budget}),
        )
        cards = [] if request.reporting.hide_samples else gallery(report, attempt.dataset)
        report = self.outputs.publish(
            attempt.file, report, cards, lambda path: write_plan(path, request.options, plan)
        )
        if self._plan_path is not None and not report.passed:
            notices.warn(f"{self._plan_path} was not written, since a gate failed.")
        return report

    def _open_data(self, inputs: Sequence[TensorSpec] | None = None) -> tuple[Dataset | None, ...]:
        request = self.request
        datasets = open_data(request, self.file, self.context.calibration, inputs)
        self.data, self._scored, self.held_out = datasets
        self._judged_on = self.held_out or self._scored
        if self._scored and not self.held_out and (count := request.eval_options.eval_samples):
            self._judged_on = spread(self._scored, count)
        return datasets

    def _limits(self, attempt: Attempt, rung: Rung) -> Limits:
        return limits_of(self.request.gates, attempt, rung, self.planner.whole)

    def _new_planner(self) -> AnyPlanner:
        saved = self.saved.overrides if self.saved else None
        if isinstance(self.context, NpuContext):
            return NpuPlanner(self.context, saved)
        if self._parts or self.request.options.weights == "int4":
            return BlockPlanner(
                self.context, saved, self._parts.files_holding if self._parts else None
            )
        return Planner(self.context, saved)

    def _first_rung(self) -> Rung:
        """Blocks are slow to round, so they are fitted to --max-size with their codes left out."""
        planner, gates, rung = self.planner, self.request.gates, self.planner.default()
        if isinstance(planner, BlockPlanner) and gates.size and self.may_search:
            for _ in range(_MOST_FITTINGS):
                with self._staged(
                    planner.plan(planner.decisions(rung), with_weights=False)
                ) as staged:
                    sizes = self.file.size_bytes, staged.size_bytes
                rung = planner.default(size_limits(gates, *sizes, rung, planner.whole))
        return rung

    def _staged(self, plan: Plan) -> AbstractContextManager[ModelFile]:
        whole = map(emit, [self.context], [plan])  # lazily, so that nothing here holds the model
        return self.outputs.staged(self._parts.models(plan) if self._parts else whole)

    def _plan(self, decisions: Decisions) -> Plan:
        plan = self.planner.plan(decisions)
        is_refined = self.request.options.effort == "high" and not isinstance(
            self.planner, BlockPlanner
        )
        if not is_refined or self.data is None:
            return plan
        samples, options = spread(self.data, HIGH_EFFORT_SAMPLES), self.request.eval_options
        return refine(self.context, plan, samples, options.on("cpu"))

    def _local_sqnrs(self, plan: Plan) -> dict[str, float | None]:
        dataset = self.data or self.held_out
        is_large = self.file.size_bytes > LARGE_MODEL_BYTES
        if dataset is None or is_large or isinstance(self.planner, BlockPlanner):
            return {}
        try:
            resources = self.request.eval_options.on("cpu")
            return Simulation(self.context.model, plan, resources).local_sqnrs(dataset)
        except QtoolError as error:  # a chart is not worth losing the model for
            notices.warn(f"The report has no SQNR by layer. {error}")
            return {}


def preview(file: ModelFile) -> Plan:
    """What `quantize` would do with no data, for `qtool inspect`."""
    context = PlanningContext(calibrated_graph(file), None, QuantizeOptions())
    if not file.generates:
        return make_plan(context, with_weights=False)
    planner = BlockPlanner(context, None, lambda weight: 1)
    return planner.plan(planner.decisions(planner.default()), with_weights=False)


def _open(request: QuantizeRequest, calibration: Calibration | None) -> ModelFile:
    if calibration is not None and not calibration.generative:
        return load_model(request.model)
    data = request.eval_data if request.data is None else request.data
    return open_for(request.model, data, request.data_options, request.options)


def _paths(request: QuantizeRequest) -> dict[str, str]:
    """What a command line needs to repeat the run. Nothing, if some data was given in memory."""
    names = ("data", "calibration", "eval_data", "output")
    given = {name: value for name in names if (value := getattr(request, name)) is not None}
    if not all(isinstance(value, str | os.PathLike) for value in given.values()):
        return {}
    return {name: os.fspath(value) for name, value in given.items()}
