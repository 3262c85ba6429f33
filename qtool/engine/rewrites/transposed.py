"""A ConvTranspose as a plain Conv with a filter for each place within a stride.

Any kernel for convolutions then serves it, the int8 ones too. Its results are interleaved after.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from qtool.engine.graph import Graph, Node
from qtool.engine.ops.float_layers import lies_side_by_side
from qtool.engine.ops.registry import lowers
from qtool.engine.ops.views import sliced
from qtool.engine.rewrites.dialects import DEQUANTIZE, convert
from qtool.engine.steps import Builder
from qtool.engine.view import Value, channels_last, inverse
from qtool.signature import Array

_INTERLEAVE = "qtool:Interleave"


def respell_transposed(graph: Graph) -> None:
    for node in graph.having("ConvTranspose"):
        attrs, source = node.attrs, graph.producer(node.inputs[1], DEQUANTIZE)
        stored = source.inputs[0] if source else node.inputs[1]
        shape = graph.shape(stored) or ()
        is_plain = attrs.get("group", 1) == 1 and attrs.get("auto_pad", "NOTSET") == "NOTSET"
        is_plain &= "output_shape" not in attrs and set(attrs.get("dilations") or [1]) == {1}
        if not (is_plain and 3 <= len(shape) <= 5 and all(shape)):
            continue
        if source or (graph.dtype(stored) == np.float32 and not lies_side_by_side(node, shape)):
            _respell(graph, node, shape[2:])
    graph.tidy()


def _respell(graph: Graph, node: Node, kernel: tuple[int, ...]) -> None:
    attrs, rank = node.attrs, len(kernel)
    strides = np.array(attrs.get("strides") or [1] * rank)
    pads = np.reshape(attrs.get("pads") or [0] * 2 * rank, (2, rank))
    if strides.shape != (rank,) or (strides < 1).any() or (strides > kernel).any():
        return
    taps, places = -(-np.array(kernel) // strides), prod(strides.tolist())
    unused = taps * strides - kernel + pads[1] - (attrs.get("output_padding") or 0)
    lacking = np.maximum(-(unused // strides), 0)
    weights = _changed(graph, node.inputs[1], 1, places, partial(_by_place, strides))
    bias = node.input(2) and _changed(graph, node.input(2), 0, places, _repeated(places))
    if weights is None or bias is None or (pads < 0).any():
        return
    around = [*(taps - 1).tolist(), *(taps - 1 + lacking).tolist()]
    parts = graph.emit(
        "Conv", node.inputs[0], weights, bias, name=node.name, pads=around, op_type=node.op
    )
    crops = tuple(zip(pads[0].tolist(), (unused + lacking * strides).tolist(), strict=True))
    graph.emit(
        _INTERLEAVE, parts, to=node.output, name=node.name, strides=strides.tolist(), crops=crops
    )


def _changed(
    graph: Graph, name: str, axis: int, places: int, change: Callable[[Array, Array], Array]
) -> str | None:
    """A constant, or one behind a Dequantize whose scales run along `axis`, if they vary."""
    source = graph.producer(name, DEQUANTIZE)
    names = source.inputs if source else [name, "", ""]
    if not all(each in graph.constants for each in names if each):
        return None
    values, scale, zero = map(graph.constant, names)
    assert values is not None
    if source and scale is not None and scale.size > 1:
        if source.attrs["axis"] % values.ndim != axis:
            return None
        names = [n and graph.add_constant(np.tile(graph.array(n), places)) for n in names[1:]]
        names = ["", *names]
    codes = graph.add_constant(change(values, np.zeros(1) if zero is None else zero))
    if source is None:
        return codes
    inputs = [codes, *names[1:]]
    return convert(graph, DEQUANTIZE, inputs, "", source.name, axis=0, dtype=values.dtype)


def _repeated(places: int) -> Callable[[Array, Array], Array]:
    return lambda bias, zero: np.tile(bias, places)


def _by_place(strides: Array, weights: Array, zero: Array) -> Array:
    """From [inputs, outputs, *kernel] to [(*place, outputs), inputs, *taps]."""
    (inputs, outputs, *kernel), rank = weights.shape, len(strides)
    taps = -(-np.array(kernel) // strides)
    padded = np.empty((inputs, outputs, *(taps * strides)), weights.dtype)
    padded[...] = zero.reshape(-1, *[1] * rank)
    padded[tuple(map(slice, weights.shape))] = weights
    split = padded.reshape(inputs, outputs, *np.c_[taps, strides].flat)
    tap_axes = tuple(range(2, 2 + 2 * rank, 2))
    moved = np.flip(split, tap_axes).transpose(*(a + 1 for a in tap_axes), 1, 0, *tap_axes)
    return moved.reshape(-1, inputs, *taps)


@lowers(_INTERLEAVE)
def _interleave(b: Builder, node: Node, x: Value) -> Value:
    strides, order = node.attrs["strides"], channels_last(x.ndim)
    (images, *sizes, channels), rank = x.transpose(order).shape, len(strides)
    filters = channels // prod(strides)
    split = b.reshape(x.transpose(order), (images, *sizes, *strides, filters))
    mixed = split.transpose(
        (0, *(a + n for a in range(1, rank + 1) for n in (0, rank)), -1 % split.ndim)
    )
    out = b.reshape(mixed, (images, *np.multiply(sizes, strides).tolist(), filters))
    for axis, (before, after) in enumerate(node.attrs["crops"], 1):
        if before + after >= out.shape[axis]:
            raise ValueError("its padding leaves no result")
        out = sliced(out, axis, slice(before, out.shape[axis] - after))
    return out.transpose(inverse(order))
