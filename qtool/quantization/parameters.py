"""The weights and biases of a plan's layers, once their ranges are settled."""

import numpy as np

from qtool import progress
from qtool.graph.layers import Layer
from qtool.quantization.algorithms import compensation, rounding
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.quantization.plan import Plan, QuantizedWeights, WeightPlan
from qtool.signature import Array

_Rounded = dict[object, list[tuple[QuantizedWeights, Array]]]
"""By weight: each set of codes made of it, with its scales before any map of the outputs."""


def quantize_parameters(context: PlanningContext, effects: Effects, plan: Plan) -> None:
    shared: _Rounded = {}
    with progress.task("Quantizing weights", len(context.layers)) as advance:
        for layer in context.layers:
            if not plan[layer].formats.weights.is_float:
                _quantize(context, layer, plan[layer], effects.taps(layer), shared)
            advance(1)


def scales_for(
    context: PlanningContext, layer: Layer, planned: WeightPlan, filters: Array, bias: Array | None
) -> Array:
    formats, bias_in_steps = planned.formats, None
    if bias is not None and formats.is_static and planned.input:
        bias_in_steps = bias / planned.input.scale
    scale = rounding.weight_scales(
        filters, formats.weights, formats.input, bias_in_steps, context.trained_codes(layer)
    )
    scale = np.asarray(np.maximum(scale, planned.least_scale))
    if layer.output_axis and scale.ndim:  # groups lie along axis 0, and so share the scales
        scale = np.tile(scale.reshape(len(filters), -1).max(0), len(filters))
    return scale


def _quantize(
    context: PlanningContext,
    layer: Layer,
    layer_plan: WeightPlan,
    taps: Array | None,
    shared: _Rounded,
) -> None:
    filters, bias = rounding.mapped_parameters(layer, layer_plan)
    scale = scales_for(context, layer, layer_plan, filters, bias)
    # A map of the outputs changes only their scales, so a shared weight keeps one set of codes.
    unmapped = scale * (layer_plan.output_map.scale if layer_plan.output_map and scale.ndim else 1)
    key = layer.value, layer.axes, filters.shape, layer_plan.input_map, scale.shape
    earlier = shared.setdefault(key, [])
    weights = next((w for w, its in earlier if np.allclose(its, unmapped, 1e-5, 0)), None)
    if weights is None:
        weights = rounding.round_to_nearest(filters, scale, layer_plan.formats.weights)
        if taps is not None:
            weights = compensation.round_kernels(filters, weights, taps, layer_plan.formats.weights)
        earlier.append((weights, unmapped))
    elif not np.array_equal(weights.scale, scale):
        weights = QuantizedWeights(weights.codes, scale)
    layer_plan.weights, layer_plan.bias = weights, bias
    source = context.typical_input_of(layer)
    if context.options.bias_correction and source is not None and layer.takes_correction:
        mean = source.rescaled_by(layer_plan.input_map).mean
        layer_plan.bias = rounding.corrected_bias(filters, bias, layer_plan.weights, mean)
