"""Small operators between kernels, run by NumPy: masks, positions, pooled embeddings."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from qtool.engine.graph import Node
from qtool.engine.ops import elementwise
from qtool.engine.ops.registry import axis_in, integers, lowers
from qtool.engine.steps import Builder
from qtool.engine.view import Value, View, inverse
from qtool.graph.limits import check_size
from qtool.signature import Array

_REDUCERS: dict[str, np.ufunc] = {
    "ReduceMax": np.maximum,
    "ReduceMin": np.minimum,
    "ReduceProd": np.multiply,
    "ReduceSum": np.add,
}


@lowers(
    *elementwise.ELEMENTWISE - elementwise.SLOW,
    accepts=lambda graph, node: "broadcast" not in node.attrs,  # the rule before opset 7
)
def _elementwise(b: Builder, node: Node, *operands: Value) -> Value:
    return b.map(node.op, *operands, attrs=node.attrs)


@lowers("Cast", accepts=lambda graph, node: elementwise.is_plain(elementwise.cast_type(node.attrs)))
def _cast(b: Builder, node: Node, x: Value) -> Value:
    return b.cast(x, elementwise.cast_type(node.attrs))


@lowers("CastLike")
def _cast_like(b: Builder, node: Node, x: Value, like: Value) -> Value:
    return b.cast(x, like.dtype)


@lowers("Sigmoid")
def _sigmoid(b: Builder, node: Node, x: Value) -> Value:
    if x.dtype != np.float32 or not isinstance(x, View):
        return b.map(node.op, x)
    (x,), shape, order = b.aligned(x)
    return b.step("sigmoid", {"x": x}, b.new(shape, np.float32)).transpose(inverse(order))


@lowers("Relu")
def _relu(b: Builder, node: Node, x: Value) -> Value:
    return b.map("Max", x, np.zeros((), x.dtype))


@lowers("Clip")
def _clip(b: Builder, node: Node, x: Value, low: Any = None, high: Any = None) -> Value:
    for op, name, bound in (("Max", "min", low), ("Min", "max", high)):
        if name in node.attrs:
            bound = np.array(node.attrs[name], x.dtype)
        x = x if bound is None else b.map(op, x, b.reshape(bound, ()))
    return x


@lowers(
    "BatchNormalization",
    accepts=lambda graph, node: len(node.outputs) == 1 and node.attrs.get("spatial", 1) == 1,
)
def _batch_norm(b: Builder, node: Node, x: Value, *statistics: Value) -> Value:
    ones = [1] * (x.ndim - 2)
    gamma, beta, mean, variance = (
        b.reshape(b.cast(vector, x.dtype), (vector.size, *ones)) for vector in statistics
    )
    epsilon = np.array(node.attrs.get("epsilon", 1e-5), x.dtype)
    gain = b.map("Div", gamma, b.map("Sqrt", b.map("Add", variance, epsilon)))
    return b.map("Add", b.map("Mul", x, gain), b.map("Sub", beta, b.map("Mul", mean, gain)))


@lowers("Range", known=[0, 1, 2])
def _range(b: Builder, node: Node, start: Array, limit: Array, delta: Array) -> Value:
    check_size(node.name, [int((limit.item() - start.item()) / delta.item())])
    return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)


@lowers(
    "ConstantOfShape",
    known=[0],
    accepts=lambda graph, node: elementwise.is_plain(node.attrs.get("value", np.zeros(1)).dtype),
)
def _constant_of_shape(b: Builder, node: Node, shape: Array) -> Value:
    check_size(node.name, shape.tolist())
    fill = node.attrs.get("value", np.zeros((), np.float32))
    return np.broadcast_to(fill.reshape(()), shape.tolist())


def reduced_axes(node: Node, rank: int, given: Array | None) -> tuple[int, ...]:
    if node.attrs.get("spatial") or node.op == "GlobalAveragePool":
        return tuple(range(2, rank))
    everything = () if node.attrs.get("noop_with_empty_axes") else range(rank)
    return tuple(sorted(axis_in(rank, a) for a in integers(node, "axes", given) or everything))


@lowers(*_REDUCERS, "GlobalAveragePool", "ReduceL2", "ReduceMean", known=[1])
def _reduce(b: Builder, node: Node, x: Value, given: Array | None = None) -> Value:
    axes, dtype = reduced_axes(node, x.ndim, given), x.dtype
    reducer, keep = _REDUCERS.get(node.op, np.add), bool(node.attrs.get("keepdims", 1))
    x = b.cast(x, np.float32) if dtype == np.float16 else x
    options: dict[str, Any] = {"keepdims": keep, "dtype": x.dtype}
    if reducer.identity is None and x.size == 0:
        options["initial"] = _extreme(x.dtype, highest=reducer is np.minimum)
    terms = b.map("Mul", x, x) if node.op == "ReduceL2" else x
    total = b.call(lambda x, out: reducer.reduce(x, axes, out=out, **options), terms)
    if node.op == "ReduceL2":
        total = b.map("Sqrt", total)
    elif node.op not in _REDUCERS:
        total = b.map("Div", total, np.array(prod(x.shape[axis] for axis in axes), x.dtype))
    return b.cast(total, dtype)


def _extreme(dtype: np.dtype[Any], highest: bool) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if dtype.kind == "b" else np.inf if highest else -np.inf


def into_out(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*operands: Array, out: Array | None) -> Any:
        result = function(*operands)
        return result if out is None else np.copyto(out, result)

    return run


@lowers(
    "CumSum",
    known=[1],
    accepts=lambda graph, node: not (node.attrs.get("exclusive") or node.attrs.get("reverse")),
)
def _cumulative_sum(b: Builder, node: Node, x: Value, axis: Array) -> Value:
    return b.call(lambda x, out: np.cumsum(x, axis.item(), x.dtype, out), x)


@lowers("Trilu", known=[1])
def _triangle(b: Builder, node: Node, x: Value, shift: Array | None = None) -> Value:
    keep = np.triu if node.attrs.get("upper", 1) else np.tril
    kept = keep(np.ones(x.shape[-2:], bool), 0 if shift is None else shift.item())
    return b.map("Where", kept, x, np.zeros((), x.dtype))


@lowers("GatherND", accepts=lambda graph, node: not node.attrs.get("batch_dims"))
def _gather_nd(b: Builder, node: Node, x: Value, indices: Value) -> Value:
    return b.call(into_out(lambda x, at: x[tuple(np.moveaxis(at, -1, 0))]), x, indices)


@lowers("GatherElements")
def _gather_elements(b: Builder, node: Node, x: Value, indices: Value) -> Value:
    axis = axis_in(x.ndim, node.attrs.get("axis", 0))
    part = tuple(slice(None if a == axis else size) for a, size in enumerate(indices.shape))
    return b.call(into_out(lambda x, at: np.take_along_axis(x[part], at, axis)), x, indices)


@lowers("ArgMax", accepts=lambda graph, node: not node.attrs.get("select_last_index"))
def _arg_max(b: Builder, node: Node, x: Value) -> Value:
    axis, keep = node.attrs.get("axis", 0), bool(node.attrs.get("keepdims", 1))
    return b.cast(b.call(lambda x, out: np.argmax(x, axis, out, keepdims=keep), x), np.int64)
