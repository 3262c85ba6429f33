"""Integer kernels: exact sums, then float32 operations in a fixed order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qtool.kernels.reference import floats
from qtool.kernels.specs import (
    Array,
    Epilogue,
    Quant,
    Quantize,
    RowSteps,
    ToCodes,
    ToFloat,
    ToInt32,
    Window,
)


def f32(value: float | Array) -> Array:
    return np.asarray(value, np.float32)


def with_params(quant: Quant, params: Array | None) -> Quant:
    """`quant` with the scale and zero point that `params` holds now."""
    if params is None:
        return quant
    low, high = Quant(dtype=quant.dtype).limits
    zero_point = int(np.fmin(np.fmax(params[1], low), high))
    return replace(quant, scale=float(params[0]), zero_point=zero_point)


def centre(codes: Array, zero_point: int | Array) -> Array:
    return codes.astype(np.int32) - np.asarray(zero_point, np.int32)


def to_codes(steps: Array, quant: Quant) -> Array:
    """The one rounding rule: ties to even, add the zero point, clamp."""
    low, high = quant.limits
    codes = np.rint(steps).astype(np.float64) + quant.zero_point
    return np.asarray(np.fmin(np.fmax(codes, low), high)).astype(quant.dtype)


def smooth(x: Array, shift: Array | None, multiplier: Array | None) -> Array:
    x = x if shift is None else x + f32(shift)
    return x if multiplier is None else x * f32(multiplier)


def quantize(x: Array, spec: Quantize) -> Array:
    return to_codes(smooth(x, spec.shift, spec.multiplier) / f32(spec.output.scale), spec.output)


def dequantize(x: Array, quant: Quant) -> Array:
    return f32(f32(centre(x, quant.zero_point)) * f32(quant.scale))


def dynamic_quant(x: Array) -> Quant:
    """The parameters that ONNX's DynamicQuantizeLinear chooses. NaN is passed over."""
    low = np.fmin.reduce(x, axis=None, initial=np.float32(0))
    high = np.fmax.reduce(x, axis=None, initial=np.float32(0))
    scale = (high - low) / np.float32(255) if high > low else np.float32(1)
    return Quant(float(scale), int(to_codes(-low / scale, Quant())))


def row_steps(x: Array, spec: RowSteps) -> Array:
    needed = np.fmax(x * f32(spec.per_low), x * f32(spec.per_high))
    return f32(np.fmax.reduce(needed, axis=-1, keepdims=True, initial=f32(spec.least)))


def add(a: Array, b: Array, a_quant: Quant, b_quant: Quant, out: Quant) -> Array:
    left, right = (
        f32(centre(codes, quant.zero_point)) * (f32(quant.scale) / f32(out.scale))
        for codes, quant in ((a, a_quant), (b, b_quant))
    )
    return to_codes(left + right, out)


def multiply(a: Array, b: Array, a_quant: Quant, b_quant: Quant, out: Quant) -> Array:
    products = centre(a, a_quant.zero_point) * centre(b, b_quant.zero_point)
    return to_codes(f32(products) * (f32(a_quant.scale) * f32(b_quant.scale) / f32(out.scale)), out)


def lookup(x: Array, table: Array) -> Array:
    result: Array = table[x.view(np.uint8)]
    return result


def dot(a: Array, b: Array) -> Array:
    """`a @ b` of centred codes, modulo 2**32. float64 holds every sum exactly."""
    sums: Array = a.astype(np.float64) @ b.astype(np.float64)
    return sums.astype(np.int64).astype(np.int32)


def padding(shape: tuple[int, ...], window: Window) -> list[tuple[int, int]]:
    """What each axis of [batch, *spatial, C] needs at its ends for every window to fit."""
    spatial = shape[1:-1]
    axes = zip(
        window.output_shape(spatial), window.strides, window.kernel, window.dilations, strict=True
    )
    reach = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in axes]
    pads = [
        (before, max(needed - before - size, 0))
        for before, needed, size in zip(window.pads, reach, spatial, strict=False)
    ]
    return [(0, 0), *pads, (0, 0)]


def tap_slices(
    shape: tuple[int, ...], window: Window
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """For each kernel position, what it sees of the padded input at every output position."""
    axes = list(
        zip(window.output_shape(shape[1:-1]), window.strides, window.dilations, strict=True)
    )
    for tap in np.ndindex(window.kernel):
        where = [
            slice(t * d, t * d + (n - 1) * s + 1, s) for t, (n, s, d) in zip(tap, axes, strict=True)
        ]
        yield tap, (slice(None), *where)


def taps(x: Array, window: Window, fill: int) -> Iterator[Array]:
    padded = np.pad(x, padding(x.shape, window), constant_values=fill)
    return (padded[where] for _, where in tap_slices(x.shape, window))


def convolve(x: Array, weights: Array, window: Window, groups: int) -> Array:
    """Centred [batch, *spatial, C] with centred [N, C / groups, *kernel], modulo 2**32."""
    columns, depth = weights.shape[:2]
    by_tap = weights.reshape(columns, depth, -1)
    total = np.zeros((len(x), *window.output_shape(x.shape[1:-1]), columns), np.int32)
    for tap, seen in enumerate(taps(x, window, 0)):
        tap_weights = by_tap[..., tap]
        if depth == 1 and columns == groups:
            total += seen * tap_weights[:, 0]
        else:
            rows = seen.reshape(-1, groups, depth).swapaxes(0, 1)
            sums = dot(rows, tap_weights.reshape(groups, -1, depth).swapaxes(1, 2))
            total += sums.swapaxes(0, 1).reshape(total.shape)
    return total


def finish(
    sums: Array, step: Array, epilogue: Epilogue, residual: Array | None, rows: Array | None = None
) -> Array:
    """Apply an epilogue to int32 sums, bias included, whose unit is the real number `step`."""
    if isinstance(epilogue, ToInt32):
        return sums
    if isinstance(epilogue, ToCodes):
        codes = to_codes(f32(sums) * (step / f32(epilogue.output.scale)), epilogue.output)
        if epilogue.residual is not None and residual is not None:
            other = epilogue.residual
            codes = add(codes, residual, epilogue.output, other.input, other.output)
        return codes if epilogue.table is None else lookup(codes, epilogue.table)
    real = f32(sums) * step if rows is None else f32(sums) * step * rows
    return finish_real(real, epilogue, residual)


def finish_real(real: Array, epilogue: ToFloat, residual: Array | None) -> Array:
    real = real + f32(0 if epilogue.bias is None else epilogue.bias)
    real = real if residual is None else real + residual
    real = real if epilogue.gelu is None else floats.gelu(real, epilogue.gelu)
    return real if epilogue.quantize is None else quantize(real, epilogue.quantize)


def max_pool(x: Array, window: Window) -> Array:
    lowest = int(np.iinfo(x.dtype).min)
    best = np.full((len(x), *window.output_shape(x.shape[1:-1]), x.shape[-1]), lowest, x.dtype)
    for seen in taps(x, window, lowest):
        np.maximum(best, seen, out=best)
    return best


def average_pool(
    x: Array, window: Window, x_quant: Quant, out: Quant, count_padding: bool
) -> Array:
    sums = sum(taps(centre(x, x_quant.zero_point), window, 0))
    return to_codes(f32(sums) * average_ratio(x.shape, window, x_quant, out, count_padding), out)


def average_ratio(
    shape: tuple[int, ...], window: Window, x_quant: Quant, out: Quant, count_padding: bool
) -> Array:
    """What turns each window's sum into steps of the output."""
    count = np.ones((), np.int64)
    rank = len(window.kernel)
    for axis, positions in enumerate(window.output_shape(shape[1:-1])):
        before, after = window.pads[axis], window.pads[rank + axis]
        size = shape[1 + axis]
        starts = np.arange(positions) * window.strides[axis] - before
        places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        low, high = (-before, size + after) if count_padding else (0, size)
        count = count[..., None] * ((places >= low) & (places < high)).sum(axis=1)
    divisor = f32(out.scale) * f32(np.maximum(count, 1))[..., None]
    return f32(f32(x_quant.scale) / divisor)
