"""ONNX's elementwise operators in NumPy, for folding, lookup tables and glue between kernels."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from qtool.engine.importer import dtype_of
from qtool.signature import Array

Attributes = Mapping[str, Any]
Function = Callable[..., Any]

NIBBLES = (np.dtype(ml_dtypes.uint4), np.dtype(ml_dtypes.int4))

UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


def cast_type(attrs: Attributes) -> np.dtype[Any]:
    return dtype_of(attrs["to"])


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether NumPy itself computes with this type: not strings, bfloat16, float8 or int4."""
    return issubclass(dtype.type, np.integer | np.floating | np.bool_)


def _divide(attrs: Attributes, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _clip(attrs: Attributes, x: Array, low: Any = None, high: Any = None) -> Any:
    low, high = attrs.get("min", low), attrs.get("max", high)
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _power(attrs: Attributes, x: Array, exponent: Array) -> Any:
    if exponent.ndim == 0 and exponent == 2:
        return x * x
    return np.power(x, exponent, dtype=np.float64).astype(x.dtype)


def _hard_sigmoid(attrs: Attributes, x: Array) -> Any:
    return np.clip(x * attrs.get("alpha", 0.2) + attrs.get("beta", 0.5), 0, 1)


_ARITHMETIC: dict[str, Function] = {
    "BitShift": lambda attrs, x, by: x << by if attrs.get("direction") == "LEFT" else x >> by,
    "Cast": lambda attrs, x: x.astype(cast_type(attrs)),
    "CastLike": lambda attrs, x, like: x.astype(like.dtype),
    "Clip": _clip,
    "Div": _divide,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda attrs, x: x * _hard_sigmoid({"alpha": 1 / 6}, x),
    "LeakyRelu": lambda attrs, x: np.where(x < 0, x * attrs.get("alpha", 0.01), x),
    "Max": lambda attrs, *xs: functools.reduce(np.maximum, xs),
    "Min": lambda attrs, *xs: functools.reduce(np.minimum, xs),
    "Mod": lambda attrs, a, b: np.fmod(a, b) if attrs.get("fmod") else np.mod(a, b),
    "PRelu": lambda attrs, x, slope: np.where(x < 0, x * slope, x),
    "Pow": _power,
    "Relu": lambda attrs, x: np.maximum(x, 0),
    "Softsign": lambda attrs, x: x / (1 + np.abs(x)),
    "Sum": lambda attrs, *xs: functools.reduce(np.add, xs),
    "Where": lambda attrs, condition, a, b: np.where(condition, a, b),
}

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _gelu(attrs: Attributes, x: Array) -> Any:
    if attrs.get("approximate") == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def _selu(attrs: Attributes, x: Array) -> Any:
    negative = attrs.get("alpha", 1.6732632423543772) * np.expm1(x)
    return attrs.get("gamma", 1.0507009873554805) * np.where(x > 0, x, negative)


# NumPy's float32 versions differ between CPUs in the last bit, so these are worked in float64.
_TRANSCENDENTAL: dict[str, Function] = {
    "Cos": lambda attrs, x: np.cos(x),
    "Elu": lambda attrs, x: np.where(x > 0, x, attrs.get("alpha", 1.0) * np.expm1(x)),
    "Erf": lambda attrs, x: _erf(x),
    "Exp": lambda attrs, x: np.exp(x),
    "Gelu": _gelu,
    "Log": lambda attrs, x: np.log(x),
    "Mish": lambda attrs, x: x * np.tanh(np.logaddexp(0, x)),
    "Selu": _selu,
    "Sigmoid": lambda attrs, x: 1 / (1 + np.exp(-x)),
    "Sin": lambda attrs, x: np.sin(x),
    "Softplus": lambda attrs, x: np.logaddexp(0, x),
    "Swish": lambda attrs, x: x / (1 + np.exp(-attrs.get("alpha", 1.0) * x)),
    "Tanh": lambda attrs, x: np.tanh(x),
}

ELEMENTWISE = frozenset({*UFUNCS, *_ARITHMETIC, *_TRANSCENDENTAL})
SLOW = frozenset({"Elu", "Erf", "Mish", "Selu", "Softplus"})
"""Quick enough for a table of 256 entries, but not for a whole tensor."""


def ufunc_for(op: str, dtype: np.dtype[Any], operands: int) -> np.ufunc | None:
    """A function that can write the operator's result in place, if there is one."""
    if op == "Div" and dtype.kind == "f":
        return np.divide
    binary: dict[str, np.ufunc] = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}
    return binary[op] if op in binary and operands == 2 else UFUNCS.get(op)


@functools.cache
def result_type(op: str, *dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """For any operator but Cast."""
    return evaluate(op, {}, *(np.ones((), dtype) for dtype in dtypes)).dtype


def evaluate(op: str, attrs: Attributes, *operands: Any) -> Array:
    if op in UFUNCS:
        return np.asarray(UFUNCS[op](*operands))
    if op in _ARITHMETIC:
        return np.asarray(_ARITHMETIC[op](attrs, *operands))
    (x,) = operands
    return np.asarray(_TRANSCENDENTAL[op](attrs, x.astype(np.float64)), x.dtype)
