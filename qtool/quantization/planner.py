"""Making a plan: the algorithms, in order."""

import numpy as np

from qtool import progress
from qtool.errors import QtoolError
from qtool.graph.layers import Layer
from qtool.quantization.algorithms import rounding
from qtool.quantization.algorithms.byte_inputs import use_byte_inputs
from qtool.quantization.algorithms.equalisation import equalise
from qtool.quantization.algorithms.smoothing import smooth
from qtool.quantization.context import PlanningContext
from qtool.quantization.interface import plan_interface
from qtool.quantization.other_weights import plan_other_weights
from qtool.quantization.placement import RangePlacer
from qtool.quantization.plan import Plan, QuantizedWeights, TensorPlan, WeightPlan
from qtool.quantization.rows import quantizer_by_origin
from qtool.quantization.selection import Overrides, left_out, select_layers
from qtool.signature import Array

_Rounded = dict[object, list[tuple[QuantizedWeights, Array]]]
"""By weight: each set of codes made of it, with its scales before any map of the outputs."""


def check_options(context: PlanningContext) -> None:
    """Refuse what cannot work, before any slow step."""
    options, target = context.options, context.target
    for flag, is_set in (
        ("--format qoperator", options.format == "qoperator"),
        ("--activations dynamic", options.activations == "dynamic"),
    ):
        if is_set and not target.integer_operators:
            raise QtoolError(
                f"The {options.target} target lacks the operators that {flag} needs. Leave it out."
            )
    left_out(context)


def make_plan(
    context: PlanningContext,
    overrides: Overrides | None = None,
    *,
    weight_share: float = 1.0,
    with_weights: bool = True,
) -> Plan:
    """`weight_share` is the part of the weights' noise that later steps are expected to leave."""
    overrides, excluded, plan = overrides or {}, left_out(context), Plan()
    select_layers(context, plan, excluded, overrides)
    for name, quantizer in context.trained_quantizers.items():
        plan.tensors[name] = TensorPlan(quantizer, is_result=True)
    if context.calibration is not None:
        use_byte_inputs(context, plan)
        _rescale(context, plan, overrides, weight_share)
        RangePlacer(context, plan, excluded).place()
    for layer in context.layers:
        planned = plan[layer]
        if planned.formats.is_by_row and planned.input is None:  # no statistics have chosen one
            planned.input = quantizer_by_origin(layer.input, planned.formats.input)
    plan_interface(context, plan)
    if with_weights:
        shared: _Rounded = {}
        with progress.task("Quantizing weights", len(context.layers)) as advance:
            for layer in context.layers:
                if not plan[layer].formats.weights.is_float:
                    _quantize_parameters(context, layer, plan[layer], shared)
                advance(1)
    plan_other_weights(context, plan, excluded, overrides)
    order = {node.name: index for index, node in enumerate(context.model.graph.all_nodes())}
    plan.weights = dict(sorted(plan.weights.items(), key=lambda item: order[item[0].node]))
    return plan


def _rescale(
    context: PlanningContext, plan: Plan, overrides: Overrides, weight_share: float
) -> None:
    options = context.options
    trained = {
        layer.name
        for layer in context.layers
        if context.trained_codes(layer) is not None or layer.input.name in plan.tensors
    }
    rescalable = {
        node: layer
        for node, layer in context.layer_at.items()
        if not plan[layer].formats.weights.is_float
        and context.readers_of[layer.value] == 1
        and layer.has_output_channels
        and layer.name not in trained
    }
    # One scale for all of a layer's weights could not absorb its outputs' scales.
    if options.rescale and options.per_channel:
        equalise(context, plan, rescalable, weight_share)
    frozen = {*plan.byte_inputs, *trained}
    if options.input_type != "float":
        frozen.update(x.name for x in context.layers if x.input in context.model.graph.inputs)
    smooth(context, plan, frozen, {*overrides, *frozen}, weight_share)


def scales_for(
    context: PlanningContext, layer: Layer, planned: WeightPlan, filters: Array, bias: Array | None
) -> Array:
    formats, bias_in_steps = planned.formats, None
    if bias is not None and formats.is_static and planned.input:
        bias_in_steps = bias / planned.input.scale
    scale = rounding.weight_scales(
        filters, formats.weights, formats.input, bias_in_steps, context.trained_codes(layer)
    )
    if layer.output_axis and scale.ndim:  # groups lie along axis 0, and so share the scales
        scale = np.tile(scale.reshape(len(filters), -1).max(0), len(filters))
    return scale


def _quantize_parameters(
    context: PlanningContext,
    layer: Layer,
    layer_plan: WeightPlan,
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
        earlier.append((weights, unmapped))
    elif not np.array_equal(weights.scale, scale):
        weights = QuantizedWeights(weights.codes, scale)
    layer_plan.weights, layer_plan.bias = weights, bias
    source = context.typical_input_of(layer)
    if context.options.bias_correction and source is not None and layer.takes_correction:
        mean = source.rescaled_by(layer_plan.input_map).mean
        layer_plan.bias = rounding.corrected_bias(filters, bias, layer_plan.weights, mean)
