"""A uint8 model input is a quantized tensor already: its scaling moves into the first layer."""

import numpy as np
import onnx_ir as ir

from qtool.graph.layers import Layer
from qtool.graph.query import attribute, channel_vector, is_constant, is_op, rank
from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import ByteInput, ChannelMap, Plan, Quantizer
from qtool.signature import Array

_MAX_PADDED_CHANNELS = 8  # each is padded by a node of its own


def use_byte_inputs(context: PlanningContext, plan: Plan) -> None:
    codes = context.target.activations
    if codes.dtype != "uint8":
        return
    for layer in context.layers:
        layer_plan = plan[layer]
        is_usable = layer_plan.formats.is_static and layer.has_output_channels
        found = _trace(layer) if is_usable and context.input_of(layer) else None
        if found is None:
            continue
        source, moves, scale, offset = found
        # The code that stands for zero pads a Conv; the bias takes what rounding it leaves over.
        zeros = np.clip(np.rint(-offset / scale), 0, codes.steps).astype(int)
        pads = attribute(layer.node, "pads", [])
        is_same_padded = attribute(layer.node, "auto_pad", "NOTSET").startswith("SAME")
        pad_codes = tuple(zeros.tolist()) if any(pads) and np.ptp(zeros) else ()
        if (any(pads) or is_same_padded) and np.abs(zeros + offset / scale).max() > 0.501:
            continue
        if (is_same_padded and np.ptp(zeros)) or len(pad_codes) > _MAX_PADDED_CHANNELS:
            continue
        zero_point = round(zeros.mean())
        shift = offset + zero_point * scale
        layer_plan.input_map = ChannelMap(scale.astype(np.float32), shift.astype(np.float32))
        layer_plan.input = Quantizer(1.0, zero_point, "uint8")
        layer_plan.reason = "reads the input's bytes as they are"
        plan.byte_inputs[layer.name] = ByteInput(source, moves, pad_codes)


def _trace(layer: Layer) -> tuple[str, tuple[str, ...], Array, Array] | None:
    """Walks back to the input, keeping `layer.input == value * scale + offset` for each channel."""
    value: ir.Value | None = layer.input
    axis: int | None = layer.channel_axis
    scale, offset, moves = np.ones(layer.inputs), np.zeros(layer.inputs), []
    while value is not None and (node := value.producer()) is not None:
        if is_op(node, "Transpose") and axis is not None:
            order = attribute(node, "perm")
            axis = None if order is None else order[axis] - len(order)
        elif is_op(node, "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"):
            axis = None
        elif is_op(node, "Add", "Sub", "Mul", "Div"):
            position = int(is_constant(node.inputs[0]) and node.op_type in ("Add", "Mul"))
            other = node.inputs[1 - position]
            vector = channel_vector(
                other, layer.inputs, axis or -1, rank(node.inputs[position]) or 0
            )
            if vector is None or (axis is None and np.ptp(vector)):
                return None
            if node.op_type in ("Add", "Sub"):
                offset = offset + scale * (vector if node.op_type == "Add" else -vector)
            elif (vector > 0).all():
                scale = scale * (vector if node.op_type == "Mul" else 1 / vector)
            else:
                return None
            value = node.inputs[position]
            continue
        elif not (is_op(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT):
            return None
        if node.op_type != "Cast":
            moves.append(str(node.name))
        value = node.inputs[0]
    if value is None or value.dtype != ir.DataType.UINT8 or not value.is_graph_input():
        return None
    return str(value.name), tuple(reversed(moves)), scale, offset
