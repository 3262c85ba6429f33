"""Meeting an accuracy budget: the samples to search on, and what counts as holding there."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import get_args

import onnx_ir as ir

from qtool import progress
from qtool.data.dataset import Dataset
from qtool.errors import QtoolError
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.gates import COLLAPSE, judge_accuracy, worse_runtime
from qtool.evaluation.options import EvalOptions, Gates
from qtool.evaluation.results import GateResult, Measurements
from qtool.evaluation.runners import is_dynamic, open_engine, runners_to_judge
from qtool.evaluation.samples import draw
from qtool.graph.load import ModelFile
from qtool.measure.error import MAX_SQNR_DB
from qtool.notices import warn
from qtool.quantization.budget import Movable, Moves, Search
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.formats import Treatment
from qtool.quantization.plan import Plan
from qtool.quantization.planner import make_plan
from qtool.quantization.selection import Overrides
from qtool.quantization.sensitivity.simulation import Sensitivity, Simulation
from qtool.report.schema import Budget, MovedLayer, Quantization
from qtool.report.tables import treatment_name
from qtool.report.wording import plural, quantity

MIN_SAMPLES = 4

# The most that a search uses: SQNR settles early, a count of answers late.
_SQNR_SAMPLES, _METRIC_SAMPLES = 64, 1024
_RANKING_SAMPLES = 16
_LEAST_MARGIN_DB, _MOST_MARGIN_DB = 0.5, 3.0
_CALIBRATION_LEAD_DB = 0.5  # ranges and biases were fitted to those samples
# What a choice must gain where the default passes on the search's samples by luck.
_SQNR_STEP_DB, _METRIC_STEP_DB = 1.0, 3.0

_log = logging.getLogger("qtool")


@dataclass(frozen=True)
class Attempt:
    """A model that is built and measured, and not yet published."""

    file: ModelFile
    quantization: Quantization
    measured: Measurements

    def verdict(self, gates: Gates) -> list[GateResult]:
        return judge_accuracy(gates, self.measured, self.measured.data.samples)

    def meets(self, gates: Gates) -> bool:
        return all(gate.passed for gate in self.verdict(gates))


@dataclass(frozen=True)
class Found:
    overrides: Overrides
    samples_searched: int
    unseen: Dataset
    """Where the verdict is measured: the search used none of these samples."""


@dataclass(frozen=True)
class _Trial:
    gates: list[GateResult]
    sqnr_db: float

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates)

    @property
    def merit(self) -> tuple[float, ...]:
        shortfalls = (min(gate.margin, 0) for gate in self.gates)
        return sum(gate.passed for gate in self.gates), *shortfalls, self.sqnr_db


def is_budget(gates: Gates) -> bool:
    return bool(gates.drops) or gates.min_sqnr is not None


def summarise(gates: Gates, default: Attempt, final: Attempt, samples_searched: int) -> Budget:
    before = {layer.name: layer.treatment for layer in default.quantization.layers}
    return Budget(
        target=_target(gates),
        met=final.meets(gates),
        moved=[
            MovedLayer(name=layer.name, before=before[layer.name], after=layer.treatment)
            for layer in final.quantization.layers
            if layer.treatment != before[layer.name]
        ],
        samples_searched=samples_searched,
        samples_reported=final.measured.data.samples,
    )


@dataclass(frozen=True)
class BudgetSearch:
    file: ModelFile
    context: PlanningContext
    plan: Plan
    """The default one, which the moves start from."""
    options: EvalOptions
    gates: Gates
    seed: int
    stage: Callable[[ir.Model], AbstractContextManager[ModelFile]]
    """Gives a model a file for a while."""

    def run(self, default: Attempt, judged_on: Dataset, spare: Dataset | None) -> Found | None:
        """`default` failed on `judged_on`. `spare` holds other samples, used for calibration."""
        parts = self._parts(default, judged_on, spare)
        if parts is None:
            return None
        comparison, first, unseen = parts
        is_split = unseen is not judged_on
        leads = self._leads(default, first, len(judged_on) / len(unseen))
        leads = leads if is_split else [max(lead, _CALIBRATION_LEAD_DB) for lead in leads]
        movable = self._movable(self._sensitivities(comparison.dataset))
        trials: dict[frozenset[tuple[str, Treatment]], tuple[_Trial, bool]] = {}
        step = _METRIC_STEP_DB if self._counts_answers else _SQNR_STEP_DB
        failures_db = [first.sqnr_db + (step if first.passed else 0)]

        def holds(moves: Moves) -> bool:
            if (key := frozenset(moves.items())) not in trials:
                plan = make_plan(self.context, self._overrides(moves))
                with self.stage(emit(self.context, plan)) as staged:
                    trial = self._try(comparison, staged)
                needs = zip(trial.gates, leads, strict=True)
                is_safe = all(gate.margin >= _safety(gate, lead) for gate, lead in needs)
                # Luck can pass a gate on few samples, but hardly beats the SQNR of every failure.
                is_doubtful = first.passed or not all(gate.decided for gate in trial.gates)
                is_lucky = is_doubtful and trial.sqnr_db <= max(failures_db) < MAX_SQNR_DB
                failures_db.extend([] if trial.passed else [trial.sqnr_db])
                trials[key] = trial, is_safe and not is_lucky
                _log.info("Trial %d, %s: %s", len(trials), _count(moves), _findings(*trials[key]))
            return trials[key][1]

        share = max(default.measured.coverage.int8_mac_fraction, 1e-9)
        least = self.gates.int8_share and self.gates.int8_share / share
        with progress.task("Searching for layers to move"):
            moves = Search(movable, holds, least).run()
        if not trials:
            warn("No layer can be moved while the model stays usefully quantized.")
            return None
        moves = moves or dict(max(trials, key=lambda key: trials[key][0].merit))
        return Found(self._overrides(moves), len(comparison.dataset), unseen)

    @property
    def _counts_answers(self) -> bool:
        return bool(self.gates.drops) or self.gates.agreement is not None

    @property
    def _plain_gates(self) -> Gates:
        return replace(
            self.gates, confidence=None, baseline=None, baseline_tolerance=(), min_metric=()
        )

    def _parts(
        self, default: Attempt, judged_on: Dataset, spare: Dataset | None
    ) -> tuple[Comparison, _Trial, Dataset] | None:
        """What to search on, how the default does there, and what is left for the verdict."""
        most = _METRIC_SAMPLES if self._counts_answers else _SQNR_SAMPLES
        can_split = len(judged_on) >= MIN_SAMPLES and self.gates.baseline is None
        if spare is not None:
            with suppress(QtoolError):  # it may lack the labels that a gate needs
                comparison = self._comparison(spare.subset(draw(spare, most, self.seed)))
                first = self._try(comparison, default.file)
                verdict = default.verdict(self.gates)
                pairs = list(zip(first.gates, verdict, strict=True))
                is_usable = not first.passed and all(a.name == b.name for a, b in pairs)
                flatters = any(a.margin > b.margin + _safety(a) for a, b in pairs if not b.passed)
                if is_usable and not (flatters and can_split):
                    return comparison, first, judged_on
        if not can_split:
            need = "--baseline needs all of them" if self.gates.baseline else "they are too few"
            warn(
                f"Nothing was searched: no samples but the verdict's show the loss, and {need}. "
                "Give more samples, with labels, as --data beside --eval-data."
            )
            return None
        searched = draw(judged_on, min(most, len(judged_on) // 2), self.seed)
        unseen = sorted(set(range(len(judged_on))).difference(searched))
        comparison = self._comparison(judged_on.subset(searched))
        return comparison, self._try(comparison, default.file), judged_on.subset(unseen)

    def _leads(self, default: Attempt, first: _Trial, dilution: float) -> list[float]:
        """How much better the default did on the search's samples than on the others, in dB."""
        pairs = zip(first.gates, default.verdict(self.gates), strict=True)
        return [max(a.value - b.value, 0) * dilution if a.unit == "dB" else 0 for a, b in pairs]

    def _sensitivities(self, dataset: Dataset) -> list[Sensitivity]:
        plan = self.plan
        if not any(planned.weights for planned in plan.weights.values()):  # dropped to save memory
            plan = make_plan(self.context, self._overrides({}))
        simulation = Simulation(self.context.model, plan, self.options.on("cpu"))
        if not simulation.is_possible:
            return []
        count = min(_RANKING_SAMPLES, simulation.affordable_samples(dataset))
        few = dataset.subset(draw(dataset, count, self.seed))
        with progress.task("Analysing layers", len(few)) as advance:
            return simulation.sensitivities(simulation.tally(few, advance))

    def _comparison(self, dataset: Dataset) -> Comparison:
        gates = self._plain_gates
        return Comparison(self.file, dataset, self.options, gates, keep_float_outputs=True)

    def _try(self, comparison: Comparison, staged: ModelFile) -> _Trial:
        gates, samples = self._plain_gates, len(comparison.dataset)
        runners = runners_to_judge(staged, open_engine(staged, self.options), self.options)
        by_runtime = comparison.tally(runners, dynamic=is_dynamic(staged)).scores(gates.level)
        scores = by_runtime[worse_runtime(gates, by_runtime, samples)]
        sqnr = MAX_SQNR_DB if scores.lowest_sqnr_db is None else scores.lowest_sqnr_db
        return _Trial(judge_accuracy(gates, scores, samples), sqnr)

    def _overrides(self, moves: Moves) -> Overrides:
        """Holds every other layer where it is, since a move could change its neighbours' choice."""
        kept = {layer.name: (layer.treatment, layer.reason) for layer in self.plan.nodes()}
        reason = f"moved to meet {_target(self.gates)}"
        return kept | {name: (treatment, reason) for name, treatment in moves.items()}

    def _movable(self, costs: list[Sensitivity]) -> list[Movable]:
        noises = {cost.name: 10 ** (-cost.output_sqnr_db / 10) for cost in costs}
        shares = {cost.name: _activation_share(cost) for cost in costs}
        typical = median(noises.values() or [1.0])  # for layers that cannot be analysed
        context = self.context
        dynamic = {x.name for x in context.layers if context.allows(x, context.dynamic)}
        return [
            Movable(
                name=layer.name,
                treatment=layer.treatment,
                macs=layer.macs,
                weights=layer.weight_count,
                noise=noises.get(layer.name, typical),
                activation_share=shares.get(layer.name, 0.5),
                can_be_dynamic=layer.name in dynamic,
            )
            for layer in self.plan.nodes()
            if layer.treatment != "float"
        ]


def _safety(gate: GateResult, lead_db: float = 0.0) -> float:
    """The room that a gate needs on the search's samples, so as to hold on others too."""
    doubt = math.inf if gate.interval is None else (gate.interval[1] - gate.interval[0]) / 2
    doubt *= math.sqrt(2)  # the verdict's samples err as well
    if gate.unit == "dB":
        return min(max(doubt, _LEAST_MARGIN_DB) + lead_db, _MOST_MARGIN_DB)
    allowance = gate.limit if gate.bound == "max" else 100 - gate.limit
    return min(doubt, max(allowance, 0) / 2)


def _activation_share(cost: Sensitivity) -> float:
    if cost.weight_sqnr_db is None or cost.activation_sqnr_db is None:
        return 0.0
    return float(1 / (1 + 10 ** ((cost.activation_sqnr_db - cost.weight_sqnr_db) / 10)))


def _target(gates: Gates) -> str:
    limits = [
        f"--max-drop {f'{x.metric}=' if x.metric else ''}{x.amount:g}{'%' * x.in_percent}"
        for x in gates.drops
    ]
    return " ".join(limits + ([] if gates.min_sqnr is None else [f"--min-sqnr {gates.min_sqnr:g}"]))


def _count(moves: Moves) -> str:
    kinds = list(moves.values())
    return " and ".join(
        f"{plural(kinds.count(kind), 'layer')} to {treatment_name(kind)}"
        for kind in get_args(Treatment)
        if kind in kinds
    )


def _findings(trial: _Trial, holds: bool) -> str:
    shown = [gate for gate in trial.gates if gate.name != COLLAPSE or not gate.passed]
    values = ", ".join(f"{gate.subject} {quantity(gate.value, gate.unit)}" for gate in shown)
    return f"{values} ({'holds' if holds else 'too close' if trial.passed else 'fails'})"
