"""Making a plan in which matrices are held in blocks. `Planner` takes care of all other weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from qtool import progress
from qtool.errors import QtoolError
from qtool.graph.layers import Layer, Weight
from qtool.measure.error import sqnr_db
from qtool.notices import warn
from qtool.quantization.blocks.choices import block_group
from qtool.quantization.blocks.inputs import inputs_of
from qtool.quantization.blocks.matrices import Matrix, find_matrices, sharing_inputs
from qtool.quantization.blocks.rounding import placeholder, round_blocks
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.quantization.formats import FLOAT, Format, LayerFormats
from qtool.quantization.plan import ChannelMap, Plan, QuantizedWeights
from qtool.quantization.planner import Decisions, Planner
from qtool.quantization.search.choices import Choice, Cost
from qtool.quantization.search.ladder import Ladder, Rung, chosen
from qtool.quantization.search.limits import Limits
from qtool.quantization.selection import Overrides, layer_macs, left_out
from qtool.quantization.sensitivity.simulation import Sensitivity

# Unless a size is given: bits a weight with its scales, and time against 4-bit blocks of 32.
_USUAL_BITS = {"int4": 5.3, "int8": 8.75}
_USUAL_TIME = {"int4": 1.12, "int8": float("inf")}


class BlockPlanner:
    """Has the methods of `Planner`. Costs are whole, and not what a plan adds to int8's."""

    def __init__(
        self,
        context: PlanningContext,
        saved: Overrides | None = None,
        files_holding: Callable[[Weight], int] | None = None,
    ) -> None:
        """`files_holding` is given for a generative model, whose other layers stay float."""
        self.context, self._saved, self.effects = context, saved or {}, Effects(context)
        matrices = find_matrices(context, left_out(context))
        if not matrices and context.options.weights == "int4":
            raise QtoolError(
                "--weights int4 is for MatMul and Gemm layers with at least 32 inputs, and for "
                "embedding tables. This model has none, so leave the option out."
            )
        multiplies = any(matrix.layers for matrix in matrices)
        if multiplies and context.calibration and not context.calibration.correlations.entries:
            warn(
                "The calibration was made without --weights int4, so each weight is rounded by "
                "itself. For a closer model, calibrate again with that option."
            )
        if context.options.effort == "high":
            warn("--effort high changes nothing here, since blocks are always rounded with care.")
        rest = context
        if files_holding:
            rest = PlanningContext(
                context.model, None, replace(context.options, activations="static")
            )
        taken = {user.node: "" for matrix in matrices for user in matrix.users}
        self._rest = Planner(rest, saved, dict.fromkeys(taken, "it is held in blocks"))
        self._sets = sharing_inputs(matrices)
        copies = {x: files_holding(x.main) if files_holding else 1 for x in matrices}
        times = {x: t for x, t in context.target.block_times.items() if self._is_offered(x)}
        self._groups = []
        with progress.task("Weighing the layers", len(self._sets)) as advance:
            for group in self._sets:
                self._groups.append(block_group(context, self.effects, group, times, copies))
                advance(1)
        work = max(sum(x.main.tensor.size * len(x.layers) for x in matrices), 1)
        self.whole = Cost(work, max(sum(x.main.tensor.size * copies[x] for x in matrices), 1), work)
        self._rounded: dict[Matrix, tuple[Format, ChannelMap | None, QuantizedWeights]] = {}

    def default(self, limits: Limits | None = None) -> Rung:
        """A size that is given for int4 is spent. For int8 it only limits."""
        kind, limits = self.context.options.weights, limits or Limits()
        most_bytes, most_time = min(limits.bytes, _USUAL_BITS[kind] / 8), _USUAL_TIME[kind]
        if kind == "int4" and limits.bytes != Limits().bytes:
            most_bytes, most_time = limits.bytes, float("inf")
        ladder = Ladder(self._groups, self.whole, self._is_usual)
        rungs = ladder.rungs(most_bytes, limits.float_macs)
        return next((rung for rung in reversed(rungs) if rung.cost.time <= most_time), rungs[0])

    def corrected(
        self, start: Rung, simulated: Sequence[Sensitivity], *, for_budget: bool
    ) -> Ladder:
        return Ladder(self._groups, self.whole, lambda weight, choice: True)

    def decisions(self, rung: Rung) -> Decisions:
        treatments = {
            user.name: (choice.formats.treatment, "")
            for matrices, (_, _, choices) in zip(
                self._sets, chosen(self._groups, rung), strict=True
            )
            for matrix, choice in zip(matrices, choices, strict=True)
            for user in matrix.users
        }
        return Decisions({**treatments, **self._saved}, rung.prices)

    def plan(self, decisions: Decisions, *, with_weights: bool = True) -> Plan:
        """Without weights, blocks hold zeros, so that the file's size can be found quickly."""
        wanted = decisions.treatments

        def is_wanted(weight: Weight, choice: Choice) -> bool:
            return weight.name not in wanted or wanted[weight.name][0] == choice.formats.treatment

        (rung,) = Ladder(self._groups, self.whole, is_wanted).at([decisions.prices])
        plan = self._rest.plan(self._rest.decisions(self._rest.default()))
        plan.prices = rung.prices
        if self._rest.context is not self.context:
            for planned in (plan[layer] for layer in self.context.layers):
                if planned.formats.treatment == "weight_only":
                    planned.reason = (
                        "a generative model has no fixed ranges, and it takes no blocks"
                    )
        with progress.task("Rounding the blocks", len(self._sets)) as advance:
            for matrices, (_, reading, choices) in zip(
                self._sets, chosen(self._groups, rung), strict=True
            ):
                inputs = cache(partial(inputs_of, self.context, self.effects, matrices))
                for matrix, choice, others in zip(matrices, choices, reading.choices, strict=True):
                    stored, channel_map, weights = choice.formats.weights, reading.channel_map, None
                    if stored.is_float:
                        channel_map = None
                    elif not with_weights:
                        weights = placeholder((matrix.main.outputs, matrix.main.inputs), stored)
                    elif (earlier := self._rounded.get(matrix)) and earlier[:2] == (
                        stored,
                        channel_map,
                    ):
                        weights = earlier[2]
                    else:
                        scale = None if channel_map is None else channel_map.scale
                        weights = round_blocks(
                            matrix.rows(), scale, stored, inputs().left, inputs().feedback
                        )
                        self._rounded[matrix] = stored, channel_map, weights
                    reason = wanted.get(matrix.main.name, ("", ""))[1] or self._reason(
                        choice, others[0]
                    )
                    self._enter(plan, matrix, choice, reason, channel_map, weights)
                advance(1)
        return plan

    def forget_weights(self) -> None:
        self._rounded.clear()

    def _enter(
        self,
        plan: Plan,
        matrix: Matrix,
        choice: Choice,
        reason: str,
        channel_map: ChannelMap | None,
        weights: QuantizedWeights | None,
    ) -> None:
        for user in matrix.users:
            is_layer = isinstance(user, Layer)
            plan.weights[user.slot] = replace(
                plan[user],
                formats=choice.formats if is_layer else LayerFormats(choice.formats.weights),
                reason=reason if user is matrix.main else f"stored once with {matrix.main.name}",
                macs=layer_macs(self.context, user) if isinstance(user, Layer) else 0,
                input_map=channel_map,
                maps_own_input=True,
                weights=weights,
            )
        if self.effects.is_measured:
            plan.output_noise[matrix.main.slot] = float(choice.noise.sum())

    def _reason(self, choice: Choice, cheapest: Choice) -> str:
        stored, least = choice.formats.weights, cheapest.formats.weights
        if stored.dtype == least.dtype:
            return f"blocks of {stored.block}"
        if not self.effects.is_measured:
            return f"blocks of {stored.block}, since more bits are guessed to pay here"
        return (
            f"{least.bits} bits would limit the output to {sqnr_db(1, cheapest.noise.sum()):.0f} dB"
        )

    def _is_offered(self, stored: Format) -> bool:
        return stored == FLOAT or stored.bits == 8 or self.context.options.weights == "int4"

    def _is_usual(self, weight: Weight, choice: Choice) -> bool:
        if weight.name in self._saved:
            return choice.formats.treatment == self._saved[weight.name][0]
        return self.effects.is_measured or not choice.formats.weights.is_float
