"""Quantizing, dequantizing and casting 4-bit or blocked activations, in NumPy."""

from typing import Any

import numpy as np

from qtool.engine.graph import Node
from qtool.engine.ops.elementwise import NIBBLES
from qtool.engine.ops.glue import into_out
from qtool.engine.ops.registry import axis_in, lowers
from qtool.engine.steps import Builder
from qtool.engine.view import Value
from qtool.signature import Array

CAST, FROM_CODES, TO_CODES = "qtool:CastCodes", "qtool:FromCodes", "qtool:ToCodes"


def _spread(node: Node, x: Array, parameter: Array) -> Array:
    """Scales or zero points, as float32 that broadcast against `x`."""
    parameter = parameter.astype(np.float32)
    if parameter.size == 1:
        return parameter.reshape(())
    axis, size = axis_in(x.ndim, node.attrs.get("axis", 1)), node.attrs.get("block_size")
    if not size:
        return parameter.reshape([n if a == axis else 1 for a, n in enumerate(x.shape)])
    needed = tuple(-(-n // size) if a == axis else n for a, n in enumerate(x.shape))
    if parameter.shape != needed:
        raise ValueError(f"its blocks need {list(needed)} scales, not {list(parameter.shape)}")
    return np.asarray(parameter.take(np.arange(x.shape[axis]) // size, axis))


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype in NIBBLES:
        return (0, 15) if dtype.name == "uint4" else (-8, 7)
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@lowers(TO_CODES)
def _to_codes(b: Builder, node: Node, *operands: Any) -> Value:
    dtype = node.attrs["result"]
    low, high = _limits(dtype)

    def compute(x: Array, scale: Array, zero: Array | None = None) -> Array:
        codes = np.rint(x.astype(np.float32) / _spread(node, x, scale))
        codes = codes if zero is None else codes + _spread(node, x, zero)
        return np.asarray(np.fmin(np.fmax(codes, low), high)).astype(dtype)

    return b.call(into_out(compute), *(x for x in operands if x is not None))


@lowers(FROM_CODES)
def _from_codes(b: Builder, node: Node, *operands: Any) -> Value:
    dtype = operands[1].dtype if node.attrs["result"] is None else node.attrs["result"]

    def compute(x: Array, scale: Array, zero: Array | None = None) -> Array:
        steps = x.astype(np.float32) - (0 if zero is None else _spread(node, x, zero))
        return np.asarray(steps * _spread(node, x, scale), dtype)

    return b.call(into_out(compute), *(x for x in operands if x is not None))


@lowers(CAST)
def _cast(b: Builder, node: Node, x: Value) -> Value:
    dtype = node.attrs["result"]

    def compute(x: Array) -> Array:
        if x.dtype in NIBBLES:
            return x.astype(np.int8).astype(dtype)
        if x.dtype.kind != "f":
            return x.astype(np.int8).astype(dtype)
        # Rounded as in ONNX Runtime. Out of range is undefined; ONNX's tests expect `astype`'s.
        return np.asarray(np.trunc(x + np.copysign(0.5, x, dtype=np.float64))).astype(dtype)

    return b.call(into_out(compute), x)
