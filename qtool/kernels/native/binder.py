"""Presents arrays of any strides as the dense rows that the compiled kernels take."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qtool.errors import QtoolError
from qtool.kernels._native import Op
from qtool.kernels.prepared import Kernel, run_all
from qtool.kernels.specs import Array

Step = Callable[[], object]


def fold(array: Array, *cuts: int) -> Array | None:
    """A view with the axes between `cuts` merged, or None if their strides do not allow it."""
    shape, strides = [], []
    for start, end in zip((0, *cuts), (*cuts, array.ndim), strict=True):
        size, stride = 1, array.itemsize
        for length, step in zip(array.shape[start:end], array.strides[start:end], strict=True):
            if length != 1:
                if size != 1 and stride != length * step and array.size:
                    return None
                size, stride = size * length, step
        shape.append(size)
        strides.append(stride)
    if array.flags.c_contiguous:
        return array.reshape(shape)
    return as_strided(array, shape, strides) if array.flags.aligned else None


def dense(array: Array, *cuts: int) -> Array | None:
    """Like `fold`, but the last axis must also have no gaps."""
    view = fold(array, *cuts)
    usable = view is not None and view.flags.aligned and view.strides[-1] == view.itemsize
    return view if usable or not array.size else None


def best_cuts(arrays: list[Array], *, keep_channels: bool) -> tuple[int, int]:
    """Where to cut same-shaped arrays into [matrices, rows, columns] with the longest rows."""
    last = max(arrays[0].ndim - 1, 0)
    for second in range(last if keep_channels else 0, last + 1):
        for first in range(second + 1):
            if all(dense(array, first, second) is not None for array in arrays):
                return first, second
    return 0, last


class Binder:
    """Collects one kernel's views, with copies through a buffer where no view will do."""

    def __init__(self, isa: str) -> None:
        self._isa = isa
        self.before: list[Step] = []
        self.after: list[Step] = []

    def input(self, array: Array | None, *cuts: int) -> Any:
        """By default as [rows, channels]."""
        return self._view(array, cuts, writes=False)

    def output(self, array: Array | None, *cuts: int) -> Any:
        return self._view(array, cuts, writes=True)

    def strided(self, array: Array, cuts: tuple[int, ...], *, writes: bool) -> Array | None:
        """For a kernel that takes gaps in the last axis too."""
        view = fold(array, *cuts) if array.flags.aligned else None
        return self._view(array, cuts, writes=writes) if view is None else view

    def kernel(self, name: str, make: Callable[..., Op], *args: Any, **arguments: Any) -> Kernel:
        """Bind with `make`. An empty output needs no work, unless there are parameters to set."""
        out = arguments.get("out")
        if out is not None and not out.size and name != "dynamic_quantize":
            return Kernel(f"{name}_{self._isa}", lambda: None)
        try:
            op = make(*args, **arguments)
        except ValueError as error:
            raise QtoolError(f"The {name} kernel cannot run: its {error}.") from None
        name = f"{'winograd' if op.winograd else name}_{self._isa}"
        if not self.before and not self.after:
            return Kernel(name, op)
        return Kernel(name, functools.partial(run_all, [*self.before, op, *self.after]))

    def _view(self, array: Array | None, cuts: tuple[int, ...], *, writes: bool) -> Array | None:
        if array is None:
            return None
        cuts = cuts or (max(array.ndim - 1, 0),)
        view = dense(array, *cuts)
        if view is not None:
            return view
        buffer = np.empty(array.shape, array.dtype)
        if writes:
            self.after.append(functools.partial(np.copyto, array, buffer))
        else:
            self.before.append(functools.partial(np.copyto, buffer, array))
        ends = zip((0, *cuts), (*cuts, array.ndim), strict=True)
        return buffer.reshape([math.prod(array.shape[start:end]) for start, end in ends])
