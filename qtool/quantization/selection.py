"""The first decision for each layer: whether it can be quantized, and whether the user wants it."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.errors import QtoolError, suggestion
from qtool.graph.layers import Layer, Slot
from qtool.graph.lengths import length_deciders
from qtool.graph.operators import operator_of
from qtool.graph.query import is_constant, is_op, producer
from qtool.quantization.context import PlanningContext
from qtool.quantization.formats import LayerFormats, Treatment
from qtool.quantization.plan import Plan, WeightPlan
from qtool.signature import Array

Overrides = Mapping[str, tuple[Treatment, str]]
"""Treatments, with their reasons, that a saved plan imposes on layers."""

_LEAST_REPORTED_WEIGHTS = 256
_BOTH_COMPUTED = "both factors are computed at run time"
_WITH_ANGLES = ("GroupQueryAttention",)  # its constants are no weights
UNSAFE_WEIGHTS = "its weights hold an infinity or NaN, or exceed 1e15"
_UNSEEN = "calibration did not see its input"


def left_out(context: PlanningContext) -> dict[ir.Node, str]:
    """The nodes that stay float whatever a search or a saved plan asks, with the reason."""
    nodes, options = list(context.model.graph.all_nodes()), context.options
    # Nodes without weights follow the layers around them.
    weighted = [*context.layer_at, *(weight.node for weight in context.other_weights)]
    deciders = length_deciders(context.model)
    reasons = {
        node: "it decides an output's length, which a small error could change"
        for node in weighted
        if node in deciders and not _is_named(node, options.include)
    }
    if options.include:
        included = {n for pattern in options.include for n in _matches(pattern, nodes, "--include")}
        reasons |= {node: "not named by --include" for node in weighted if node not in included}
    for pattern in options.exclude:
        reasons |= dict.fromkeys(_matches(pattern, nodes, "--exclude"), f"--exclude {pattern}")
    return reasons


def select_layers(context: PlanningContext, plan: Plan, excluded: Mapping[ir.Node, str]) -> None:
    """Each goes as far into integers as it can. The search may then take it back."""
    for layer in context.layers:
        formats, reason = _first_formats(context, layer, excluded)
        size, macs = layer.tensor.size, layer_macs(context, layer)
        plan.weights[layer.slot] = WeightPlan(layer.node.op_type, formats, reason, size, macs)
    plan.weights |= unsupported_weights(context)


def unsupported_weights(context: PlanningContext) -> dict[Slot, WeightPlan]:
    known = {*context.layer_at, *(weight.node for weight in context.other_weights)}
    nodes = (node for node in context.model.graph.all_nodes() if node not in known)
    return {Slot(str(node.name), 0): found for node in nodes if (found := _unsupported(node))}


def _is_named(node: ir.Node, patterns: Iterable[str]) -> bool:
    """By its own name, and not just by its operator type."""
    return any(node.name == x or fnmatchcase(str(node.name), x) for x in patterns)


def _matches(pattern: str, nodes: list[ir.Node], flag: str) -> list[ir.Node]:
    def names(node: ir.Node) -> Iterable[str]:
        return str(node.name), node.meta.get("original_op_type", node.op_type)

    found = [n for n in nodes if any(x == pattern or fnmatchcase(x, pattern) for x in names(n))]
    if not found:
        known = (name for node in nodes for name in names(node))
        raise QtoolError(
            f"{flag} {pattern!r} matches no node name and no operator type."
            f"{suggestion(pattern, known)} `qtool inspect` lists the layers."
        )
    return found


def _first_formats(
    context: PlanningContext, layer: Layer, excluded: Mapping[ir.Node, str]
) -> tuple[LayerFormats, str]:
    if layer.node in excluded:
        return LayerFormats(), excluded[layer.node]
    if not has_safe_weights(layer):
        return LayerFormats(), UNSAFE_WEIGHTS
    weight_only, dynamic = context.formats(layer), context.formats(layer, context.dynamic)
    if not context.allows(layer, context.target.activations):
        return weight_only, f"ONNX has no integer {layer.node.op_type}"
    can_be_dynamic = context.allows(layer, context.dynamic)
    if context.calibration is None or str(layer.input.name) not in context.calibration.tensors:
        is_dynamic = can_be_dynamic and context.options.activations != "static"
        reason = _UNSEEN if context.calibration else "no calibration data"
        return dynamic if is_dynamic else weight_only, reason
    if context.distribution(layer.input) is None:
        return weight_only, "its input held an infinity or NaN"
    if can_be_dynamic and context.options.activations == "dynamic":
        return dynamic, "--activations dynamic"
    return context.formats(layer, context.target.activations), "calibrated ranges"


def layer_macs(context: PlanningContext, layer: Layer) -> int:
    """From the calibration where there is one, else from the declared shapes."""
    counted, channels = layer.input, layer.inputs
    if not (layer.reads_rows or layer.operator.scatters):
        counted, channels = after_clamp(layer.output), layer.outputs
    weights = layer.tensor.size
    if not layer.has_output_channels:  # each row meets one matrix of the stack
        weights = layer.inputs * layer.tensor.shape.numpy()[layer.output_axis]
    if context.calibration is not None:
        statistics = context.calibration.tensors.get(str(counted.name))
        elements = statistics.elements if statistics else 0
        return weights * elements // (channels * context.calibration.samples)
    if counted.shape is None:
        return weights
    sizes = [size if isinstance(size, int) else 1 for size in counted.shape]
    return weights * max(1, int(np.prod(sizes, dtype=float)) // channels)


def _unsupported(node: ir.Node) -> WeightPlan | None:
    """A weighted operator that is no `Layer`."""
    tensors = [
        value.const_value for value in node.inputs if value and value.const_value is not None
    ]
    weights = [t for t in tensors if len(t.shape) >= 2 and t.dtype.is_floating_point()]
    count = sum(tensor.size for tensor in weights)
    if node.op_type in _WITH_ANGLES:
        reason, count = _BOTH_COMPUTED, 0
    elif node.domain and count >= _LEAST_REPORTED_WEIGHTS:
        reason = f"a custom operator of the domain {node.domain}"
    elif is_op(node, "Attention"):
        reason = _BOTH_COMPUTED
    elif operator_of(node).macs:
        if operator_of(node).is_integer or producer(node.inputs[1], "DequantizeLinear"):
            return None  # it came quantized
        if not any(map(is_constant, node.inputs[:2])):
            reason = _BOTH_COMPUTED
        elif any(tensor.dtype != ir.DataType.FLOAT for tensor in tensors):
            reason = "its weights are not floats"
        else:
            reason = "its weights or bias have a form that integer operators do not take"
    else:
        return None
    return WeightPlan(node.op_type, LayerFormats(), reason, count)


def has_safe_weights(layer: Layer) -> bool:
    bias = layer.bias()
    return all(map(is_safe_to_square, [layer.tensor.numpy(), *([] if bias is None else [bias])]))


def is_safe_to_square(weights: Array) -> bool:
    """Whether squares and sums of these stay finite in float32."""
    return bool(weights.min() > -1e15 and weights.max() < 1e15)
