"""Specs as the keyword arguments that csrc/bindings/read_jobs.h reads."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qtool.errors import QtoolError
from qtool.kernels import _native, checks
from qtool.kernels.specs import Array, Epilogue, Quant, Quantize, ToCodes, ToFloat, Window

Arguments = dict[str, Any]
GELU = {None: 0, "erf": 1, "tanh": 2}


def padded(
    name: str, value: float | Array | None, channels: int, dtype: DTypeLike = np.float32
) -> Array:
    """A per-channel vector with slack after it. None is zero. Copy it before writing to it."""
    values = np.ravel(0 if value is None else value)
    if values.size == 1 and values[0] in (0, 1) and not np.signbit(values[0]):
        return _repeated(int(values[0]), channels, np.dtype(dtype))
    vector = np.empty(channels + _native.VECTOR_SLACK, dtype)
    vector[:] = values[0] if values.size else 0  # a scalar fills the slack too
    if values.size != 1:
        vector[:channels] = checks.broadcast(name, values, (channels,))
    return vector


@functools.lru_cache(maxsize=64)
def _repeated(value: int, channels: int, dtype: np.dtype[Any]) -> Array:
    vector = np.full(channels + _native.VECTOR_SLACK, value, dtype)
    vector.flags.writeable = False
    return vector


def is_uniform(*values: float | Array | None) -> bool:
    return all(value is None or np.size(value) == 1 for value in values)


def single(quant: Quant) -> tuple[np.float32, int]:
    """The scale and zero point of a tensor that has one of each."""
    if not is_uniform(quant.scale, quant.zero_point):
        raise QtoolError("This kernel needs one scale and one zero point for the whole tensor.")
    return np.float32(np.ravel(quant.scale)[0]), int(np.ravel(quant.zero_point)[0])


def codes(quant: Quant, zero_point: int | None = None) -> tuple[int, int, int, bool]:
    zero = single(quant)[1] if zero_point is None else zero_point
    return (zero, *quant.limits, np.dtype(quant.dtype) == np.int8)


def source(quant: Quant, params: Array | None = None) -> Arguments:
    scale, zero = single(quant)
    return {"x_scale": float(scale), "x_zero": zero, "params": params}


def ratio(numerator: np.float32, denominator: np.float32) -> float:
    with np.errstate(all="ignore"):
        return float(numerator / denominator)


def quantizer(spec: Quantize | None, channels: int) -> Arguments:
    if spec is None:
        return {}
    quant = spec.output
    one_zero = is_uniform(quant.zero_point)
    multiplier = 1 if spec.multiplier is None else spec.multiplier
    return {
        "shift": padded("shift", spec.shift, channels),
        "multiplier": padded("multiplier", multiplier, channels),
        "scales": padded("scale", quant.scale, channels),
        "zeros": None if one_zero else padded("zero point", quant.zero_point, channels),
        "quantized": codes(quant, int(np.ravel(quant.zero_point)[0]) if one_zero else 0),
    }


def addends(a: Quant, b: Quant, out: Quant) -> Arguments:
    (a_scale, a_zero), (b_scale, b_zero), (scale, _) = single(a), single(b), single(out)
    ratios = {"a_ratio": ratio(a_scale, scale), "b_ratio": ratio(b_scale, scale)}
    return {"a_zero": a_zero, "b_zero": b_zero, **ratios}


def table(entries: Array | None) -> Array | None:
    if entries is None:
        return None
    checks.expect("table", entries, (256,), np.uint8, np.int8)
    return np.ascontiguousarray(entries).view(np.uint8)


def epilogue(spec: Epilogue, columns: int) -> Arguments:
    if isinstance(spec, ToFloat):
        bias = padded("bias", spec.bias, columns)
        rest = quantizer(spec.quantize, columns)
        return {"kind": 2, "float_bias": bias, "gelu": GELU[spec.gelu], **rest}
    if not isinstance(spec, ToCodes):
        return {"kind": 0}
    scale = float(single(spec.output)[0])
    own = {
        "kind": 1,
        "output_scale": scale,
        "codes": codes(spec.output),
        "table": table(spec.table),
    }
    if spec.residual is None:
        return own
    both = addends(spec.output, spec.residual.input, spec.residual.output)
    return {**own, **both, "sum_codes": codes(spec.residual.output)}


def window(spec: Window, x: Array, out: Array) -> tuple[int, ...]:
    """Sizes and steps for three axes, whatever the window's rank."""
    rank = len(spec.kernel)
    sizes = x.shape[1:-1], out.shape[1:-1], spec.kernel, spec.strides, spec.dilations
    triples = [(1,) * (3 - rank) + field for field in sizes]
    triples += [(0,) * (3 - rank) + pads for pads in (spec.pads[:rank], spec.pads[rank:])]
    return tuple(number for triple in triples for number in triple)
