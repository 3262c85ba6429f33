"""reference/integer.py for XLA. Products are int8 x int8 with int32 sums."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qtool.kernels.reference import integer
from qtool.kernels.specs import Array as HostArray
from qtool.kernels.specs import Epilogue, Quant, Quantize, RowSteps, ToCodes, ToInt32, Window
from qtool.kernels.xla import floats
from qtool.kernels.xla.floats import Real, constant, single


class Signed(NamedTuple):
    """int8 codes, with their scale and their int32 zero point."""

    codes: Array
    scale: Real
    zero: Array


def signed(x: Array, quant: Quant, params: Array | None) -> Signed:
    scale, zero = constant(quant.scale), jnp.asarray(np.asarray(quant.zero_point, np.int32))
    if params is not None:
        low, high = Quant(dtype=quant.dtype).limits
        scale = floats.widen(params[0])
        zero = jnp.fmin(jnp.fmax(params[1], low), high).astype(jnp.int32)
    if x.dtype == np.uint8:
        x, zero = (x ^ np.uint8(128)).view(jnp.int8), zero - 128
    return Signed(x, scale, zero)


def centre(codes: Array, quant: Quant) -> Array:
    return codes.astype(jnp.int32) - np.asarray(quant.zero_point, np.int32)


def to_codes(steps: Array, quant: Quant) -> Array:
    low, high = quant.limits
    codes = jnp.rint(steps) + np.asarray(quant.zero_point, steps.dtype)
    return jnp.where(codes > low, jnp.minimum(codes, high), low).astype(np.dtype(quant.dtype))


def smooth(x: Real, spec: Quantize) -> Real:
    x = x if spec.shift is None else single(x + constant(spec.shift))
    return x if spec.multiplier is None else single(x * constant(spec.multiplier))


def quantize(x: Real, spec: Quantize | None) -> Array:
    """Codes, or float32 without a `spec`."""
    if spec is None:
        return floats.narrow(x)
    return to_codes(single(smooth(x, spec) / constant(spec.output.scale)), spec.output)


def real_of(whole: Array) -> Real:
    return single(whole.astype(jnp.float64))


def dequantize(x: Array, quant: Quant) -> Real:
    return single(real_of(centre(x, quant)) * constant(quant.scale))


def dynamic_quantize(x: Real) -> tuple[Array, Array]:
    """The codes, and the pair of scale and zero point."""
    low, high = jnp.where(x < 0, x, 0).min(initial=0), jnp.where(x > 0, x, 0).max(initial=0)
    scale = jnp.where(high > low, single(single(high - low) / 255), 1.0)
    zero = to_codes(single(-low / scale), Quant()).astype(jnp.float64)
    codes = to_codes(jnp.rint(single(x / scale)) + zero, Quant())
    return codes, floats.narrow(jnp.stack([scale, zero]))


def quantize_rows(x: Real, spec: RowSteps) -> tuple[Array, Array]:
    """The codes, and each row's step."""
    needed = single(jnp.where(x < 0, x * constant(spec.per_low), x * constant(spec.per_high)))
    least = constant(spec.least)
    steps = jnp.maximum(jnp.where(needed > 0, needed, 0).max(-1, keepdims=True, initial=0), least)
    return to_codes(single(x / steps), Quant(zero_point=spec.zero_point)), floats.narrow(steps)


def add(a: Array, b: Array, a_quant: Quant, b_quant: Quant, out: Quant) -> Array:
    left, right = (
        single(centre(codes, quant) * constant(integer.f32(quant.scale) / integer.f32(out.scale)))
        for codes, quant in ((a, a_quant), (b, b_quant))
    )
    return to_codes(single(left + right), out)


def multiply(a: Array, b: Array, a_quant: Quant, b_quant: Quant, out: Quant) -> Array:
    ratio = integer.f32(a_quant.scale) * integer.f32(b_quant.scale) / integer.f32(out.scale)
    return _rescale(centre(a, a_quant) * centre(b, b_quant), constant(ratio), out)


def _rescale(whole: Array, ratio: Real, out: Quant) -> Array:
    """One product that goes straight to rounding is safe in float32, which a GPU does faster."""
    return to_codes(whole.astype(jnp.float32) * ratio.astype(jnp.float32), out)


def lookup(x: Array, table: HostArray) -> Array:
    return jnp.asarray(table)[x.view(jnp.uint8).astype(jnp.int32)]


def dot(a: Array, a_zero: Array, b: Array, b_zero: Array | None, b_sums: Array) -> Array:
    """`(a - a_zero) @ (b - b_zero)`, given the sums of b's columns."""
    sums = jnp.matmul(a, b, preferred_element_type=jnp.int32) - a_zero * b_sums
    if b_zero is None:
        return sums
    return sums - (a.sum(-1, jnp.int32, keepdims=True) - a_zero * a.shape[-1]) * b_zero


def taps(x: Array, window: Window, fill: Array | int) -> Iterator[Array]:
    edges = [(*edge, 0) for edge in integer.padding(x.shape, window)]
    padded = jax.lax.pad(x, jnp.asarray(fill).astype(x.dtype), edges)
    for _, where in integer.tap_slices(x.shape, window):
        yield padded[where]


def finish(
    sums: Array, step: Real, epilogue: Epilogue, residual: Array | None, rows: Array | None = None
) -> Array:
    if isinstance(epilogue, ToInt32):
        return sums
    if isinstance(epilogue, ToCodes):
        codes = _rescale(sums, single(step / constant(epilogue.output.scale)), epilogue.output)
        if epilogue.residual is not None and residual is not None:
            other = epilogue.residual
            codes = add(codes, residual, epilogue.output, other.input, other.output)
        return codes if epilogue.table is None else lookup(codes, epilogue.table)
    real = single(real_of(sums) * step)
    real = real if rows is None else single(real * floats.widen(rows))
    real = real if epilogue.bias is None else single(real + constant(epilogue.bias))
    real = real if residual is None else single(real + floats.widen(residual))
    real = real if epilogue.gelu is None else floats.gelu(real, epilogue.gelu)
    return quantize(real, epilogue.quantize)


def max_pool(x: Array, window: Window) -> Array:
    return _reduce_windows(x, window, int(np.iinfo(x.dtype).min), jax.lax.max)


def average_pool(
    x: Array, window: Window, x_quant: Quant, out: Quant, count_padding: bool
) -> Array:
    sums = _reduce_windows(centre(x, x_quant), window, 0, jax.lax.add)
    ratio = integer.average_ratio(x.shape, window, x_quant, out, count_padding)
    return _rescale(sums, constant(ratio), out)


def _reduce_windows(
    x: Array, window: Window, start: int, combine: Callable[[Array, Array], Array]
) -> Array:
    shape = window.output_shape(x.shape[1:-1])
    reduced: Array = jax.lax.reduce_window(
        x,
        np.array(start, x.dtype),
        combine,
        (1, *window.kernel, 1),
        (1, *window.strides, 1),
        integer.padding(x.shape, window),
        window_dilation=(1, *window.dilations, 1),
    )
    return reduced[(slice(None), *map(slice, shape))]
