"""Operators that only describe or re-index a tensor. Most cost nothing when the model runs."""

from itertools import accumulate, pairwise
from math import prod

import numpy as np

from qtool.engine.graph import Node
from qtool.engine.ops.registry import axis_in, has_one_result, integers, lowers
from qtool.engine.steps import Builder
from qtool.engine.view import Shape, Value, View
from qtool.graph.limits import check_size
from qtool.signature import Array

_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)


def sliced(x: Value, axis: int, part: slice) -> Value:
    return x.sliced(axis, part) if isinstance(x, View) else x[(slice(None),) * axis + (part,)]


def broadcast(x: Value, shape: Shape) -> Value:
    return x.broadcast(shape) if isinstance(x, View) else np.broadcast_to(x, shape)


def swap_last_axes(x: Value) -> Value:
    return x if x.ndim < 2 else x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@lowers("Identity")
@lowers("Dropout", accepts=lambda graph, node: has_one_result(graph, node) and not node.input(2))
def _identity(b: Builder, node: Node, x: Value, *ignored: Value) -> Value:
    return x


@lowers("Shape")
def _shape(b: Builder, node: Node, x: Value) -> Value:
    return np.array(x.shape[node.attrs.get("start") : node.attrs.get("end")], np.int64)


@lowers("Size")
def _size(b: Builder, node: Node, x: Value) -> Value:
    return np.array(x.size, np.int64)


@lowers("Reshape", known=[1])
def _reshape(b: Builder, node: Node, x: Value, given: Array | None = None) -> Value:
    shape = integers(node, "shape", given) or []
    if 0 in shape and not node.attrs.get("allowzero"):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = x.size // max(-prod(shape), 1)
    return b.reshape(x, shape)


@lowers("Flatten")
def _flatten(b: Builder, node: Node, x: Value) -> Value:
    axis = node.attrs.get("axis", 1)
    return b.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@lowers("Squeeze", known=[1])
def _squeeze(b: Builder, node: Node, x: Value, given: Array | None = None) -> Value:
    axes = integers(node, "axes", given) or [a for a, size in enumerate(x.shape) if size == 1]
    dropped = {axis_in(x.ndim, axis) for axis in axes}
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@lowers("Unsqueeze", known=[1])
def _unsqueeze(b: Builder, node: Node, x: Value, given: Array | None = None) -> Value:
    axes, shape = integers(node, "axes", given) or [], list(x.shape)
    for axis in sorted([axis_in(x.ndim + len(axes), axis) for axis in axes]):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@lowers("Transpose")
def _transpose(b: Builder, node: Node, x: Value) -> Value:
    return x.transpose(node.attrs.get("perm") or range(x.ndim)[::-1])


@lowers("qtool:SwapLastAxes")
def _swap(b: Builder, node: Node, x: Value) -> Value:
    return swap_last_axes(x)


@lowers("Slice", known=[1, 2, 3, 4])
def _slice(b: Builder, node: Node, x: Value, *given: Array | None) -> Value:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = map(integers, [node] * 4, names, (*given, None, None, None, None))
    count = len(starts or [])
    for start, end, axis, step in zip(
        starts or [], ends or [], axes or range(count), steps or [1] * count, strict=True
    ):
        axis = axis_in(x.ndim, axis)
        # ONNX Runtime reads the largest integer as "to the end", in either direction.
        stop = None if end in _LARGEST_INTEGERS else end
        # ONNX clamps a start that lies before the tensor, even when walking backwards.
        x = sliced(x, axis, slice(max(start, -x.shape[axis]), stop, step))
    return x


@lowers("Split", "qtool:Split", known=[1])
def _split(b: Builder, node: Node, x: Value, given: Array | None = None) -> list[Value]:
    axis = axis_in(x.ndim, node.attrs.get("axis", 0))
    count, total = len(node.outputs), x.shape[axis]
    sizes = integers(node, "split", given)
    if sizes and (sum(sizes) != total or len(sizes) != count):
        raise ValueError(f"cannot split {total} elements into {count} parts of {sizes}")
    edges = accumulate(sizes or [-(-total // count)] * count, initial=0)
    return [sliced(x, axis, slice(start, end)) for start, end in pairwise(edges)]


@lowers("Expand", known=[1])
def _expand(b: Builder, node: Node, x: Value, shape: Array) -> Value:
    check_size(node.name, shape.tolist())
    return broadcast(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


@lowers("DepthToSpace")
def _depth_to_space(b: Builder, node: Node, x: Value) -> Value:
    (batch, channels, height, width), block = x.shape, node.attrs["blocksize"]
    depth = channels // block**2
    if node.attrs.get("mode", "DCR") == "DCR":
        cells = b.reshape(x, (batch, block, block, depth, height, width))
        cells = cells.transpose((0, 4, 1, 5, 2, 3))
    else:
        cells = b.reshape(x, (batch, depth, block, block, height, width))
        cells = cells.transpose((0, 4, 2, 5, 3, 1))
    image = b.reshape(cells, (batch, height * block, width * block, depth))
    return image.transpose((0, 3, 1, 2))
