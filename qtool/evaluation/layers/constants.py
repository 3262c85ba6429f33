"""The numbers that a quantized file stands for: its weights, scales and table rows."""

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, constant, input_at, is_constant
from qtool.signature import Array

_PASSING = ("Cast", "DequantizeLinear", "Identity", "Mul", "QuantizeLinear", "Reshape", "Transpose")
_MAX_DEPTH = 8


class UnknownForm(Exception):
    """The file computes something in a way that the analysis does not know."""


def is_stored(value: ir.Value | None, depth: int = _MAX_DEPTH) -> bool:
    """Whether this is a constant, perhaps behind operators that decode or rearrange it."""
    if value is None or is_constant(value):
        return value is not None
    node = value.producer()
    if node is None or node.op_type not in _PASSING or not depth:
        return False
    return all(is_stored(source, depth - 1) for source in node.inputs if source is not None)


def evaluate(value: ir.Value | None, rows: Array | None = None, depth: int = _MAX_DEPTH) -> Array:
    """A stored value. With `rows`, an embedding lookup's result for these indices."""
    if (data := constant(value)) is not None:
        return data
    node = None if value is None else value.producer()
    if node is None or not depth:
        raise UnknownForm

    def at(index: int) -> Array:
        return evaluate(input_at(node, index), rows, depth - 1)

    match node.op_type:
        case "Identity":
            return at(0)
        case "Cast":
            return at(0).astype(ir.DataType(attribute(node, "to")).numpy())
        case "Reshape":
            return at(0).reshape(at(1))
        case "Transpose":
            return at(0).transpose(attribute(node, "perm"))
        case "Mul":
            return np.asarray(at(0) * at(1))
        case "Gather" if rows is not None:
            return np.asarray(at(0)[rows])
        case "DequantizeLinear" | "QuantizeLinear" if not attribute(node, "block_size", 0):
            zero_point = at(2) if input_at(node, 2) else np.zeros((), np.uint8)
            convert = dequantize if node.op_type == "DequantizeLinear" else _quantize
            return convert(at(0), at(1), zero_point, attribute(node, "axis", 1))
    raise UnknownForm


def dequantize(codes: Array, scale: Array, zero_point: Array, axis: int) -> Array:
    real = codes.astype(np.float32)
    if zero_point.any():
        real -= along(zero_point, axis, codes.ndim)
    real *= along(scale, axis, codes.ndim)
    return real


def along(vector: Array, axis: int, rank: int) -> Array:
    """Shaped to broadcast over this axis."""
    shape = () if vector.size == 1 else (-1, *[1] * (rank - 1 - axis % rank))
    return vector.astype(np.float32, copy=False).reshape(shape)


def _quantize(real: Array, scale: Array, zero_point: Array, axis: int) -> Array:
    limits = np.iinfo(zero_point.dtype)
    codes = np.rint(real / along(scale, axis, real.ndim)) + along(zero_point, axis, real.ndim)
    return np.asarray(np.clip(codes, limits.min, limits.max), zero_point.dtype)
