"""ONNX's window attributes as the kernels want them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qtool.engine.ops.views import sliced
from qtool.engine.view import Value
from qtool.graph.padding import same_pads
from qtool.kernels import Window


def window_of(attrs: Mapping[str, Any], kernel: Sequence[int]) -> Window:
    """Padding that depends on the image's size is left out: `fitted` adds it."""
    pads = attrs.get("pads", ()) if attrs.get("auto_pad", "NOTSET") in ("NOTSET", "") else ()
    strides, dilations = attrs.get("strides") or (), attrs.get("dilations") or ()
    ceil_mode = bool(attrs.get("ceil_mode"))
    return Window(tuple(kernel), tuple(strides), tuple(dilations), tuple(pads), ceil_mode)


def fitted(attrs: Mapping[str, Any], kernel: Sequence[int], x: Value) -> tuple[Window, Value]:
    """A convolution's window with its padding for this image, and the part that it reads."""
    window, mode = window_of(attrs, kernel), attrs.get("auto_pad", "")
    if not mode.startswith("SAME"):
        return window, x
    pads = same_pads(mode, x.shape[2:], kernel, window.strides, window.dilations)
    for axis, (taps, stride) in enumerate(zip(kernel, window.strides, strict=True)):
        # Where the windows leave some of the image over, ONNX Runtime skips the start of it.
        spare = (x.shape[2 + axis] - 1) % stride - (taps - 1) * window.dilations[axis]
        if (skipped := (spare - (2 if mode == "SAME_LOWER" else 1)) // 2) > 0:
            x = sliced(x, 2 + axis, slice(skipped, None))
    return replace(window, pads=tuple(pads)), x
