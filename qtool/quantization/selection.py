"""The first decision for each layer: whether it can be quantized, and whether the user wants it."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.errors import QtoolError, suggestion
from qtool.graph.layers import Layer
from qtool.graph.lengths import length_deciders
from qtool.graph.query import is_constant, is_op
from qtool.quantization.context import Context
from qtool.quantization.plan import LayerPlan, Plan, Treatment
from qtool.signature import Array

Overrides = Mapping[str, tuple[Treatment, str]]
"""Treatments, with their reasons, that a budget search or a saved plan imposes on layers."""

_LEAST_REPORTED_WEIGHTS = 256
_BOTH_COMPUTED = "both factors are computed at run time"


def left_out(context: Context) -> dict[ir.Node, str]:
    """The nodes that stay float whatever a search or a saved plan asks, with the reason."""
    nodes, options = list(context.model.graph.all_nodes()), context.options
    # Nodes without weights follow the layers around them.
    weighted = [n for n in nodes if n in context.layer_at or is_op(n, "Gather")]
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


def select_layers(
    context: Context, plan: Plan, excluded: Mapping[ir.Node, str], overrides: Overrides
) -> None:
    for node in context.model.graph.all_nodes():
        layer = context.layer_at.get(node)
        if layer is not None and layer.node is node:
            treatment, reason = _treatment(context, layer, excluded, overrides)
            plan.layers[layer.name] = LayerPlan(
                layer.name,
                node.op_type,
                treatment,
                reason,
                layer.weight.size,
                _macs(context, layer),
            )
        elif layer is None and (unsupported := _unsupported(node)):
            plan.layers[unsupported.name] = unsupported


def can_be_dynamic(context: Context, layer: Layer) -> bool:
    return context.target.integer_operators and not layer.is_conv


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


def _treatment(
    context: Context, layer: Layer, excluded: Mapping[ir.Node, str], overrides: Overrides
) -> tuple[Treatment, str]:
    if layer.node in excluded:
        return Treatment.FLOAT, excluded[layer.node]
    bias = layer.bias()
    if not all(map(is_tame, [layer.weight.numpy(), *([] if bias is None else [bias])])):
        return Treatment.FLOAT, "its weights hold an infinity or NaN, or exceed 1e15"
    wanted, reason = overrides.get(layer.name, (None, ""))
    if wanted is not None and not wanted.is_integer:
        return wanted, reason
    if layer.op_type not in context.target.static_ops:
        return Treatment.WEIGHT_ONLY, f"ONNX has no integer {layer.op_type}"
    if context.calibration is None:
        if can_be_dynamic(context, layer):
            return Treatment.DYNAMIC, "no calibration data"
        return Treatment.WEIGHT_ONLY, "no calibration data"
    if str(layer.input.name) not in context.calibration.tensors:
        if layer.node.graph is context.model.graph or _is_in_branch_or_loop(context, layer):
            is_dynamic = can_be_dynamic(context, layer) and context.options.activations != "static"
            treatment = Treatment.DYNAMIC if is_dynamic else Treatment.WEIGHT_ONLY
            return treatment, "no calibration sample reached it"
        return Treatment.WEIGHT_ONLY, "only If and Loop bodies can be calibrated"
    if context.distribution(layer.input) is None:
        return Treatment.WEIGHT_ONLY, "its input held an infinity or NaN"
    if can_be_dynamic(context, layer):
        if wanted is Treatment.DYNAMIC:
            return wanted, reason
        if wanted is None and context.options.activations == "dynamic":
            return Treatment.DYNAMIC, "--activations dynamic"
    return Treatment.STATIC, reason or "calibrated ranges"


def _is_in_branch_or_loop(context: Context, layer: Layer) -> bool:
    owners = (node for node in context.model.graph.all_nodes() if is_op(node, "If", "Loop"))
    return any(a.value is layer.node.graph for node in owners for a in node.attributes.values())


def _macs(context: Context, layer: Layer) -> int:
    """From the calibration where there is one, else from the declared shapes."""
    counted = after_clamp(layer.output) if layer.op_type == "Conv" else layer.input
    channels = layer.outputs if layer.op_type == "Conv" else layer.inputs
    weights = layer.weight.size
    if layer.is_stacked:
        weights = layer.inputs * layer.weight.shape.numpy()[-1]
    if context.calibration is not None:
        statistics = context.calibration.tensors.get(str(counted.name))
        elements = statistics.elements if statistics else 0
        return weights * elements // (channels * context.calibration.samples)
    if counted.shape is None:
        return weights
    sizes = [size if isinstance(size, int) else 1 for size in counted.shape]
    return weights * max(1, int(np.prod(sizes, dtype=float)) // channels)


def _unsupported(node: ir.Node) -> LayerPlan | None:
    """A weighted operator that is no `Layer`."""
    tensors = [
        value.const_value for value in node.inputs if value and value.const_value is not None
    ]
    weights = [t for t in tensors if len(t.shape) >= 2 and t.dtype.is_floating_point()]
    count = sum(tensor.size for tensor in weights)
    if node.domain and count >= _LEAST_REPORTED_WEIGHTS:
        reason = f"a custom operator of the domain {node.domain}"
    elif is_op(node, "LSTM", "GRU", "RNN"):
        reason = f"ONNX has no integer {node.op_type}"
    elif is_op(node, "Attention"):
        reason = _BOTH_COMPUTED
    elif is_op(node, "Einsum") and count:
        reason = "ONNX has no integer Einsum; export it as a MatMul"
    elif is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        if not any(map(is_constant, node.inputs[:2])):
            reason = _BOTH_COMPUTED
        elif any(tensor.dtype != ir.DataType.FLOAT for tensor in tensors):
            reason = "its weights are not float32 or float16"
        else:
            reason = "its weights or bias have a form that integer operators do not take"
    else:
        return None
    return LayerPlan(str(node.name), node.op_type, Treatment.FLOAT, reason, count)


def is_tame(weights: Array) -> bool:
    """Whether squares and sums of these stay finite in float32."""
    return bool(weights.min() > -1e15 and weights.max() < 1e15)
