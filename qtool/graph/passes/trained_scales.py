"""Take in the QuantizeLinear and DequantizeLinear pairs that training, or another tool, left.

A pair on an activation becomes a Clip to its range, and one on a layer's weights becomes the floats
that it stands for. Their grids are remembered, so that the planner writes the same ones again.
Any other quantized form stays as it is.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import Weight
from qtool.graph.operators import operator_of
from qtool.graph.query import attribute, constant, input_at, is_op, operand, producer
from qtool.graph.roles import clamp_bounds
from qtool.signature import Array

_BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


@dataclass
class TrainedScales:
    tensors: dict[str, tuple[float, int, str]] = field(default_factory=dict)
    """By name: the scale, the zero point and the type of the codes."""
    largest_codes: dict[str, Array] = field(default_factory=dict)
    """By layer, for each output. Unlike a scale, this still holds once a BatchNorm is folded in."""


def trained_scales(model: ir.Model) -> TrainedScales:
    found: TrainedScales = model.meta.setdefault("trained_scales", TrainedScales())
    return found


def take_in_trained_scales(editor: Editor) -> bool:
    trained = trained_scales(editor.model)
    for node in list(editor.model.graph.all_nodes()):
        if operator_of(node).is_layer:
            _take_weights(editor, node, trained)
        elif is_op(node, "DequantizeLinear"):
            _take_activation(editor, node, trained)
    return bool(trained.tensors or trained.largest_codes)


def _take_activation(editor: Editor, dequantize: ir.Node, trained: TrainedScales) -> None:
    quantize, grid = producer(dequantize.inputs[0], "QuantizeLinear"), _grid(dequantize)
    if quantize is None or grid is None or grid != _grid(quantize):
        return
    scale, zero_point, dtype = grid
    low, high = ((code - zero_point) * scale for code in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    source = operand(quantize, 0)
    if (clamp := producer(source, "Relu", "Clip")) and (bounds := clamp_bounds(clamp)):
        source, low, high = operand(clamp, 0), max(low, bounds[0]), min(high, bounds[1])
    if not low <= 0 < high:
        return
    name = str(dequantize.outputs[0].name)
    ends = [editor.constant(f"{name}_end", np.float32(end)) for end in (low, high)]
    editor.replace(dequantize, editor.add(dequantize, "Clip", [source, *ends], name))
    trained.tensors[name] = grid


def _grid(node: ir.Node) -> tuple[float, int, str] | None:
    """Of a node with one constant float32 scale and one 8-bit zero point."""
    scale, zero_point = constant(node.inputs[1]), constant(input_at(node, 2))
    if scale is None or zero_point is None or scale.dtype != np.float32 or scale.size != 1:
        return None
    is_usable = zero_point.dtype in _BYTES and 0 < scale.item() < np.inf
    return (scale.item(), zero_point.item(), zero_point.dtype.name) if is_usable else None


def _take_weights(editor: Editor, node: ir.Node, trained: TrainedScales) -> None:
    found = _codes_and_scales(input_at(node, 1))
    if found is None or found[0].ndim < 2 or not found[0].size:
        return
    codes, scales = found
    weight = Weight(node, 1, ir.Tensor(codes))
    if len(weight.axes) != codes.ndim or codes.min() < -128 or codes.max() > 127:
        return
    steps = weight.as_filters(scales)
    if (steps.min((2, 3)) != steps.max((2, 3))).any():
        return  # the scales do not run along the outputs
    trained.largest_codes[weight.name] = np.abs(weight.filters()).max((2, 3)).ravel()
    for value in filter(None, node.inputs[1:]):  # the weights, and any bias
        if factors := _codes_and_scales(value):
            floats = np.multiply(*factors, dtype=np.float32, casting="unsafe")
            node.replace_input_with(
                node.inputs.index(value), editor.constant(f"{value.name}_real", floats)
            )


def _codes_and_scales(value: ir.Value | None) -> tuple[Array, Array] | None:
    """Of a dequantized constant: its codes less the zero point, and a scale for each."""
    if turn := producer(value, "Transpose"):
        found, order = _codes_and_scales(turn.inputs[0]), attribute(turn, "perm")
        return found and (found[0].transpose(order), found[1].transpose(order))
    node = producer(value, "DequantizeLinear")
    if node is None or attribute(node, "block_size", 0):
        return None
    codes, scale = constant(node.inputs[0]), constant(node.inputs[1])
    zero_point = np.zeros(1, int) if input_at(node, 2) is None else constant(node.inputs[2])
    if codes is None or scale is None or zero_point is None:
        return None
    if codes.dtype not in (*_BYTES, np.int32) or scale.dtype != np.float32:
        return None
    trailing = [1] * (codes.ndim - 1 - attribute(node, "axis", 1) % max(codes.ndim, 1))
    scale, zero_point = (x.reshape(-1, *trailing) if x.size > 1 else x for x in (scale, zero_point))
    return codes.astype(np.int32) - zero_point, np.broadcast_to(scale, codes.shape)
