"""ONNX's window attributes as the kernels want them."""

from collections.abc import Mapping, Sequence
from typing import Any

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
