"""Fold BatchNorm, and arithmetic with a per-channel constant, into the Conv or Gemm before it."""

import numpy as np
import onnx_ir as ir

from qtool.graph.derived import scaled, stored_bytes
from qtool.graph.edit import Editor, graph_of
from qtool.graph.query import (
    attribute,
    channel_vector,
    constant,
    input_at,
    is_op,
    operand,
    sole_consumer,
    weight_of,
)
from qtool.signature import Array


def fold_affine(editor: Editor) -> bool:
    changed = False
    nodes = [n for n in editor.model.graph.all_nodes() if is_op(n, "Conv", "ConvTranspose", "Gemm")]
    for node, may_scale in [(node, _may_copy_weight(node)) for node in nodes]:
        while _fold_next(editor, node, may_scale):
            changed = True
    return changed


def _may_copy_weight(node: ir.Node) -> bool:
    """Scaling a shared weight gives each reader its own copy, of one byte an element."""
    weight, readers = weight_of(node, 1), len(operand(node, 1).uses())
    if weight is None or readers == 1:
        return True
    # A Gemm gains too little from it, since its result is float.
    return node.op_type != "Gemm" and readers * weight.size < stored_bytes(weight)


def _fold_next(editor: Editor, node: ir.Node, may_scale: bool) -> bool:
    weight, follower = weight_of(node, 1), sole_consumer(node.outputs[0])
    if weight is None or follower is None or not _is_plain(node):
        return False
    shape = weight.shape.numpy()
    inputs_first = node.op_type == "ConvTranspose" or (
        node.op_type == "Gemm" and not attribute(node, "transB", 0)
    )
    axis = int(inputs_first)
    bias = constant(input_at(node, 2)) if input_at(node, 2) else np.zeros(shape[axis])
    step = affine_step(follower, node.outputs[0], shape[axis], len(shape))
    if step is None or bias is None or bias.shape != (shape[axis],):
        return False
    gain, offset = step
    if not (np.isfinite(gain).all() and np.isfinite(offset).all()):
        return False
    if (gain != 1).any():
        if not may_scale:
            return False
        along = gain.reshape(-1, *[1] * (len(shape) - 1 - axis))
        node.replace_input_with(1, editor.constant(f"{node.name}_weight", scaled(weight, along)))
    node.resize_inputs(3)
    node.replace_input_with(
        2, editor.constant(f"{node.name}_bias", (bias * gain + offset).astype(np.float32))
    )
    editor.move_readers(follower.outputs[0], node.outputs[0])
    graph_of(follower).remove(follower, safe=True)
    return True


def _is_plain(node: ir.Node) -> bool:
    if node.op_type == "ConvTranspose":
        return bool(attribute(node, "group", 1) == 1)
    return bool(attribute(node, "beta", 1.0) == 1)


def affine_step(
    node: ir.Node, source: ir.Value, channels: int, rank: int
) -> tuple[Array, Array] | None:
    """The gain and offset that a node applies to each channel of `source`."""
    if is_op(node, "BatchNormalization") and node.inputs[0] is source:
        parts = [constant(value) for value in node.inputs[1:]]
        vectors = [p.astype(np.float64) for p in parts if p is not None and p.shape == (channels,)]
        if len(vectors) != 4 or attribute(node, "training_mode", 0) or len(node.outputs) > 1:
            return None
        scale, bias, mean, variance = vectors
        with np.errstate(all="ignore"):
            gain = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            return gain, bias - mean * gain
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    is_left = node.inputs[0] is source
    vector = channel_vector(node.inputs[int(is_left)], channels, 1 - rank, rank)
    if vector is None or (node.op_type == "Div" and not (is_left and vector.all())):
        return None
    one, zero = np.ones(channels), np.zeros(channels)
    if node.op_type == "Sub":
        return (one, -vector) if is_left else (-one, vector)
    if node.op_type == "Add":
        return one, vector
    return vector if node.op_type == "Mul" else 1 / vector, zero
