"""Smoothing: channel scales and shifts for the inputs that equalisation could not reach.

A LayerNorm absorbs them where it can; otherwise a Mul, and a Sub if that pays, go in front. The
same predictions decide whether a range is static or found for each row.
"""

from collections.abc import Collection
from functools import cached_property

from qtool.calibration.sites import after_clamp
from qtool.graph.layers import Layer
from qtool.quantization.algorithms.noise import (
    CallNoiseModel,
    Choice,
    NoiseModel,
    ReadingLayer,
    RowNoiseModel,
    gain_db,
)
from qtool.quantization.algorithms.norms import Norm, apply_map, norm_before
from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import Plan
from qtool.quantization.targets import BY_CALL, BY_ROW

# What an extra pass over a tensor must gain; before a Conv it also breaks an int8 chain.
_MUL_COST_DB = 0.3
_MUL_BEFORE_CONV_COST_DB = 4.0
_SUB_COST_DB = 0.7
# Finding each row's range takes passes over the input, which weigh more beside fewer outputs.
_ROWS_COST_DB, _MOST_ROWS_COST_DB, _WIDE_OUTPUTS = 2.0, 4.0, 768
_LEAST_SHARE_OF_ROWS = 0.25
# One dynamic classifier would keep a whole convolutional network off hardware with static ranges.
_ROWS_AMONG_CONVS_COST_DB = 8.0
# A map takes up to 14 bytes a channel, so a very wide input's could outweigh the int8 weights.
_WEIGHTS_PER_CHANNEL, _CHANNELS_OF_A_SMALL_MAP = 64, 1024


def smooth(
    context: PlanningContext,
    plan: Plan,
    frozen: Collection[str],
    decided: Collection[str],
    share: float,
) -> None:
    """`frozen` layers keep their input as it is, and `decided` ones their treatment."""
    mostly_convs = 2 * sum(layer.reads_rows for layer in context.layers) <= len(context.layers)
    most_rows = max((_rows(plan, x) for x in context.layers if x.reads_rows), default=1)
    weights = sum(layer.tensor.size for layer in context.layers)
    most_channels = max(weights // _WEIGHTS_PER_CHANNEL, _CHANNELS_OF_A_SMALL_MAP)
    # These are rounded as their Conv writes them, so rescaling them later gains nothing.
    convs = context.layers if context.target.quantizes_results else []
    rounded = {after_clamp(layer.output) for layer in convs if layer.operator.requantizes}
    for layers in _groups(context, plan):
        if any(
            not context.input_of(x) or (x.input in rounded and not x.reads_rows) for x in layers
        ):
            continue
        is_taken = any(plan[x].input_map or x.name in frozen for x in layers)
        is_fixed = is_taken or not context.options.rescale or layers[0].inputs > most_channels
        is_open = context.options.activations == "auto" and all(
            context.allows(x, BY_ROW) and x.name not in decided for x in layers
        )
        row_cost = _ROWS_AMONG_CONVS_COST_DB if mostly_convs else _row_cost(plan, layers, most_rows)
        _Group(context, plan, layers, is_fixed, share).decide(row_cost, is_open)


def _rows(plan: Plan, layer: Layer) -> float:
    """In one sample."""
    return max(plan[layer].macs / max(layer.tensor.size, 1), 1)


def _row_cost(plan: Plan, layers: list[Layer], most_rows: float) -> float:
    """A head that reads one of a sample's many tokens adds next to no time."""
    narrowness = max(_WIDE_OUTPUTS / sum(layer.outputs for layer in layers), 1)
    share = max(_rows(plan, layers[0]) / most_rows, _LEAST_SHARE_OF_ROWS)
    return min(_ROWS_COST_DB * narrowness, _MOST_ROWS_COST_DB) * share


class _Group:
    """Layers that share one map of their input's channels, unless `is_fixed` has settled it."""

    def __init__(
        self,
        context: PlanningContext,
        plan: Plan,
        layers: list[Layer],
        is_fixed: bool,
        share: float,
    ) -> None:
        self._plan, self._layers, self._is_fixed, self._share = plan, layers, is_fixed, share
        self._context, self._plans = context, [plan[layer] for layer in layers]
        firsts = {layer.input: layer for layer in layers}.values()
        tightness = {layer: context.tightness_of(layer) for layer in firsts if layer.reads_rows}
        self._tensors = {d: tightness.get(x, 1) for x in firsts if (d := context.input_of(x))}
        self._typical = {d: t for x, t in tightness.items() if (d := context.typical_input_of(x))}
        self._readers = [
            ReadingLayer.of(layer, d, context.gain_of(layer))
            for layer in layers
            if (d := context.typical_input_of(layer))
        ]
        self._norm = norm_before(context, plan, layers) if len(firsts) == 1 else None

    def decide(self, row_cost: float, is_open: bool) -> None:
        """Ranges by row must gain `row_cost` over static ones, if `is_open`, or over the call's."""
        context, readers, share = self._context, self._readers, self._share
        by_row = [x for x in self._layers if not self._plan[x].formats.is_static]
        if len(by_row) < len(self._layers):
            static = NoiseModel(list(self._tensors), readers, context.target.activations, share)
            chosen = self._best(static)
            if is_open and (gain := gain_db(chosen, rows := self._best(self._by_row))) >= row_cost:
                chosen, by_row = rows, self._layers
                for p in self._plans:
                    p.reason = f"its range varies: a range for each row gains {gain:.1f} dB"
        else:
            chosen = self._best(self._by_row)
            if context.dynamic is BY_CALL and context.calibration:
                calls = context.calibration.samples
                by_call = self._best(CallNoiseModel(self._tensors, readers, BY_CALL, share, calls))
                if gain_db(by_call, chosen) < row_cost:
                    chosen, by_row = by_call, []
        for layer in by_row:
            self._plan[layer].formats = context.formats(layer, BY_ROW)
            self._plan[layer].input = self._by_row.quantizer(chosen.channel_map)
        if not self._is_fixed:
            apply_map(self._plan, self._layers, chosen.channel_map, self._norm)

    @cached_property
    def _by_row(self) -> RowNoiseModel:
        return RowNoiseModel(self._typical, self._readers, BY_ROW, self._share)

    def _best(self, model: NoiseModel) -> Choice:
        if not self._is_fixed:
            return _choose(model, self._layers, self._norm)
        rescaled = self._plans[0].input_map
        return model.choice(rescaled) if rescaled else model.unchanged


def _groups(context: PlanningContext, plan: Plan) -> list[list[Layer]]:
    """Integer layers that share an input or a weight, so that each is quantized once."""
    group_of: dict[object, list[Layer]] = {}
    for layer in context.layers:
        if not plan[layer].formats.is_integer:
            continue
        keys = (layer.input, layer.value)
        group = list(dict.fromkeys([*(x for key in keys for x in group_of.get(key, ())), layer]))
        for member in group:
            group_of[member.input] = group_of[member.value] = group
    groups = {id(group): group for group in group_of.values()}.values()
    return [g for g in groups if len({(x.inputs, x.channel_axis) for x in g}) == 1]


def _choose(model: NoiseModel, layers: list[Layer], norm: Norm | None) -> Choice:
    has_conv = not all(layer.reads_rows for layer in layers)
    free_scale, free_shift = norm is not None and norm.skips == (), norm and norm.skips is not None
    mul_cost = 0.0 if free_scale else _MUL_BEFORE_CONV_COST_DB if has_conv else _MUL_COST_DB
    plain = model.unchanged
    options = [(0.0, plain), (mul_cost, model.best())]
    # Padding is zero in the rescaled tensor, and a stacked weight has no bias to undo a shift.
    if not has_conv and all(layer.has_output_channels for layer in layers):
        options.append((mul_cost + (0.0 if free_shift else _SUB_COST_DB), model.best(shift=True)))
    return max(options, key=lambda option: gain_db(plain, option[1]) - option[0])[1]
