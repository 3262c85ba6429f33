"""Float32 arithmetic and copies on the compiled kernel, where their layout suits it."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qtool.kernels import _native
from qtool.signature import Array

COPY = 0
KINDS: dict[np.ufunc, int] = {np.add: 1, np.subtract: 2, np.multiply: 3, np.divide: 4}
NEGATIVE_ZERO = np.array(-0.0, np.float32)
"""Subtracting from it negates, also a zero."""

# NumPy reorders axes to get long rows, and the kernel does not.
_SHORTEST_ROW = 8


def bind_arithmetic(
    machine: _native.Machine, kind: int, a: Array, b: Array, out: Array
) -> _native.Op | None:
    """None if the work is better left to NumPy."""
    if not out.size or not all(x.dtype == np.float32 and x.flags.aligned for x in (a, b, out)):
        return None
    arrays = [x if x.shape == out.shape else np.broadcast_to(x, out.shape) for x in (a, b, out)]
    sizes, strides = _joined_axes(arrays)
    *given, written = strides[-1]
    if len(sizes) > 3 or sizes[-1] < _SHORTEST_ROW or written != 4 or not {0, 4}.issuperset(given):
        return None
    a, b, out = (
        x.reshape(sizes) if x.flags.c_contiguous else as_strided(x, sizes, steps)
        for x, steps in zip(arrays, zip(*strides, strict=True), strict=True)
    )
    return machine.arithmetic(kind=kind, a=a, b=b, out=out)


def _joined_axes(arrays: Sequence[Array]) -> tuple[list[int], list[tuple[int, ...]]]:
    """As few axes as the strides allow, but at least three: their sizes, and all their strides."""
    sizes: list[int] = []
    strides: list[tuple[int, ...]] = []
    for size, *steps in zip(arrays[0].shape, *(x.strides for x in arrays), strict=True):
        if size == 1:
            continue
        if strides and strides[-1] == tuple([size * step for step in steps]):
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(tuple(steps))
    missing = max(3 - len(sizes), 0)
    return [1] * missing + sizes, [(0,) * len(arrays)] * missing + strides
