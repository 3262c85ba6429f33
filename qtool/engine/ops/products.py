"""Integer convolutions and matrix products. Their result is float, or int32 when asked."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Node
from qtool.engine.ops.codes import is_per_tensor, quant_from
from qtool.engine.ops.registry import lowers
from qtool.engine.ops.views import swap_last_axes
from qtool.engine.ops.windows import fitted, window_of
from qtool.engine.steps import Builder
from qtool.engine.view import Shape, Value, channels_last, inverse
from qtool.kernels import Backend, Epilogue, IntegerWeights, PreparedLayer, Quant, ToFloat, ToInt32

PRODUCTS = ("qtool:Conv", "qtool:MatMul")


class Operands(NamedTuple):
    """A product's inputs: names in the graph, and values when it is lowered.

    A MatMul's scales and zero points broadcast against their own operand. `params` come from
    DynamicQuantizeLinear, and stand in for a scale and a zero point. `row_steps` multiply the
    rows of a packed MatMul's result.
    """

    x: Any
    x_scale: Any = ""
    x_zero: Any = ""
    w: Any = ""
    w_scale: Any = ""
    w_zero: Any = ""
    bias: Any = ""
    x_params: Any = ""
    w_params: Any = ""
    row_steps: Any = ""


@dataclass(frozen=True)
class Packed:
    """A layer that the backend holds, and what lowering must still know of its weights."""

    layer: PreparedLayer
    x_dtype: np.dtype[Any]
    weight_shape: Shape


def pack(backend: Backend, node: Node, x_dtype: np.dtype[Any], given: Operands) -> Packed:
    x = quant_from(given.x_scale, given.x_zero, x_dtype)
    w = quant_from(given.w_scale, given.w_zero, given.w.dtype)
    bias = None if given.bias is None else given.bias.ravel()
    weights = IntegerWeights(given.w, w.scale, w.zero_point, bias)
    if not is_per_tensor(x):
        raise ValueError("its input has more than one scale or zero point")
    if node.op == "qtool:MatMul":
        layer = backend.gemm(x, weights, ToInt32())
    else:
        window = window_of(node.attrs, given.w.shape[2:])
        layer = backend.conv(x, weights, ToInt32(), window, node.attrs.get("group", 1))
    return Packed(layer, x_dtype, given.w.shape)


def _epilogue(node: Node) -> tuple[Epilogue, Any]:
    return (ToInt32(), np.int32) if node.attrs["result"] == np.int32 else (ToFloat(), np.float32)


def _count(b: Builder, node: Node, macs: int, width: int) -> int:
    """Layers that were merged into one product are reported apart, each with its columns."""
    for name, columns in node.attrs.get("parts") or [(node.name, width)]:
        share = macs * columns // max(width, 1)
        b.lowered.work.layers.append(LayerWork(name, node.attrs["op_type"], share, "int8 kernel"))
    return macs


def _layer(
    b: Builder, node: Node, packed: Packed, given: Operands, x: Value, shape: Shape, **spec: Any
) -> Value:
    if x.dtype != packed.x_dtype:
        raise ValueError(f"its input is {x.dtype} and its zero point is {packed.x_dtype}")
    epilogue, dtype = _epilogue(node)
    macs = _count(b, node, prod(shape[:-1]) * prod(packed.weight_shape), shape[-1])
    inputs = {"x": x, "params": given.x_params, "row_steps": given.row_steps}
    out = b.new(shape, dtype)
    b.step("layer", inputs, out, macs, layer=packed.layer, epilogue=epilogue, **spec)
    return b.cast(out, node.attrs["result"])


@lowers("qtool:Conv", known=[1, 2, 3, 4, 5, 6])
def _conv(b: Builder, node: Node, *operands: Any) -> Value:
    given = Operands(*operands)
    x = given.x
    packed = node.attrs.get("packed") or pack(b.backend, node, x.dtype, given)
    filters, depth, *kernel = packed.weight_shape
    if x.ndim != len(kernel) + 2 or x.shape[1] != depth * node.attrs.get("group", 1):
        raise ValueError(f"{list(x.shape)} does not fit its weights, {list(packed.weight_shape)}")
    window, x = fitted(node.attrs, kernel, x)
    order = channels_last(x.ndim)
    shape = (x.shape[0], *window.output_shape(x.shape[2:]), filters)
    out = _layer(b, node, packed, given, x.transpose(order), shape, pads=window.pads)
    return out.transpose(inverse(order))


@lowers("qtool:MatMul", known=[1, 2, 4, 5, 6])
def _matmul(b: Builder, node: Node, *operands: Any) -> Value:
    given, packed = Operands(*operands), node.attrs.get("packed")
    if packed is None:
        return b.cast(_unpacked_matmul(b, node, given), node.attrs["result"])
    depth, width = packed.weight_shape
    if given.x.shape[-1:] != (depth,):
        raise ValueError(f"cannot multiply {list(given.x.shape)} by {[depth, width]}")
    return _layer(b, node, packed, given, given.x, (*given.x.shape[:-1], width))


def _unpacked_matmul(b: Builder, node: Node, given: Operands) -> Value:
    """Two activations, stacked weights, or weights that are the model's inputs."""
    x = b.reshape(given.x, (1, *given.x.shape)) if given.x.ndim == 1 else given.x
    w = b.reshape(given.w, (*given.w.shape, 1)) if given.w.ndim == 1 else given.w
    if x.shape[-1] != w.shape[-2]:
        raise ValueError(f"cannot multiply {list(x.shape)} by {list(w.shape)}")
    stack = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    shape = (*stack, x.shape[-2], w.shape[-1])
    macs = _count(b, node, prod(shape) * x.shape[-1], shape[-1])
    left = quant_from(given.x_scale, given.x_zero, x.dtype)
    right = quant_from(given.w_scale, given.w_zero, w.dtype)
    per_column = all(
        p is None or p.size == (p.shape or (1,))[-1] for p in (given.w_scale, given.w_zero)
    )
    out: Value
    if is_per_tensor(left) and per_column and given.bias is None:
        epilogue, dtype = _epilogue(node)
        inputs = {"a": x, "b": w, "a_params": given.x_params, "b_params": given.w_params}
        out = b.new(shape, dtype)
        b.step("matmul", inputs, out, macs, a_quant=left, b_quant=right, epilogue=epilogue)
    else:
        out = _rescaled_matmul(b, node, given._replace(x=x, w=w), shape, macs)
    rows = shape[-2:-1] if given.x.ndim > 1 else ()
    return b.reshape(out, (*stack, *rows, *(shape[-1:] if given.w.ndim > 1 else ())))


def _rescaled_matmul(b: Builder, node: Node, given: Operands, shape: Shape, macs: int) -> Value:
    """Parameters per row or per matrix: multiply the raw codes, and correct the result after."""

    def parameter(value: Any, params: Any, index: int, per_row: bool) -> Any:
        if params is not None:
            return b.reshape(params.sliced(0, slice(index, index + 1)), ())
        value = np.array(1 - index) if value is None else value
        return value.reshape(-1, 1) if per_row and value.ndim == 1 else value

    def row_sums(codes: Value) -> Value:
        return b.call(lambda x, out: np.sum(x, -1, np.int32, out, keepdims=True), codes)

    x, w = given.x, given.w
    raw = {"a_quant": Quant(dtype=x.dtype), "b_quant": Quant(dtype=w.dtype), "epilogue": ToInt32()}
    total: Value = b.step("matmul", {"a": x, "b": w}, b.new(shape, np.int32), macs, **raw)
    x_zero = b.cast(parameter(given.x_zero, given.x_params, 1, True), np.int32)
    w_zero = b.cast(parameter(given.w_zero, given.w_params, 1, False), np.int32)
    centred = b.map("Sub", row_sums(x), b.map("Mul", x_zero, np.array(x.shape[-1], np.int32)))
    total = b.map("Sub", total, b.map("Mul", centred, w_zero))
    total = b.map("Sub", total, b.map("Mul", x_zero, swap_last_axes(row_sums(swap_last_axes(w)))))
    total = total if given.bias is None else b.map("Add", total, given.bias)
    if node.attrs["result"] == np.int32:
        return total
    x_scale = b.cast(parameter(given.x_scale, given.x_params, 0, True), np.float32)
    w_scale = b.cast(parameter(given.w_scale, given.w_params, 0, False), np.float32)
    return b.map("Mul", b.cast(total, np.float32), b.map("Mul", x_scale, w_scale))
