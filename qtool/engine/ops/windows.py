"""ONNX's window attributes as the kernels want them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qtool.engine.graph import Node
from qtool.engine.ops.views import sliced
from qtool.engine.view import Value
from qtool.graph.padding import same_pads
from qtool.kernels import Window


def window_of(
    attrs: Mapping[str, Any], kernel: Sequence[int], spatial: Sequence[int] = ()
) -> Window:
    """Without `spatial`, padding that depends on the image's size is left out."""
    rank, mode = len(kernel), attrs.get("auto_pad", "NOTSET")
    strides = attrs.get("strides") or (1,) * rank
    dilations = attrs.get("dilations") or (1,) * rank
    pads = attrs.get("pads", ()) if mode in ("NOTSET", "") else ()
    if mode.startswith("SAME") and spatial:
        pads = same_pads(mode, spatial, kernel, strides, dilations)
    ceil_mode = bool(attrs.get("ceil_mode"))
    return Window(tuple(kernel), tuple(strides), tuple(dilations), tuple(pads), ceil_mode)


def is_same_pooling(node: Node) -> bool:
    is_pooling = node.op in ("qtool:AveragePool", "qtool:MaxPool")
    return is_pooling and node.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def with_explicit_pads(node: Node, x: Value) -> tuple[Node, Value]:
    """SAME pooling as in ONNX Runtime: it ignores dilations, and a negative pad crops the image."""
    window, befores, afters = window_of(node.attrs, node.attrs["kernel_shape"]), [], []
    for axis, (taps, stride) in enumerate(zip(window.kernel, window.strides, strict=True), 2):
        size = x.shape[axis]
        total = (size - 1) // stride * stride + taps - size
        before = int((total + (node.attrs["auto_pad"] == "SAME_LOWER")) / 2)
        x = sliced(x, axis, slice(max(-before, 0), size + min(total - before, 0)))
        befores.append(max(before, 0))
        afters.append(max(total - before, 0))
    return replace(node, attrs={**node.attrs, "auto_pad": "NOTSET", "pads": befores + afters}), x
