"""Telling whether a node treats each token alone, from its shapes at a few lengths."""

from collections.abc import Mapping, Sequence
from math import prod

from qtool.engine.graph import Node
from qtool.engine.ops.blocks import BLOCK_MATMUL, BLOCK_ROWS, BLOCK_TABLE
from qtool.engine.ops.cached import CACHED_ATTENTION, FLOAT_MATMUL, ROTATE
from qtool.engine.ops.elementwise import ELEMENTWISE
from qtool.engine.ops.registry import integers
from qtool.engine.rewrites.codes import RESHAPES
from qtool.engine.view import Shape, Value

SIZES = ("Shape", "Size")
# If one of these mixed tokens, its result would not have exactly one axis of tokens.
_SEEN_IN_THE_SHAPE = {
    *ELEMENTWISE,
    *("Concat", "Dropout", "Expand", "Identity", "Split", "Tile", "Transpose"),
    *("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    *("qtool:Add", "qtool:Gelu", "qtool:Lookup", "qtool:Mul", "qtool:Split"),
    *("qtool:Dequantize", "qtool:Quantize", "qtool:Embedding", BLOCK_ROWS, BLOCK_TABLE),
}
_ON_THE_LAST_AXIS = (BLOCK_MATMUL, "qtool:MatMul", "qtool:QuantizeRows")


def moving_axes(shapes: Sequence[Shape], counts: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes that hold these counts of tokens. None if the shapes differ in any other way."""
    if len(set(map(len, shapes))) > 1:
        return None
    sizes = list(zip(*shapes, strict=True))
    moving = tuple(axis for axis, own in enumerate(sizes) if len(set(own)) > 1)
    return moving if all(sizes[axis] == counts for axis in moving) else None


def keeps_tokens_apart(node: Node, axes: Mapping[str, int], values: Mapping[str, Value]) -> bool:
    """`axes` has the one axis of tokens of each result, and of each input that has tokens."""
    if node.op in _SEEN_IN_THE_SHAPE:
        return True
    if node.op in ("Gather", FLOAT_MATMUL):
        return sum(name in axes for name in node.inputs) == 1
    if node.inputs[0] not in axes:
        return False
    x, axis = values[node.inputs[0]], axes[node.inputs[0]]
    if node.op in RESHAPES:
        return prod(x.shape[:axis]) == prod(values[node.output].shape[: axes[node.output]])
    if node.op == "Slice":
        count = len(integers(node, "starts", values.get(node.input(1))) or ())
        cut = integers(node, "axes", values.get(node.input(3))) or range(count)
        return axis not in [a % x.ndim for a in cut]
    if node.op == "qtool:LayerNorm":
        return bool(axis < node.attrs["axis"] % x.ndim)
    if node.op in _ON_THE_LAST_AXIS:
        return axis < x.ndim - 1 and (node.op != "qtool:MatMul" or "packed" in node.attrs)
    if node.op == CACHED_ATTENTION:
        return all(axes.get(name) == 1 + node.attrs["heads_first"] for name in node.inputs)
    return node.op == ROTATE and axis == x.ndim - 2
