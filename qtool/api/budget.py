"""Meeting an accuracy budget: the samples to search on, and what counts as holding there."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

from qtool import progress
from qtool.data.dataset import Dataset
from qtool.data.subsets import draw, group_count
from qtool.errors import QtoolError
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.gates import COLLAPSE, judge_accuracy, worse_runtime
from qtool.evaluation.options import EvalOptions, Gates
from qtool.evaluation.results import GateResult, Measurements
from qtool.evaluation.runners import is_dynamic, open_engine, runners_to_judge
from qtool.graph.load import ModelFile
from qtool.measure.error import MAX_SQNR_DB
from qtool.notices import warn
from qtool.quantization.blocks.planner import BlockPlanner
from qtool.quantization.npu.planner import NpuPlanner
from qtool.quantization.plan import Plan
from qtool.quantization.planner import Decisions, Planner
from qtool.quantization.search.choices import Cost
from qtool.quantization.search.ladder import Rung
from qtool.quantization.search.limits import AIMED_SQNR_DB, Limits
from qtool.quantization.sensitivity.simulation import Sensitivity, Simulation
from qtool.report.schema import Budget, MovedLayer, Quantization
from qtool.report.tables import treatment_name
from qtool.report.wording import quantity

MIN_SAMPLES = 4

# The most that a search uses: SQNR settles early, a count of answers late.
_SQNR_SAMPLES, _METRIC_SAMPLES = 64, 1024
_RANKING_SAMPLES = 16
_MOST_SIMULATED = 128  # layers, with no budget: the time grows with the square of their number
_LEAST_MARGIN_DB, _MOST_MARGIN_DB = 0.5, 3.0
_CALIBRATION_LEAD_DB = 0.5  # ranges and biases were fitted to those samples
# What a choice must gain where the default passes on the search's samples by luck.
_SQNR_STEP_DB, _METRIC_STEP_DB = 1.0, 3.0

_SIZE_MARGIN = 0.995

AnyPlanner = Planner | BlockPlanner | NpuPlanner

_log = logging.getLogger("qtool")


@dataclass(frozen=True)
class Attempt:
    """A model that is built and measured, and not yet published."""

    file: ModelFile
    quantization: Quantization
    measured: Measurements
    dataset: Dataset | None
    """What it was measured on."""

    def verdict(self, gates: Gates) -> list[GateResult]:
        return judge_accuracy(gates, self.measured, self.measured.data.samples)

    def meets(self, gates: Gates) -> bool:
        return all(gate.passed for gate in self.verdict(gates))


@dataclass(frozen=True)
class Found:
    decisions: Decisions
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


def sought(gates: Gates, default: Attempt) -> Gates:
    """The budget, or without one the default's own aim. To miss that aim fails no gate.

    Blocks have no such aim, since their default is set by its size.
    """
    has_aim = default.measured.lowest_sqnr_db is not None and not default.quantization.has_blocks
    aim = AIMED_SQNR_DB if has_aim else None
    return gates if is_budget(gates) else Gates(min_sqnr=aim, allow_collapse=gates.allow_collapse)


def limits_of(gates: Gates, attempt: Attempt, rung: Rung, whole: Cost) -> Limits:
    """The gates on size and on the int8 share, given what this rung's model turned out to have."""
    models = attempt.measured.models
    limits = size_limits(gates, models.float.size_bytes, models.quantized.size_bytes, rung, whole)
    if gates.int8_share is not None:
        share = max(attempt.measured.coverage.int8_mac_fraction, 1e-9)
        kept = gates.int8_share * max(1 - rung.cost.float_macs, 1e-9) / share
        limits = replace(limits, float_macs=1 - kept)
    return limits


def size_limits(gates: Gates, float_bytes: int, rung_bytes: int, rung: Rung, whole: Cost) -> Limits:
    if not gates.size:
        return Limits()
    allowed = gates.size.amount * (1 if gates.size.in_bytes else float_bytes)
    return Limits(bytes=rung.cost.bytes + (allowed * _SIZE_MARGIN - rung_bytes) / whole.bytes)


def summarise(gates: Gates, default: Attempt, final: Attempt, samples_searched: int) -> Budget:
    before = {layer.name: layer.treatment for layer in default.quantization.layers}
    return Budget(
        target=_target(gates),
        met=final.meets(sought(gates, default)),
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
    """Tries rungs of the planner's ladder, from the default's upward."""

    file: ModelFile
    planner: AnyPlanner
    start: Rung
    limits: Limits
    options: EvalOptions
    demanded: Gates
    gates: Gates
    """Those that are `sought`."""
    seed: int
    stage: Callable[[Plan], AbstractContextManager[ModelFile]]
    """Gives a plan's model its files for a while."""

    def run(self, default: Attempt, judged_on: Dataset, spare: Dataset | None) -> Found | None:
        """`default` failed on `judged_on`. `spare` holds other samples, used for calibration."""
        parts = self._parts(default, judged_on, spare)
        if parts is None:
            return None
        comparison, first, unseen = parts
        is_split = unseen is not judged_on
        leads = self._leads(default, first, len(judged_on) / len(unseen))
        leads = leads if is_split else [max(lead, _CALIBRATION_LEAD_DB) for lead in leads]
        trials: dict[Rung, tuple[_Trial, bool]] = {}
        step = _METRIC_STEP_DB if self._counts_answers else _SQNR_STEP_DB
        failures_db = [first.sqnr_db + (step if first.passed else 0)]

        def holds(rung: Rung) -> bool:
            plan = self.planner.plan(self._decisions(rung))
            with self.stage(plan) as staged:
                trial = self._try(comparison, staged)
            needs = zip(trial.gates, leads, strict=True)
            is_safe = all(gate.margin >= _safety(gate, lead) for gate, lead in needs)
            # Luck can pass a gate on few samples, but hardly beats the SQNR of every failure.
            is_doubtful = first.passed or not all(gate.decided for gate in trial.gates)
            is_lucky = is_doubtful and trial.sqnr_db <= max(failures_db) < MAX_SQNR_DB
            failures_db.extend([] if trial.passed else [trial.sqnr_db])
            trials[rung] = trial, is_safe and not is_lucky
            _log.info("Trial %d, %s: %s", len(trials), _count(plan), _findings(*trials[rung]))
            return trials[rung][1]

        ladders = self._ladders(comparison.dataset)
        with progress.task("Searching for layers to move"):
            found = next(filter(None, (_lowest(rungs, holds) for rungs in ladders)), None)
        # If none holds, one that passes by little will do. So will the best, for a budget.
        fallbacks = [
            rung
            for rung, (trial, _) in trials.items()
            if trial.passed
            or (
                rung in ladders[0] and (is_budget(self.demanded) or trial.merit[0] > first.merit[0])
            )
        ]
        if not (found or fallbacks):
            self._explain("No layer can be moved while the model stays usefully quantized.")
            return None
        found = found or max(fallbacks, key=lambda rung: trials[rung][0].merit)
        return Found(self._decisions(found), len(comparison.dataset), unseen)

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
        can_split = len(judged_on) >= MIN_SAMPLES and group_count(judged_on) > 1
        can_split &= self.demanded.baseline is None
        if default.measured.data.measured_on == "held_out" and not is_budget(self.demanded):
            can_split = False  # only a budget may spend the samples that were given for the verdict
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
            need = "--baseline needs all of them" if self.demanded.baseline else "they are too few"
            self._explain(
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

    def _explain(self, why_not: str) -> None:
        if is_budget(self.demanded):
            warn(why_not)

    def _ladders(self, dataset: Dataset) -> list[list[Rung]]:
        ladder = self.planner.corrected(
            self.start, self._sensitivities(dataset), for_budget=is_budget(self.demanded)
        )
        noise = ladder.noise_of(self.start).sum()
        return [
            [x for x in rungs if x.noise.sum() < noise] for rungs in self.limits.ladders(ladder)
        ]

    def _sensitivities(self, dataset: Dataset) -> list[Sensitivity]:
        if not isinstance(self.planner, Planner):
            return []
        if len(self.planner.context.layers) > _MOST_SIMULATED and not is_budget(self.demanded):
            return []
        plan = self.planner.plan(self.planner.decisions(self.start))
        simulation = Simulation(self.planner.context.model, plan, self.options.on("cpu"))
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

    def _decisions(self, rung: Rung) -> Decisions:
        before, found = map(self.planner.decisions, (self.start, rung))
        reason = f"moved to meet {_target(self.demanded)}"
        treatments = {
            name: (treatment, "" if treatment == before.treatments[name][0] else reason)
            for name, (treatment, _) in found.treatments.items()
        }
        return replace(found, treatments=treatments)


def _lowest(rungs: Sequence[Rung], holds: Callable[[Rung], bool]) -> Rung | None:
    """Strides grow from the bottom, since few moves usually do; then it bisects."""
    failing, holding = -1, 0
    while rungs and not holds(rungs[holding]):
        if holding == len(rungs) - 1:
            return None
        failing, holding = holding, min(4 * holding + 3, len(rungs) - 1)
    while holding - failing > 1:
        middle = (failing + holding) // 2
        if holds(rungs[middle]):
            holding = middle
        else:
            failing = middle
    return rungs[holding] if rungs else None


def _safety(gate: GateResult, lead_db: float = 0.0) -> float:
    """The room that a gate needs on the search's samples, so as to hold on others too."""
    doubt = math.inf if gate.interval is None else (gate.interval[1] - gate.interval[0]) / 2
    doubt *= math.sqrt(2)  # the verdict's samples err as well
    if gate.unit == "dB":
        return min(max(doubt, _LEAST_MARGIN_DB) + lead_db, _MOST_MARGIN_DB)
    allowance = gate.limit if gate.bound == "max" else 100 - gate.limit
    return min(doubt, max(allowance, 0) / 2)


def _target(gates: Gates) -> str:
    if not is_budget(gates):
        return f"the default's aim of {AIMED_SQNR_DB:g} dB"
    limits = [
        f"--max-drop {f'{x.metric}=' if x.metric else ''}{x.amount:g}{'%' * x.in_percent}"
        for x in gates.drops
    ]
    return " ".join(limits + ([] if gates.min_sqnr is None else [f"--min-sqnr {gates.min_sqnr:g}"]))


def _count(plan: Plan) -> str:
    kinds = Counter(node.treatment for node in plan.nodes() if node.weight_count)
    return ", ".join(f"{count} {treatment_name(kind)}" for kind, count in kinds.most_common())


def _findings(trial: _Trial, holds: bool) -> str:
    shown = [gate for gate in trial.gates if gate.name != COLLAPSE or not gate.passed]
    values = ", ".join(f"{gate.subject} {quantity(gate.value, gate.unit)}" for gate in shown)
    return f"{values} ({'holds' if holds else 'too close' if trial.passed else 'fails'})"
