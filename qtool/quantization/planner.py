"""Making a plan: the algorithms, in order, around one search."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.graph.layers import Layer, Weight
from qtool.notices import warn
from qtool.quantization.algorithms.byte_inputs import use_byte_inputs
from qtool.quantization.algorithms.equalisation import equalise
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.quantization.interface import plan_interface
from qtool.quantization.other_weights import plan_other_weights, why_float
from qtool.quantization.parameters import quantize_parameters
from qtool.quantization.placement import RangePlacer
from qtool.quantization.plan import Plan, Prices, TensorPlan
from qtool.quantization.rows import quantizer_by_origin
from qtool.quantization.search.applying import apply_choices
from qtool.quantization.search.choices import Choice
from qtool.quantization.search.correction import corrected
from qtool.quantization.search.costs import CostModel
from qtool.quantization.search.groups import GroupFinder
from qtool.quantization.search.ladder import Ladder, Rung, chosen
from qtool.quantization.search.limits import Limits, default_rung
from qtool.quantization.selection import Overrides, left_out, select_layers
from qtool.quantization.sensitivity.simulation import Sensitivity


def check_options(context: PlanningContext) -> None:
    """Refuse what cannot work, before any slow step."""
    options, target = context.options, context.target
    is_wide = options.activation_bits == "16"
    for flag, is_set, is_offered in (
        ("--format qoperator", options.format == "qoperator", target.integer_operators),
        ("--activations dynamic", options.activations == "dynamic", target.integer_operators),
        ("--weights int4", options.weights == "int4", bool(target.block_times)),
    ):
        if is_set and not is_offered:
            raise QtoolError(
                f"The {options.target} target lacks the operators that {flag} needs. Leave it out."
            )
        if is_set and is_wide:
            raise QtoolError(f"{flag} has no 16-bit form. Leave it or --activation-bits out.")
    if is_wide and not target.takes_16_bits:
        raise QtoolError(f"The {options.target} target has no --activation-bits 16. Leave it out.")
    if options.shape and not target.is_npu:
        warn("--shape changes nothing here, since only --target qnn fixes a model's shapes.")
    left_out(context)


def make_plan(context: PlanningContext, *, with_weights: bool = True) -> Plan:
    """The default one."""
    planner = Planner(context)
    return planner.plan(planner.decisions(planner.default()), with_weights=with_weights)


@dataclass(frozen=True)
class Decisions:
    """What settles a plan. The prices choose each layer's ranges within its treatment."""

    treatments: Overrides
    prices: Prices


class Planner:
    """Finds every choice once. Any rung of their ladder can then be made into a plan."""

    def __init__(
        self,
        context: PlanningContext,
        saved: Overrides | None = None,
        taken: Mapping[ir.Node, str] | None = None,
    ) -> None:
        """`taken` nodes are left in float, for another planner."""
        self.context, self._saved = context, saved or {}
        self._excluded, self.effects, self._start = left_out(context), Effects(context), Plan()
        self._excluded |= taken or {}
        select_layers(context, self._start, self._excluded)
        for name, quantizer in context.trained_quantizers.items():
            self._start.tensors[name] = TensorPlan(quantizer, is_result=True)
        if context.calibration is not None and context.target.activations.bits == 8:
            use_byte_inputs(context, self._start)
        self._trained = {
            layer.name
            for layer in context.layers
            if context.trained_codes(layer) is not None or layer.input.name in self._start.tensors
        }
        equalise(context, self.effects, self._start, self._trained)
        self._frozen = {*self._start.byte_inputs, *self._trained}
        if context.options.input_type != "float":
            inputs = context.model.graph.inputs
            self._frozen.update(x.name for x in context.layers if x.input in inputs)
        self._reasons = why_float(context, self._excluded)
        self.costs = CostModel(context, self._start)
        self.whole = self.costs.whole
        finder = GroupFinder(context, self.effects, self.costs, self._start, self._frozen)
        others = [weight for weight in context.other_weights if not self._reasons[weight]]
        self._groups = finder.groups(others, self._saved)

    def default(self, limits: Limits | None = None) -> Rung:
        ladder = Ladder(self._groups, self.costs.whole, self._is_usual)
        return default_rung(ladder, limits or Limits(), is_measured=self.effects.is_measured)

    def corrected(
        self, start: Rung, simulated: Sequence[Sensitivity], *, for_budget: bool
    ) -> Ladder:
        """Also with what the default would not take. Only a budget overrides static ranges."""
        groups = list(corrected(chosen(self._groups, start), simulated))
        barred = {"dynamic": "static", "static": None if for_budget else "dynamic"}.get(
            self.context.options.activations
        )

        def is_allowed(weight: Weight, choice: Choice) -> bool:
            return self._is_usual(weight, choice) or choice.formats.treatment != barred

        return Ladder(groups, self.costs.whole, is_allowed)

    def decisions(self, rung: Rung) -> Decisions:
        pairs = [
            pair
            for group, _, choices in chosen(self._groups, rung)
            for pair in zip(group.weights, choices, strict=True)
        ]
        # A node with several weights is treated as its largest is.
        pairs.sort(key=lambda pair: pair[0].tensor.size)
        treatments = {weight.name: (choice.formats.treatment, "") for weight, choice in pairs}
        return Decisions({**treatments, **self._saved}, rung.prices)

    def plan(self, decisions: Decisions, *, with_weights: bool = True) -> Plan:
        context, start, wanted = self.context, self._start, decisions.treatments

        def is_wanted(weight: Weight, choice: Choice) -> bool:
            return weight.name not in wanted or wanted[weight.name][0] == choice.formats.treatment

        (rung,) = Ladder(self._groups, self.costs.whole, is_wanted).at([decisions.prices])
        plan = Plan(**{name: copy.copy(part) for name, part in vars(start).items()})
        plan.weights = {slot: replace(planned) for slot, planned in start.weights.items()}
        plan.prices, reasons = rung.prices, dict(self._reasons)
        unrounded = apply_choices(plan, chosen(self._groups, rung), wanted, reasons)
        if not self.effects.is_measured:
            plan.output_noise.clear()
        if context.calibration is not None:
            price, in_float = rung.prices.time / self.costs.whole.time, self.costs.broken_chain
            excluded = {*self._excluded, *unrounded}
            RangePlacer(
                context, self.effects, plan, excluded, lambda value: price * in_float(value).time
            ).place()
        for layer in context.layers:
            planned = plan[layer]
            if planned.formats.is_by_row and planned.input is None:  # no statistics have chosen one
                planned.input = quantizer_by_origin(layer.input, planned.formats.input)
        plan_interface(context, plan)
        if with_weights:
            quantize_parameters(context, self.effects, plan)
        plan_other_weights(context, plan, reasons)
        order = {node.name: index for index, node in enumerate(context.model.graph.all_nodes())}
        plan.weights = dict(sorted(plan.weights.items(), key=lambda item: order[item[0].node]))
        return plan

    def _is_usual(self, weight: Weight, choice: Choice) -> bool:
        treatment = choice.formats.treatment
        if weight.name in self._saved:
            return treatment == self._saved[weight.name][0]
        if not isinstance(weight, Layer):
            return self.effects.is_measured or treatment != "float"
        if treatment == self._start[weight].formats.treatment:
            return True
        if choice.formats.is_integer:
            return self.context.options.activations == "auto" and weight.name not in self._frozen
        # No layer leaves int8 on a guess.
        is_known = self.effects.is_measured and self.context.input_of(weight) is not None
        return is_known and weight.name not in self._trained
