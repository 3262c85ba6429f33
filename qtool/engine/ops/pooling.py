"""Pooling windows placed as ONNX Runtime places them, since it computes the float reference."""

from dataclasses import replace
from typing import Any

from qtool.engine.graph import Node
from qtool.engine.ops.registry import lowers
from qtool.engine.ops.views import sliced
from qtool.engine.ops.windows import window_of
from qtool.engine.steps import Builder
from qtool.engine.view import Value, channels_last, inverse


@lowers("qtool:MaxPool")
def _max_pool(b: Builder, node: Node, x: Value) -> Value:
    return _pool(b, "max_pool", node, x, x.dtype)


@lowers("qtool:AveragePool")
def _average_pool(b: Builder, node: Node, x: Value) -> Value:
    quants = {name: node.attrs[name] for name in ("x_quant", "out_quant")}
    padding = bool(node.attrs.get("count_include_pad"))
    dtype = quants["out_quant"].dtype
    return _pool(b, "average_pool", node, x, dtype, count_padding=padding, **quants)


def _pool(b: Builder, kernel: str, node: Node, x: Value, dtype: Any, **spec: Any) -> Value:
    window, mode = window_of(node.attrs, node.attrs["kernel_shape"]), node.attrs.get("auto_pad")
    rank, pads, counts = len(window.kernel), list(window.pads), []
    for axis, (taps, stride) in enumerate(zip(window.kernel, window.strides, strict=True)):
        size, before, after = x.shape[2 + axis], pads[axis], pads[rank + axis]
        if mode in ("SAME_UPPER", "SAME_LOWER"):
            # It ignores dilations here, and a negative pad crops the image.
            total = (size - 1) // stride * stride + taps - size
            before = int((total + (mode == "SAME_LOWER")) / 2)
            after = total - before
            x = sliced(x, 2 + axis, slice(max(-before, 0), size + min(after, 0)))
        room = size + before + after - (taps - 1) * window.dilations[axis] - 1
        counts.append(int(room / stride) + 1)
        if -stride < room < 0 and not window.ceil_mode:  # it keeps one overhanging window
            after -= room
        pads[axis], pads[rank + axis] = max(before, 0), max(after, 0)
    if 0 in counts:
        return b.new((*x.shape[:2], *counts), dtype)
    window, order = replace(window, pads=tuple(pads)), channels_last(x.ndim)
    out = b.new((x.shape[0], *window.output_shape(x.shape[2:]), x.shape[1]), dtype)
    b.step(kernel, {"x": x.transpose(order)}, out, window=window, **spec)
    return out.transpose(inverse(order))
