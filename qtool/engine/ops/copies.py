"""Operators that gather, join or pad. Their results keep the layout of their data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qtool.engine.graph import Graph, Node
from qtool.engine.ops.glue import into_out
from qtool.engine.ops.registry import axis_in, integers, lowers
from qtool.engine.ops.views import broadcast, sliced
from qtool.engine.steps import Builder, memory_order
from qtool.engine.view import Value, View, inverse
from qtool.graph.limits import check_size
from qtool.signature import Array

_SOURCE_POSITIONS: dict[str, Callable[[Array, Any, int], Any]] = {
    "align_corners": lambda at, scale, size: at * (size - 1) / max(len(at) - 1, 1),
    "asymmetric": lambda at, scale, size: at / scale,
    "half_pixel": lambda at, scale, size: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, size: ((at + 0.5) / scale - 0.5) * (len(at) > 1),
    "tf_half_pixel_for_nn": lambda at, scale, size: (at + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
}


def _pick(b: Builder, x: Value, axis: int, indices: Array) -> Value:
    """`indices` is a known vector, within range."""
    if np.array_equal(indices, np.arange(x.shape[axis])):
        return x
    order = memory_order(x)
    position, times = order.index(axis), len(indices) // max(x.shape[axis], 1)
    if isinstance(x, View) and np.array_equal(indices, np.arange(x.shape[axis]).repeat(times)):
        before, after = (
            x.transpose(order).shape[part]
            for part in (slice(position + 1), slice(position + 1, None))
        )
        spread = broadcast(
            b.reshape(x.transpose(order), (*before, 1, *after)), (*before, times, *after)
        )
        return b.reshape(spread, (*before[:-1], len(indices), *after)).transpose(inverse(order))
    picked = b.call(lambda x, out: x.take(indices, position, out, "clip"), x.transpose(order))
    return picked.transpose(inverse(order))


@lowers("Gather")
def _gather(b: Builder, node: Node, x: Value, indices: Value) -> Value:
    axis = axis_in(x.ndim, node.attrs.get("axis", 0))
    if isinstance(x, View) and not isinstance(indices, View) and indices.ndim == 0:
        index = range(x.shape[axis])[indices.item()]
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return b.reshape(sliced(x, axis, slice(index, index + 1)), shape)
    if isinstance(x, np.ndarray) and not x.flags.aligned:
        # A table that is mapped from its file may be unaligned, and `take` would then copy it all.
        return b.call(into_out(lambda x, at: x[(slice(None),) * axis + (at,)]), x, indices)
    return b.call(lambda x, indices, out: x.take(indices, axis, out), x, indices)


@lowers("Concat")
def _concat(b: Builder, node: Node, *parts: Any) -> Value:
    if not any(isinstance(part, View) for part in parts):
        return np.concatenate(parts, node.attrs["axis"])
    largest = max(parts, key=lambda part: part.size)
    axis, shape = axis_in(largest.ndim, node.attrs["axis"]), list(largest.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out, start = b.new_in_order(shape, largest.dtype, memory_order(largest)), 0
    for part in (part for part in parts if part.size):
        place = out.sliced(axis, slice(start, start := start + part.shape[axis]))
        if place.shape != part.shape:
            raise ValueError(f"cannot join {list(part.shape)} to {list(largest.shape)}")
        b.copy(part, place)
    return out


@lowers("Tile", known=[1])
def _tile(b: Builder, node: Node, x: Value, repeats: Array) -> Value:
    pairs = list(zip(repeats.tolist(), x.shape, strict=True))
    check_size(node.name, [times * size for times, size in pairs])
    spread = b.reshape(x, [n for _, size in pairs for n in (1, size)])
    tiles = broadcast(spread, tuple(n for pair in pairs for n in pair))
    return b.reshape(tiles, [times * size for times, size in pairs])


@lowers("Pad", known=[1, 3], accepts=lambda graph, node: "paddings" not in node.attrs)
def _pad(
    b: Builder,
    node: Node,
    x: Value,
    given: Array | None = None,
    fill: Value | None = None,
    axes: Array | None = None,
) -> Value:
    pads = integers(node, "pads", given) or []
    chosen = range(x.ndim) if axes is None else [axis_in(x.ndim, a) for a in axes.tolist()]
    margins, mode = [(0, 0)] * x.ndim, node.attrs.get("mode", "constant")
    for axis, before, after in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        size = x.shape[axis] + before + after
        x = sliced(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))
        before = min(max(before, 0), size)
        margins[axis] = before, size - before - x.shape[axis]
    if mode != "constant":
        for axis, margin in enumerate(margins):
            x = _pick(b, x, axis, np.pad(np.arange(x.shape[axis]), margin, mode))
        return x
    if fill is None or fill.size == 0:
        fill = np.array(node.attrs.get("value", 0), x.dtype)
    if not isinstance(x, View) and not isinstance(fill, View):
        return np.pad(x, margins, constant_values=fill.item()) if x.ndim else x
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    inner = out = b.new_in_order(shape, x.dtype, memory_order(x))
    for axis, (before, _) in enumerate(margins):
        end = before + x.shape[axis]
        for side in (slice(0, before), slice(end, None)):
            b.copy(b.reshape(fill, ()), inner.sliced(axis, side))
        inner = inner.sliced(axis, slice(before, end))
    b.copy(x, inner)
    return out


def _is_nearest(graph: Graph, node: Node) -> bool:
    return (
        graph.opset >= 11
        and node.attrs.get("mode", "nearest") == "nearest"
        and node.attrs.get("coordinate_transformation_mode", "half_pixel") in _SOURCE_POSITIONS
        and node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    )


@lowers("Resize", known=[2, 3], accepts=_is_nearest)
def _resize(
    b: Builder, node: Node, x: Value, roi: object, scales: Any = None, sizes: Array | None = None
) -> Value:
    locate = _SOURCE_POSITIONS[node.attrs.get("coordinate_transformation_mode", "half_pixel")]
    nearest = _ROUNDINGS[node.attrs.get("nearest_mode", "round_prefer_floor")]
    axes = [axis_in(x.ndim, axis) for axis in node.attrs.get("axes", range(x.ndim))]
    old = np.array([x.shape[axis] for axis in axes], np.float32)
    if sizes is None or sizes.size == 0:
        new = (old * scales).astype(np.int64)
    else:
        new, scales = sizes, sizes.astype(np.float32) / np.maximum(old, 1)
    if np.array_equal(new, old):  # ONNX Runtime then copies, whatever the scales
        return x
    for axis, size, scale in reversed(list(zip(axes, new, scales, strict=True))):
        if scale != 1:
            source = nearest(locate(np.arange(size, dtype=np.float32), scale, x.shape[axis]))
            x = _pick(b, x, axis, np.clip(source, 0, x.shape[axis] - 1).astype(np.intp))
    return x
