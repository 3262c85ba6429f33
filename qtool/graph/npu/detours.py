"""Other ways to compute what Qualcomm's compiler accepts, and then gets wrong."""

import math

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.npu.rules import is_averaged_rightly, is_resized_rightly
from qtool.graph.npu.support import is_empty
from qtool.graph.padding import same_pads
from qtool.graph.passes.respell import Respelling
from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    is_op,
    is_static,
    operand,
    producer,
    scalar,
    sizes_of,
    sole_consumer,
)
from qtool.graph.roles import UNBOUNDED, clamp_bounds
from qtool.signature import Array

_MOST_GROWTH = 64  # pixels
_HARMLESS_DRIFT = 1e-3  # of a pixel

Twins = dict[str, str]
"""Each new tensor that an old one's statistics describe, with that one's name."""


def take_detours(editor: Editor) -> Twins:
    twins: Twins = {}
    for op_types, rewrite in (
        (("Max", "Min"), _pair_to_clip),
        (("Clip",), _split_clip),
        (("AveragePool", "GlobalAveragePool"), _pool_to_conv),
        (("MaxPool",), _pad_for_ceiling),
        (("Conv",), _spread_kernel),
        (("ConvTranspose",), _fold_output_padding),
        (("Resize",), _resize_whole_pixels),
    ):
        for node in [node for node in editor.model.graph if is_op(node, *op_types)]:
            result = node.outputs[0]
            is_fixed = all(map(is_static, (node.inputs[0], result))) and not is_empty(result)
            if is_fixed and result.dtype == ir.DataType.FLOAT:
                name = str(result.name)
                if between := rewrite(Respelling(editor, node), node):
                    between.type, between.shape = result.type, result.shape
                    twins[str(between.name)] = name
        editor.tidy()
    return twins


def _pair_to_clip(new: Respelling, node: ir.Node) -> None:
    """The compiler does the same, and then drops the Clip."""
    inner, bound = _bounded(node)
    first = producer(inner, "Max" if is_op(node, "Min") else "Min")
    source, first_bound = _bounded(first) if first else (None, 0)
    if inner and source and sole_consumer(inner) and source.shape == node.outputs[0].shape:
        ends = (first_bound, bound) if is_op(node, "Min") else (bound, max(first_bound, bound))
        new.finish(new.layer("Clip", source, *map(_floats, ends)))


def _bounded(node: ir.Node) -> tuple[ir.Value | None, float]:
    """The tensor and the number that a Min or a Max compares."""
    for value, other in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        if (bound := scalar(other)) is not None:
            return value, bound
    return None, 0


def _split_clip(new: Respelling, node: ir.Node) -> ir.Value | None:
    """The compiler leaves a Clip's work to the next quantizer, whose range always holds zero."""
    low, high = clamp_bounds(node) or UNBOUNDED
    if low <= 0 <= high:
        return None
    low = min(low, high)
    wider = new.op("Clip", node.inputs[0], _floats(min(low, 0)), _floats(max(high, 0)))
    op_type, bound = ("Max", low) if low > 0 else ("Min", high)
    new.finish(new.layer(op_type, wider, _floats(bound)))
    return wider


def _pool_to_conv(new: Respelling, node: ir.Node) -> ir.Value | None:
    """A depthwise Conv sums each window, and a Mul makes up for the windows at the edges."""
    source = operand(node, 0)
    if is_averaged_rightly(node) and not producer(source, "Pad"):
        return None
    (_, channels, *sizes), results = sizes_of(source), sizes_of(node.outputs[0])[2:]
    kernel = attribute(node, "kernel_shape", sizes)
    window = {name: attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations")}
    pads, mode = _stated_pads(node), attribute(node, "auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        pads = np.reshape(same_pads(mode, sizes, kernel, **window), (2, -1))
    befores, afters, shares = pads[0].tolist(), [], np.ones(())
    for axis, (size, before, after) in enumerate(zip(sizes, *pads.tolist(), strict=True)):
        starts = np.arange(results[axis])[:, None] * window["strides"][axis]
        places = starts + np.arange(kernel[axis]) * window["dilations"][axis]
        counted = (0, before + size + after)
        first, end = counted if attribute(node, "count_include_pad", 0) else (before, before + size)
        shares = np.multiply.outer(shares, np.mean((first <= places) & (places < end), axis=1))
        afters.append(max(int(places.max()) + 1 - before - size, 0))
    weights = _floats(np.full((channels, 1, *kernel), 1 / math.prod(kernel)))
    means = new.layer("Conv", source, weights, group=channels, pads=befores + afters, **window)
    if (shares == 1).all():
        new.finish(means)
        return None
    new.finish(new.op("Mul", means, _floats(1 / np.where(shares > 0, shares, 1))))
    return means


def _pad_for_ceiling(new: Respelling, pool: ir.Node) -> None:
    """With `ceil_mode`, the NPU may count one window more than ONNX does."""
    if not attribute(pool, "ceil_mode", 0) or "pads" not in pool.attributes:
        return
    sizes, results = (np.array(sizes_of(v)[2:]) for v in (pool.inputs[0], pool.outputs[0]))
    reach = np.subtract(attribute(pool, "kernel_shape"), 1) * attribute(pool, "dilations", 1) + 1
    befores, _ = _stated_pads(pool)
    afters = (results - 1) * attribute(pool, "strides", 1) + reach - sizes - befores
    pool.attributes.add(ir.AttrInt64s("pads", np.r_[befores, afters.clip(0)].tolist()))
    del pool.attributes["ceil_mode"]


def _spread_kernel(new: Respelling, conv: ir.Node) -> None:
    """A grouped Conv with both strides and dilations does not load. Zeros can fill its gaps."""
    weights, gaps = constant(conv.inputs[1]), attribute(conv, "dilations", [1])
    counts = attribute(conv, "group", 1), max(gaps), max(attribute(conv, "strides", [1]))
    if weights is None or 1 in counts:
        return
    sides = np.subtract(weights.shape[2:], 1) * gaps + 1
    spread = np.zeros((*weights.shape[:2], *sides), weights.dtype)
    spread[tuple(slice(None, None, gap) for gap in (1, 1, *gaps))] = weights
    kept = {k: v for k, v in conv.attributes.items() if k not in ("kernel_shape", "dilations")}
    new.finish(new.layer("Conv", conv.inputs[0], ir.Tensor(spread), *conv.inputs[2:], **kept))


def _fold_output_padding(new: Respelling, node: ir.Node) -> None:
    """Less is cut from the far edges in its place. Where nothing is cut, the kernel grows."""
    more, weights = attribute(node, "output_padding", ()), constant(node.inputs[1])
    is_stated = attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    if not any(more) or weights is None or not is_stated or "output_shape" in node.attributes:
        return
    befores, afters = _stated_pads(node)
    growth = np.maximum(more - afters, 0)
    if growth.any() and set(attribute(node, "dilations", ())) - {1}:
        return
    grown = ir.Tensor(np.pad(weights, [(0, n) for n in (0, 0, *growth)]))
    kept = {k: v for k, v in node.attributes.items() if k not in ("kernel_shape", "output_padding")}
    kept["pads"] = ir.AttrInt64s("pads", np.r_[befores, afters + growth - more].tolist())
    new.finish(new.layer(node.op_type, node.inputs[0], grown, *node.inputs[2:], **kept))


def _resize_whole_pixels(new: Respelling, node: ir.Node) -> None:
    """The NPU takes its factors from the sizes. So the image grows to sizes that give the true
    factors, and the result is cut back."""
    factors = constant(input_at(node, 2))
    if factors is None or is_resized_rightly(node):
        return
    sizes, results = np.array(sizes_of(node.inputs[0])), sizes_of(node.outputs[0])
    tried = sizes + np.arange(_MOST_GROWTH)[:, None]
    drifts = np.abs(tried * factors - np.rint(tried * factors)) / factors
    growth = np.maximum(drifts, _HARMLESS_DRIFT).argmin(0)
    pads, larger = np.r_[0 * growth, growth], np.rint((sizes + growth) * factors).astype(np.int64)
    padded = new.op("Pad", node.inputs[0], ir.Tensor(pads), mode="edge")
    resized = new.layer("Resize", padded, None, None, ir.Tensor(larger), **node.attributes)
    new.finish(new.op("Slice", resized, ir.Tensor(0 * larger), ir.Tensor(np.array(results))))


def _stated_pads(node: ir.Node) -> Array:
    """(before or after, axis)"""
    axes = len(sizes_of(node.outputs[0])) - 2
    return np.reshape(attribute(node, "pads", [0] * 2 * axes), (2, axes))


def _floats(values: float | Array) -> ir.TensorProtocol:
    return ir.Tensor(np.asarray(values, np.float32))
