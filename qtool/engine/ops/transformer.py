"""The float kernels between a transformer's int8 layers. They compute in float32."""

from math import prod
from typing import Any

import numpy as np

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Node
from qtool.engine.ops.registry import OPERATORS, axis_in, lowers
from qtool.engine.ops.views import broadcast, swap_last_axes
from qtool.engine.steps import Builder, memory_order
from qtool.engine.view import Value, inverse, joint_shape
from qtool.kernels import LayerNorm


def _along(b: Builder, kernel: str, x: Value, axis: int, trailing: bool, **spec: Any) -> Value:
    """Run a kernel over one axis, or over that and all `trailing` ones together."""
    axis, real = axis_in(x.ndim, axis), b.cast(x, np.float32)
    if trailing and axis != x.ndim - 1:
        rows = b.reshape(real, (prod(x.shape[:axis]), prod(x.shape[axis:])))
        return b.cast(b.reshape(_along(b, kernel, rows, -1, False, **spec), x.shape), x.dtype)
    order = (*(a for a in memory_order(real) if a != axis), axis)
    real = real.transpose(order)
    out = b.step(kernel, {"x": real}, b.new(real.shape, np.float32), **spec)
    return b.cast(out.transpose(inverse(order)), x.dtype)


@lowers("Softmax", "qtool:Softmax")
def _softmax(b: Builder, node: Node, x: Value) -> Value:
    flattens = node.attrs.get("opset", b.opset) < 13
    return _along(b, "softmax", x, node.attrs.get("axis", 1 if flattens else -1), flattens)


@lowers("qtool:LayerNorm")
def _layer_norm(b: Builder, node: Node, x: Value, gamma: Any = None, beta: Any = None) -> Value:
    axis, trailing = axis_in(x.ndim, node.attrs["axis"]), node.attrs["trailing"]
    epsilon, shape = node.attrs["epsilon"], x.shape[axis:] if trailing else (x.shape[axis],)
    centred = node.attrs.get("centred", True)

    def fits(vector: Any) -> bool:
        return isinstance(vector, np.ndarray) and vector.shape == shape == x.shape[axis:]

    if fits(gamma) and (beta is None or fits(beta)):
        shift = None if beta is None else beta.astype(np.float32, copy=False).ravel()
        spec = LayerNorm(
            gamma.astype(np.float32, copy=False).ravel(), shift, epsilon, centred=centred
        )
        return _along(b, "layer_norm", x, axis, trailing, spec=spec)
    spec = LayerNorm(np.ones(prod(shape), np.float32), None, epsilon, centred=centred)
    y = _along(b, "layer_norm", x, axis, trailing, spec=spec)
    y = y if gamma is None else b.map("Mul", y, gamma)
    return y if beta is None else b.map("Add", y, beta)


@lowers("qtool:Gelu")
def _gelu(b: Builder, node: Node, x: Value) -> Value:
    (real,), shape, order = b.aligned(b.cast(x, np.float32))
    out = b.step("gelu", {"x": real}, b.new(shape, np.float32), kind=node.attrs["kind"])
    return b.cast(out.transpose(inverse(order)), x.dtype)


def _attend(
    b: Builder, node: Node, q: Value, k: Value, v: Value, mask: Value | None, scale: float
) -> Value:
    """All are [..., tokens, width], and their leading axes broadcast."""
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"cannot attend with {list(q.shape)}, {list(k.shape)}, {list(v.shape)}")
    given = [x for x in (q, k, v, mask) if x is not None]
    stack = joint_shape(*(x.shape[:-2] for x in given))
    batch, heads = prod(stack[:-1]), prod(stack[-1:])
    (queries, depth), (keys, width) = q.shape[-2:], v.shape[-2:]

    def as_heads(x: Value, *sizes: int) -> Value:
        whole = broadcast(b.cast(x, np.float32), (*stack, *sizes))
        return b.reshape(whole, (batch, heads, *sizes))

    inputs = {name: as_heads(x, *x.shape[-2:]) for name, x in zip("qkv", (q, k, v), strict=True)}
    if mask is not None:
        joint_shape(mask.shape, (*stack, queries, keys))
        inputs["mask"] = as_heads(mask, queries, keys)
    pairs = batch * heads * queries * keys
    for name, size in zip(node.attrs["names"], (depth, width), strict=True):
        b.lowered.work.layers.append(
            LayerWork(name, node.attrs["op_type"], pairs * size, "float kernel")
        )
    # Heads are stored side by side, so joining them afterwards moves nothing.
    out = b.new((batch, queries, heads, width), np.float32).transpose((0, 2, 1, 3))
    b.step("attention", inputs, out, pairs * (depth + width), scale=scale)
    return b.cast(b.reshape(out, (*stack, queries, width)), v.dtype)


@lowers("qtool:Attention")
def _spelled_out(b: Builder, node: Node, q: Value, k_t: Value, v: Value, *masks: Value) -> Value:
    mask = masks[0] if masks else None
    for another in masks[1:]:
        mask = b.map("Add", masks[0] if mask is None else mask, another)
    rank, scale = max(x.ndim for x in (q, k_t, *masks)), node.attrs["scale"]
    if node.attrs["axis"] in (-1, rank - 1) and min(q.ndim, k_t.ndim, v.ndim) >= 2:
        return _attend(b, node, q, swap_last_axes(k_t), v, mask, scale)
    # It looked like attention until the ranks were known.
    scores = b.call(np.matmul, q, k_t)
    scores = b.map("Mul", scores, np.array(scale, scores.dtype))
    scores = scores if mask is None else b.map("Add", scores, mask)
    weights = _along(b, "softmax", scores, node.attrs["axis"], b.opset < 13)
    out = b.call(np.matmul, weights, v)
    works = scores.size * q.shape[-1], out.size * weights.shape[-1]
    for name, macs in zip(node.attrs["names"], works, strict=True):
        b.lowered.work.layers.append(LayerWork(name, "MatMul", macs, "float kernel"))
    return out


@lowers("qtool:MultiHeadAttention")
def _operator(b: Builder, node: Node, q: Value, k: Value, v: Value, mask: Any = None) -> Value:
    """ONNX's own Attention, without a cache."""
    joined, zero = q.ndim == 3, np.zeros((), np.float32)
    if joined:
        counts = node.attrs["q_num_heads"], node.attrs["kv_num_heads"], node.attrs["kv_num_heads"]
        q, k, v = (
            b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)).transpose((0, 2, 1, 3))
            for x, heads in zip((q, k, v), counts, strict=True)
        )
    batch, heads, queries, depth = q.shape
    if k.shape[1] != heads:
        k, v = (_repeat_heads(b, x, heads) for x in (k, v))
    if mask is not None and mask.dtype == bool:
        mask = b.map("Where", mask, zero, zero - np.inf)
    elif mask is not None and mask.dtype.kind == "f":
        # To ONNX Runtime the lowest float masks too, and a query with no key left gives zeros.
        hidden = b.map("Equal", mask, np.array(np.finfo(mask.dtype).min))
        mask = b.map("Where", hidden, np.array(-np.inf, mask.dtype), mask)
    if mask is not None and b.opset >= 24 and (missing := k.shape[2] - mask.shape[-1]) > 0:
        ends = np.array([0] * (2 * mask.ndim - 1) + [missing])
        pad = Node("Pad", [], [])
        mask = OPERATORS[pad.op].lower(b, pad, b.cast(mask, np.float32), ends, zero - np.inf)
    if node.attrs.get("is_causal"):
        causal = np.where(np.tri(queries, k.shape[2], dtype=bool), zero, zero - np.inf)
        mask = causal if mask is None else b.map("Add", b.cast(mask, np.float32), causal)
    out = _attend(b, node, q, k, v, mask, node.attrs.get("scale", depth**-0.5))
    if not joined:
        return out
    return b.reshape(out.transpose((0, 2, 1, 3)), (batch, queries, heads * out.shape[3]))


def _repeat_heads(b: Builder, x: Value, heads: int) -> Value:
    batch, groups, *rest = x.shape
    spread = broadcast(
        b.reshape(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest)
    )
    return b.reshape(spread, (batch, heads, *rest))
