"""Where each node of a file runs on Qualcomm's NPU, judged from the file's own content."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from qtool.errors import some_of
from qtool.evaluation.results import NpuFallback, NpuPlacement
from qtool.graph.npu.rules import LEAST_MULTIPLIER, crashes_at_16_bits
from qtool.graph.npu.static_shapes import fix_shapes
from qtool.graph.npu.support import operands_of, results_of, why_not_on_npu
from qtool.graph.operators import Role, operator_of
from qtool.graph.passes.flatten import flatten
from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    is_constant,
    is_static,
    operand,
    scalar,
    size_of,
    sizes_of,
    sole_consumer,
)
from qtool.graph.roles import UNBOUNDED, clamp_bounds, role_of
from qtool.quantization.plan import Quantizer
from qtool.signature import Array

_REFUSED = "Qualcomm's library refused it"


def placement(file_model: ir.Model, refused: Collection[str] | None = None) -> NpuPlacement:
    """`refused` are the nodes that Qualcomm's library left to the CPU, if it was asked."""
    model = file_model.clone()
    flatten(model)
    for node in filter(_is_conversion, model.graph):
        node.domain = ""  # ONNX infers types and shapes only for its own
    fix_shapes(model, {})
    nodes = [node for node in model.graph if not _is_conversion(node)]
    reasons = {node: why_not_on_npu(node) or _why_not_on_codes(node) for node in nodes}
    if refused is not None:
        reasons |= {node: reasons[node] or _REFUSED for node in nodes if node.name in refused}
    off = [node for node in nodes if reasons[node]]
    rest = [node for node in nodes if not reasons[node]]
    codes = [node.outputs[0] for node in model.graph if node.op_type == "QuantizeLinear"]
    sizes = [(v.dtype.bitwidth, size_of(v)) for v in codes if v.dtype and is_static(v)]
    work = sum(map(_macs, nodes))
    return NpuPlacement(
        nodes=len(nodes),
        node_fraction=len(rest) / max(len(nodes), 1),
        mac_fraction=sum(map(_macs, rest)) / work if work else float(not off),
        eight_bit_fraction=sum(n for bits, n in sizes if bits == 8)
        / max(sum(n for _, n in sizes), 1),
        fallbacks=[
            NpuFallback(name=str(n.name), op_type=n.op_type, reason=reasons[n]) for n in off
        ],
        in_float16=[str(n.name) for n in rest if operands_of(n) and not _is_on_codes(n)],
        narrowed=[str(n.name) for n in rest if _is_on_codes(n) and _is_narrowed(n)],
        source="rules" if refused is None else "library",
    )


def placement_warnings(found: NpuPlacement) -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for fallback in found.fallbacks:
        by_reason.setdefault(fallback.reason, []).append(fallback.name)
    for reason, names in by_reason.items():
        yield f"{some_of(names)} cannot run on the NPU: {reason}."
    if found.narrowed:
        yield narrowing_sentence(found)


def narrowing_sentence(found: NpuPlacement) -> str:
    return (
        f"The NPU rounds the second factor of {some_of(found.narrowed)} to 8 bits, and a CPU "
        "does not. So only --engine qnn measures this file as it runs there."
    )


def _is_conversion(node: ir.Node) -> bool:
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")


def _dequantizers(node: ir.Node) -> dict[int, ir.Node]:
    makers = {index: value.producer() for index, value in operands_of(node).items()}
    return {index: x for index, x in makers.items() if x and x.op_type == "DequantizeLinear"}


def _quantizers(node: ir.Node) -> list[ir.Node | None]:
    """For each result. A clamp may lie between."""
    readers = [
        sole_consumer(value)
        for value in results_of(node)
        if value.uses() or value.is_graph_output()
    ]
    readers = [
        sole_consumer(n.outputs[0]) if n and role_of(n) is Role.CLAMP else n for n in readers
    ]
    return [n if n and n.op_type == "QuantizeLinear" else None for n in readers]


def _is_on_codes(node: ir.Node) -> bool:
    if role_of(node) is Role.CLAMP and (maker := node.inputs[0] and node.inputs[0].producer()):
        node = node if _is_conversion(maker) else maker
    rule, made = operator_of(node).npu, _dequantizers(node)
    floats = (index for index in operands_of(node) if not (rule and index == rule.bias))
    return bool(made) and all(index in made for index in floats) and all(_quantizers(node))


def _bits(value: ir.Value | None) -> int:
    return value.dtype.bitwidth if value and value.dtype else 0


def _is_narrowed(node: ir.Node) -> bool:
    second = _dequantizers(node).get(1) if node.op_type == "MatMul" else None
    return (
        second is not None and _bits(second.inputs[0]) == 16 and not is_constant(second.inputs[0])
    )


def _why_not_on_codes(node: ir.Node) -> str:
    operator, made = operator_of(node), _dequantizers(node)
    rule = operator.npu
    assert rule is not None
    for index, conversion in made.items():
        scale, is_weight = constant(conversion.inputs[1]), is_constant(conversion.inputs[0])
        if scale is None or attribute(conversion, "block_size", 0):
            return "its scales are computed, or lie in blocks"
        if scale.size > 1 and not (is_weight and index and operator.is_layer):
            return "the NPU takes a scale for each channel only in a layer's weights"
    if not (made and _is_on_codes(node)):
        return ""
    widths = {_bits(x.inputs[0]) for i, x in made.items() if i not in (rule.narrow, rule.bias)}
    widths |= {_bits(x.outputs[0]) for x in filter(None, _quantizers(node))}
    if len(widths) > 1:
        return "its inputs and its result differ in width"
    if not widths.issubset(rule.bits):
        return f"the NPU has no exact {node.op_type} on {min(widths)}-bit codes"
    if widths == {16} and crashes_at_16_bits(node) and size_of(operand(made[1], 1)) > 1:
        return "Qualcomm's compiler crashes on a 16-bit depthwise Conv of one tap that is so wide"
    if operator.is_layer and 1 in made and _least_multiplier(node) < LEAST_MULTIPLIER:
        return "a channel's scale is so small that the NPU computes it wrongly"
    if node.op_type == "Clip" and not _is_clipped_anyway(node):
        return "Qualcomm's compiler may drop a Clip that its quantizer does not repeat"
    second = made.get(-1 if rule.narrow is None else rule.narrow)
    if second and _bits(second.inputs[0]) > 8 and not _is_narrowed(node):
        return "the NPU takes only 8 bits for its second input"
    return ""


def _steps(conversion: ir.Node | None) -> Array:
    scale = constant(conversion.inputs[1]) if conversion else None
    return np.ones(1) if scale is None else np.ravel(scale).astype(float)


def _least_multiplier(layer: ir.Node) -> float:
    made, result = _dequantizers(layer), _quantizers(layer)[0]
    return float(_steps(made[0])[0] * _steps(made[1]).min() / _steps(result)[0])


def _is_clipped_anyway(clip: ir.Node) -> bool:
    (rounding,) = _quantizers(clip)
    assert rounding is not None
    dtype = (rounding.outputs[0].dtype or ir.DataType.UINT8).numpy().name
    quantizer = Quantizer(
        float(_steps(rounding)[0]), int(scalar(input_at(rounding, 2)) or 0), dtype
    )
    return quantizer.clamps_to(*clamp_bounds(clip) or UNBOUNDED)


def _macs(node: ir.Node) -> int:
    operator = operator_of(node)
    if operator.macs is None:
        return 0
    values = node.inputs[0], node.inputs[operator.second_factor], node.outputs[0]
    return operator.macs(node, *map(sizes_of, values)) if all(map(is_static, values)) else 0
