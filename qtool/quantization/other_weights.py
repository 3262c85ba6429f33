"""The weights that belong to no layer, such as embedding tables. They are only stored in 8 bits."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.graph.layers import Layer, Weight
from qtool.quantization.algorithms.rounding import round_to_nearest, weight_scales
from qtool.quantization.context import PlanningContext
from qtool.quantization.formats import LayerFormats
from qtool.quantization.plan import ChannelMap, Plan, WeightPlan
from qtool.quantization.selection import UNSAFE_WEIGHTS, is_safe_to_square
from qtool.signature import Array

# Smaller tables, as for positions, add their error to every token and save next to nothing.
_LEAST_SHARE_OF_WEIGHTS = 0.02
_LEAST_WIDTH = 8  # each output's scale takes four bytes
_LEAST_WEIGHTS = 256  # and the nodes that scale them a few hundred
_UNEVEN_COLUMNS = 2.0


def why_float(context: PlanningContext, excluded: Mapping[ir.Node, str]) -> dict[Weight, str]:
    """For each weight the reason, or nothing if it can be stored in 8 bits."""
    constants = context.model.graph.initializers.values()
    total = sum(value.const_value.size for value in constants if value.const_value is not None)
    return {
        weight: excluded.get(weight.node) or _why_float(context, weight, total)
        for weight in context.other_weights
    }


def plan_other_weights(context: PlanningContext, plan: Plan, reasons: Mapping[Weight, str]) -> None:
    """Runs after the layers have their weights, which a tied table shares."""
    done: dict[object, WeightPlan] = {}
    for weight, reason in reasons.items():
        planned = WeightPlan(weight.node.op_type, LayerFormats(), reason, weight.tensor.size)
        if not reason:
            if (key := (weight.value, weight.axes, weight.operator.looks_up)) not in done:
                done[key] = _quantized(context, plan, weight, planned)
            planned = replace(done[key], op_type=planned.op_type)
        plan.weights[weight.slot] = planned


def _why_float(context: PlanningContext, weight: Weight, total: int) -> str:
    if context.target.other_weights.is_float:
        return f"the {context.options.target} target takes int8 weights in layers only"
    least = _LEAST_SHARE_OF_WEIGHTS * total if is_table(weight) else _LEAST_WEIGHTS
    if weight.tensor.size < max(least, _LEAST_WIDTH * weight.outputs):
        return f"{'a small table' if is_table(weight) else 'few weights'}: int8 would save little"
    is_usable = is_safe_to_square(weight.tensor.numpy())
    return "" if is_usable else UNSAFE_WEIGHTS


def is_table(weight: Weight) -> bool:
    return weight.operator.looks_up and len(weight.axes) == 2


def _quantized(
    context: PlanningContext, plan: Plan, weight: Weight, planned: WeightPlan
) -> WeightPlan:
    stored, rows = context.target.other_weights, weight.filters()
    planned.formats = LayerFormats(stored)
    if not is_table(weight):
        reason = f"ONNX has no integer form of this {weight.node.op_type}"
        weights = round_to_nearest(rows, weight_scales(rows, stored), stored)
        return replace(planned, reason=reason, weights=weights)
    planned.reason = "an embedding table"
    for layer in context.layers:
        tied = plan[layer]
        if tied.weights and tied.output_map is None and _has_filters(layer, rows):
            reason = f"{planned.reason}, stored once with {layer.name}"
            return replace(planned, reason=reason, weights=tied.weights, input_map=tied.input_map)
    # Frequent tokens tend to have a few huge columns, which a scale for each column evens out.
    peaks = np.maximum(rows.max((0, 1, 3)), -rows.min((0, 1, 3)))
    usual = float(np.median(peaks))
    if peaks.max() > _UNEVEN_COLUMNS * usual > 0:
        planned.input_map = ChannelMap.near(np.sqrt(usual / np.maximum(peaks, usual / 16)))
        rows = rows * planned.input_map.scale[:, None]
    planned.weights = round_to_nearest(rows, weight_scales(rows, stored), stored)
    return planned


def _has_filters(layer: Layer, filters: Array) -> bool:
    """By value, since exporters often write a tied table twice."""
    fits = layer.reads_rows and layer.has_output_channels and layer.filter_shape == filters.shape
    return fits and np.array_equal(layer.filters(), filters)
