"""Per-channel moments and histograms of float32 arrays with the axes (outer, channel, inner).

A magnitude's key is its exponent and first three mantissa bits: eight keys an octave. A channel
has `BINS` bins for each sign. The last holds its top key, the one before that the next lower key,
and so on; bin 1 also holds all smaller magnitudes, and bin 0 holds zeros.
"""

import numpy as np

from qtool.kernels.registry import native_problem
from qtool.signature import Array

IS_COMPILED = native_problem() is None
if IS_COMPILED:
    from qtool.kernels import _native

BINS = 64
_KEY_SHIFT = 20


def key_of(values: Array) -> Array:
    keys: Array = (values.view(np.int32) & 0x7FFFFFFF) >> _KEY_SHIFT
    return keys


def key_floor(keys: Array) -> Array:
    """The least magnitude that has each key."""
    floors: Array = (np.maximum(keys, 0).astype(np.int32) << _KEY_SHIFT).view(np.float32)
    return floors


def channel_moments(x: Array) -> Array:
    """Four rows: each channel's minimum, maximum, sum and sum of squares."""
    if not IS_COMPILED:
        return reference_moments(x)
    moments = np.empty((4, x.shape[1]))
    _native.channel_moments(x, moments)
    return moments


def reference_moments(x: Array) -> Array:
    wide = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.stack([x.min((0, 2)), x.max((0, 2)), wide.sum((0, 2)), (wide**2).sum((0, 2))])


def count_bins(x: Array, top_keys: Array, counts: Array) -> None:
    """Add the elements of `x` to int64 `counts[channel, sign, bin]`."""
    bins = np.clip(key_of(x) - top_keys[:, None] + BINS - 1, 1, BINS - 1) * (x != 0)
    slots = bins + np.signbit(x) * BINS + np.arange(x.shape[1])[:, None] * 2 * BINS
    counts += np.bincount(slots.ravel(), minlength=counts.size).reshape(counts.shape)
