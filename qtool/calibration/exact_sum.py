"""Sums of float32 numbers that do not depend on their order, so that shards merge exactly."""

import numpy as np

from qtool.signature import Array

LIMBS = 16
_EXPONENTS_PER_LIMB = 16  # with 24-bit mantissas, a limb takes 2**24 terms before it can overflow
_UNITS = np.ldexp(1.0, np.arange(LIMBS) * _EXPONENTS_PER_LIMB - 150)


def add(limbs: Array, terms: Array) -> None:
    """Add finite float32 `terms` to int64 `limbs`, which have one more axis, of length `LIMBS`."""
    limb = (terms.view(np.int32).ravel() >> 23 & 0xFF) // _EXPONENTS_PER_LIMB
    whole = (terms.ravel() / _UNITS[limb]).astype(np.int64)
    limbs.reshape(-1)[np.arange(terms.size) * LIMBS + limb] += whole


def value(limbs: Array) -> Array:
    total: Array = (limbs * _UNITS).sum(-1)
    return total
