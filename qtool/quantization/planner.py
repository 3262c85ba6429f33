"""Making a plan: the algorithms, in order."""

from collections import Counter

import numpy as np

from qtool import progress
from qtool.errors import QtoolError
from qtool.graph.layers import Layer
from qtool.quantization.algorithms import rounding
from qtool.quantization.algorithms.byte_inputs import use_byte_inputs
from qtool.quantization.algorithms.equalisation import equalise
from qtool.quantization.algorithms.smoothing import smooth
from qtool.quantization.context import Context
from qtool.quantization.interface import plan_interface
from qtool.quantization.placement import Placement
from qtool.quantization.plan import LayerPlan, Plan, Treatment, Weights
from qtool.quantization.rows import zero_point_by_origin
from qtool.quantization.selection import Overrides, left_out, select_layers
from qtool.quantization.tables import plan_tables
from qtool.signature import Array


def check_options(context: Context) -> None:
    """Refuse what cannot work, before any slow step."""
    options, target = context.options, context.target
    for flag, is_set in (
        ("--format qoperator", options.format == "qoperator"),
        ("--activations dynamic", options.activations == "dynamic"),
    ):
        if is_set and not target.integer_operators:
            raise QtoolError(
                f"The {target.name} target lacks the operators that {flag} needs. Leave it out."
            )
    left_out(context)


def make_plan(
    context: Context,
    overrides: Overrides | None = None,
    *,
    weight_share: float = 1.0,
    with_weights: bool = True,
) -> Plan:
    """`weight_share` is the part of the weights' noise that later steps are expected to leave."""
    overrides, excluded, plan = overrides or {}, left_out(context), Plan()
    select_layers(context, plan, excluded, overrides)
    if context.calibration is not None:
        use_byte_inputs(context, plan)
        _rescale(context, plan, overrides, weight_share)
        Placement(context, plan, excluded).place()
    _keep_ranges_within_rows(context, plan)
    plan_interface(context, plan)
    if with_weights:
        shared: dict[object, Weights] = {}
        with progress.task("Quantizing weights", len(context.layers)) as advance:
            for layer in context.layers:
                if plan.layers[layer.name].treatment is not Treatment.FLOAT:
                    _quantize_parameters(context, layer, plan.layers[layer.name], shared)
                advance(1)
    plan_tables(context, plan, excluded, overrides)
    order = {node.name: index for index, node in enumerate(context.model.graph.all_nodes())}
    plan.layers = dict(sorted(plan.layers.items(), key=lambda item: order[item[0]]))
    return plan


def _keep_ranges_within_rows(context: Context, plan: Plan) -> None:
    """For the dynamic layers whose zero point no statistics have chosen."""
    if context.options.activations == "dynamic":
        return
    for layer in context.layers:
        layer_plan = plan.layers[layer.name]
        if layer_plan.treatment is Treatment.DYNAMIC and layer_plan.row_zero_point is None:
            layer_plan.row_zero_point = zero_point_by_origin(layer.input)


def _rescale(context: Context, plan: Plan, overrides: Overrides, weight_share: float) -> None:
    options = context.options
    uses = Counter(layer.node.inputs[1] for layer in context.layers)
    rescalable = {
        node: layer
        for node, layer in context.layer_at.items()
        if plan.layers[layer.name].treatment is not Treatment.FLOAT
        and uses[layer.node.inputs[1]] == 1
        and not layer.is_stacked
    }
    # One scale for all of a layer's weights could not absorb its outputs' scales.
    if options.rescale and options.per_channel:
        equalise(context, plan, rescalable, weight_share)
    frozen = set(plan.byte_inputs)
    if options.input_type != "float":
        frozen.update(x.name for x in context.layers if x.input in context.model.graph.inputs)
    smooth(context, plan, frozen, {*overrides, *frozen}, weight_share)


def scales_for(
    context: Context, layer: Layer, layer_plan: LayerPlan, filters: Array, bias: Array | None
) -> Array:
    scale = rounding.weight_scales(
        filters,
        pair_safe=context.target.pair_safe and layer_plan.treatment.is_integer,
        # Fused kernels take one scale for a stack of matrices.
        per_channel=context.options.per_channel and not layer.is_stacked,
        bias_in_steps=None
        if bias is None or not layer_plan.input
        else bias / layer_plan.input.scale,
    )
    if layer.op_type == "ConvTranspose" and scale.ndim:  # its groups share the weight's axis 1
        scale = np.tile(scale.reshape(len(filters), -1).max(0), len(filters))
    return scale


def _quantize_parameters(
    context: Context, layer: Layer, layer_plan: LayerPlan, shared: dict[object, Weights]
) -> None:
    filters, bias = rounding.mapped_parameters(layer, layer_plan)
    scale = scales_for(context, layer, layer_plan, filters, bias)
    key = (layer.node.inputs[1], layer.output_axis, filters.shape, scale.tobytes())
    maps = (layer_plan.input_map, layer_plan.output_map)
    if (key, maps) not in shared:
        shared[key, maps] = rounding.round_to_nearest(filters, scale)
    layer_plan.weights, layer_plan.bias = shared[key, maps], bias
    source = context.typical_input_of(layer)
    # A ConvTranspose's outputs each see only some taps, and a stack has no bias.
    is_correctable = layer.op_type != "ConvTranspose" and not layer.is_stacked
    if context.options.bias_correction and source is not None and is_correctable:
        mean = source.held_by(layer_plan.input_map).mean
        layer_plan.bias = rounding.corrected_bias(filters, bias, layer_plan.weights, mean)
