"""Operators on integer codes: to and from float, lookup, add, multiply, means, embeddings."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from qtool.engine.graph import Node
from qtool.engine.ops.glue import reduced_axes
from qtool.engine.ops.registry import axis_in, lowers
from qtool.engine.steps import Builder, memory_order
from qtool.engine.view import Shape, Value, View, channels_last, inverse
from qtool.kernels import Quant, Quantize, Window
from qtool.kernels.reference import integer
from qtool.signature import Array


def quant_from(scale: Array | None, zero: Array | None, dtype: Any, **limits: int) -> Quant:
    """Parameters with one entry, or equal zero points, become scalars."""
    scales = np.ones(1, np.float32) if scale is None else scale.astype(np.float32).ravel()
    zeros = np.zeros(1, np.int32) if zero is None else zero.astype(np.int32).ravel()
    return Quant(
        scales.item() if scales.size == 1 else scales,
        zeros.item(0) if (zeros == zeros[0]).all() else zeros,
        dtype,
        **limits,
    )


def is_per_tensor(quant: Quant) -> bool:
    return not isinstance(quant.scale, np.ndarray) and not isinstance(quant.zero_point, np.ndarray)


def quantized(x: Array, quant: Quant) -> Array:
    return integer.quantize(x.astype(np.float32, copy=False), Quantize(quant))


def dequantized(codes: Array, quant: Quant) -> Array:
    steps = np.subtract(codes, quant.zero_point, dtype=np.float32)
    steps *= np.asarray(quant.scale, np.float32)
    return np.asarray(steps)


def _with_axis_last(node: Node, x: Value, quant: Quant) -> Shape:
    axis = axis_in(x.ndim, node.attrs.get("axis", 1))
    if np.size(quant.scale) not in (1, x.shape[axis]):
        raise ValueError(f"it has {np.size(quant.scale)} scales for {x.shape[axis]} channels")
    return (*(a for a in memory_order(x) if a != axis), axis)


def _source(
    b: Builder, node: Node, x: Value, order: Shape | None = None
) -> tuple[Value, Shape, dict[str, Array]]:
    """A quantizer's input in the order of its result, and the vectors that the kernel applies."""
    x = b.cast(x, np.float32)
    vectors: dict[str, Array] = {
        name: node.attrs[name] for name in ("shift", "multiplier") if name in node.attrs
    }
    if order is None:
        for_convolution = node.attrs.get("channels_last") and x.ndim > 2
        order = channels_last(x.ndim) if for_convolution else memory_order(x)
    if all(_lies_along(v, x, order[-1]) for v in vectors.values() if x.ndim) and x.ndim:
        spread = {name: v.ravel() for name, v in vectors.items()}
        return x.transpose(order), order, spread
    for name, vector in vectors.items():
        x = b.map("Add" if name == "shift" else "Mul", x, vector)
    order = order if len(order) == x.ndim else memory_order(x)
    return x.transpose(order), order, {}


def _lies_along(vector: Array, x: Value, axis: int) -> bool:
    shape = (1,) * (x.ndim - vector.ndim) + vector.shape
    return len(shape) == x.ndim and vector.size in (1, x.shape[axis]) and vector.size == shape[axis]


@lowers("qtool:Quantize", known=[1, 2])
def _quantize(b: Builder, node: Node, x: Value, scale: Array, zero: Array | None = None) -> Value:
    dtype = node.attrs["dtype"] if zero is None else zero.dtype
    quant = node.attrs.get("quant") or quant_from(scale, zero, dtype)
    order = None if is_per_tensor(quant) else _with_axis_last(node, x, quant)
    x, order, vectors = _source(b, node, x, order)
    if not isinstance(x, View) and not vectors:
        return quantized(x, quant).transpose(inverse(order))
    out = b.step("quantize", {"x": x}, b.new(x.shape, dtype), spec=Quantize(quant, **vectors))
    return out.transpose(inverse(order))


@lowers("qtool:DynamicQuantize")
def _dynamic_quantize(b: Builder, node: Node, x: Value) -> list[Value]:
    x, order, vectors = _source(b, node, x)
    out, params = b.new(x.shape, np.uint8), b.new((2,), np.float32)
    b.step("dynamic_quantize", {"x": x}, {"out": out, "params": params}, **vectors)
    codes = out.transpose(inverse(order))
    if not any(node.outputs[1:3]):
        return [codes, params, params, params]
    scale, zero = (b.reshape(params.sliced(0, slice(i, i + 1)), ()) for i in (0, 1))
    return [codes, scale, b.cast(zero, np.uint8), params]


@lowers("qtool:QuantizeRows")
def _quantize_rows(b: Builder, node: Node, x: Value) -> list[Value]:
    axis_in(x.ndim, -1)
    x, _, vectors = _source(b, node, x, tuple(range(x.ndim)))
    out, steps = b.new(x.shape, np.uint8), b.new((*x.shape[:-1], 1), np.float32)
    outputs = {"out": out, "steps": steps}
    b.step("quantize_rows", {"x": x}, outputs, spec=node.attrs["spec"], **vectors)
    return [out, steps]


@lowers("qtool:Dequantize", known=[1, 2])
def _dequantize(b: Builder, node: Node, x: Value, scale: Array, zero: Array | None = None) -> Value:
    quant = node.attrs.get("quant") or quant_from(scale, zero, x.dtype)
    order = memory_order(x) if is_per_tensor(quant) else _with_axis_last(node, x, quant)
    x = x.transpose(order)
    real: Value
    if isinstance(x, View):
        real = b.step("dequantize", {"x": x}, b.new(x.shape, np.float32), quant=quant)
    else:
        real = dequantized(x, quant)
    return b.cast(real.transpose(inverse(order)), scale.dtype)


@lowers("qtool:Lookup")
def _lookup(b: Builder, node: Node, x: Value) -> Value:
    table = node.attrs["table"]
    (x,), shape, order = b.aligned(x)
    out = b.step("lookup", {"x": x}, b.new(shape, table.dtype), table=table)
    return out.transpose(inverse(order))


@lowers("qtool:Add", "qtool:Mul")
def _binary(b: Builder, node: Node, left: Value, right: Value) -> Value:
    (left, right), shape, order = b.aligned(left, right)
    kernel = "add" if node.op == "qtool:Add" else "multiply"
    out = b.new(shape, node.attrs["out_quant"].dtype)
    return b.step(kernel, {"a": left, "b": right}, out, **node.attrs).transpose(inverse(order))


@lowers("qtool:Mean", known=[1])
def _mean(b: Builder, node: Node, x: Value, given: Array | None = None) -> Value:
    def sizes(axes: Sequence[int]) -> list[int]:
        return [x.shape[axis] for axis in axes]

    axes = reduced_axes(node, x.ndim, given)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    batch, count, width = prod(sizes(kept[:1])), prod(sizes(axes)), prod(sizes(kept[1:]))
    rows = b.reshape(x.transpose((*kept[:1], *axes, *kept[1:])), (batch, count, width))
    quants = {name: node.attrs[name] for name in ("x_quant", "out_quant")}
    out = b.new((batch, 1, width), quants["out_quant"].dtype)
    b.step("average_pool", {"x": rows}, out, window=Window((count,)), **quants)
    if not node.attrs.get("keepdims", 1):
        return b.reshape(out, sizes(kept))
    return b.reshape(out, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


@lowers("qtool:Embedding", known=[1])
def _embedding(b: Builder, node: Node, indices: Value, table: Array) -> Value:
    quant, out = node.attrs["quant"], b.new((*indices.shape, table.shape[1]), np.float32)
    scale = np.asarray(quant.scale, np.float32)
    return b.step(
        "embedding",
        {"indices": indices},
        out,
        table=table,
        scale=scale,
        zero_point=quant.zero_point,
    )
