"""Attention over a cache, rotary embedding, and the float products that go with them."""

from math import prod

import numpy as np

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Node
from qtool.engine.ops.glue import into_out
from qtool.engine.ops.registry import OPERATORS, lowers
from qtool.engine.ops.views import sliced, swap_last_axes
from qtool.engine.steps import Builder
from qtool.engine.view import Value
from qtool.kernels import FloatWeights
from qtool.signature import Array

CACHED_ATTENTION, FLOAT_MATMUL, ROTATE = (
    "qtool:CachedAttention",
    "qtool:FloatMatMul",
    "qtool:Rotate",
)
SCATTER = "qtool:Scatter"

_SWAP_HEADS = (0, 2, 1, 3)


@lowers(CACHED_ATTENTION)
def _attention(b: Builder, node: Node, q: Value, k: Value, v: Value, *lengths: Value) -> Value:
    """All are [1, tokens, heads, width], unless `heads_first`. Its work is counted for one key."""
    order = _SWAP_HEADS if node.attrs["heads_first"] else (0, 1, 2, 3)
    if any(x.dtype != np.float32 for x in (q, k, v)):
        raise ValueError("its cache is not float32")
    given = (x.transpose(order) for x in (q, k, v))
    inputs = {name: b.reshape(x, x.shape[1:]) for name, x in zip("qkv", given, strict=True)}
    tokens, heads, depth = inputs["q"].shape
    for name, size in zip(node.attrs["names"], (depth, v.shape[3]), strict=True):
        work = LayerWork(name, node.attrs["op_type"], tokens * heads * size, "float kernel")
        b.lowered.work.layers.append(work)
    out = b.new((tokens, heads, v.shape[3]), np.float32)
    spec = {key: node.attrs[key] for key in ("pasts", "window")}
    b.step("cached_attention", inputs, out, scale=node.attrs["scale"] or depth**-0.5, **spec)
    return b.reshape(out, (1, *out.shape)).transpose(order)


@lowers(ROTATE)
def _rotate(b: Builder, node: Node, x: Value, cos: Value, sin: Value) -> Value:
    """Rotary embedding. `cos` and `sin` are [batch, tokens, pairs].

    `x` is [batch, tokens, channels], or [batch, heads, tokens, width].
    """
    if x.ndim not in (3, 4) or cos.ndim != 3:
        raise ValueError(f"cannot rotate {list(x.shape)} by {list(cos.shape)}")
    pairs = (node.attrs.get("rotary_embedding_dim") or 0) // 2 or cos.shape[2]
    if x.ndim == 3:
        count = node.attrs.get("num_heads") or x.shape[2] // (2 * pairs)
        heads = b.reshape(x, (*x.shape[:2], count, x.shape[2] // count))
    else:
        heads = x.transpose(_SWAP_HEADS)
    cos, sin = (b.reshape(sliced(t, 2, slice(pairs)), (*t.shape[:2], 1, pairs)) for t in (cos, sin))
    if is_interleaved := node.attrs.get("interleaved"):
        halves = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        halves = slice(pairs), slice(pairs, 2 * pairs)
    real, imaginary = (sliced(heads, 3, half) for half in halves)
    parts = [
        b.map("Sub", b.map("Mul", real, cos), b.map("Mul", imaginary, sin)),
        b.map("Add", b.map("Mul", imaginary, cos), b.map("Mul", real, sin)),
    ]
    if is_interleaved:
        joined = _concat(b, [b.reshape(part, (*part.shape, 1)) for part in parts])
        parts = [b.reshape(joined, (*heads.shape[:3], 2 * pairs))]
    out = _concat(b, [*parts, sliced(heads, 3, slice(2 * pairs, None))])
    return b.reshape(out, x.shape) if x.ndim == 3 else out.transpose(_SWAP_HEADS)


def _concat(b: Builder, parts: list[Value]) -> Value:
    joined: Value = OPERATORS["Concat"].lower(b, Node("Concat", [], [], {"axis": -1}), *parts)
    return joined


@lowers(FLOAT_MATMUL)
def _float_matmul(b: Builder, node: Node, x: Value, y: Value | None = None) -> Value:
    """A layer with its `weights`, or frequencies times positions, which sums nothing."""
    out: Value
    if y is None:
        weights: FloatWeights = node.attrs["weights"]
        if x.dtype != np.float32 or x.shape[-1:] != (weights.depth,):
            raise ValueError(f"its input, {x.dtype} {list(x.shape)}, does not fit its weights")
        out = b.new((*x.shape[:-1], weights.columns), np.float32)
        b.step("float_gemm", {"x": x}, out, out.size * weights.depth, weights=weights)
    elif min(x.ndim, y.ndim) < 2 or not x.shape[-1] == y.shape[-2] == 1:
        raise ValueError(f"{node.name} is a float product that the engine has no kernel for")
    elif isinstance(x, np.ndarray):  # so that each token's results lie together
        out = swap_last_axes(b.map("Mul", swap_last_axes(y), swap_last_axes(x)))
    else:
        out = b.map("Mul", x, y)
    macs = prod(out.shape) * x.shape[-1]
    b.lowered.work.layers.append(
        LayerWork(node.name, node.attrs.get("op_type", "MatMul"), macs, "float kernel")
    )
    return out


@lowers(SCATTER)
def _scatter(b: Builder, node: Node, x: Value, indices: Value, updates: Value) -> Value:
    """ScatterND, with which many exports put the padding into their causal mask."""

    def scattered(x: Array, at: Array, updates: Array) -> Array:
        result = x.copy()
        result[tuple(np.moveaxis(at, -1, 0))] = updates
        return result

    return b.call(into_out(scattered), x, indices, updates)
