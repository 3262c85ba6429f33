"""Pooling windows placed as ONNX Runtime places them, since it computes the float reference."""

from dataclasses import replace

from qtool.engine.graph import Node
from qtool.engine.ops.registry import OPERATORS
from qtool.engine.ops.views import sliced
from qtool.engine.ops.windows import window_of
from qtool.engine.steps import Builder
from qtool.engine.view import Value

POOLS = ("qtool:AveragePool", "qtool:MaxPool")


def lower_pooling(b: Builder, node: Node, x: Value) -> Value:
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
        quant = node.attrs.get("out_quant")
        return b.new((*x.shape[:2], *counts), quant.dtype if quant else x.dtype)
    explicit = replace(node, attrs={**node.attrs, "auto_pad": "NOTSET", "pads": pads})
    pooled: Value = OPERATORS[node.op].lower(b, explicit, x)
    return pooled
