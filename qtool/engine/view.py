"""Tensors of a lowered program: strided windows on numbered buffers, as plain data."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qtool.signature import Array

Shape = tuple[int, ...]


class View(NamedTuple):
    """Strides and the offset count elements. The methods mirror NumPy's, and move no data."""

    buffer: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        if self.strides == dense_strides(self.shape):
            return True
        expected = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return True

    @property
    def has_even_rows(self) -> bool:
        """Whether kernels can use it as it is: dense rows, evenly spaced."""
        rows = self.reshaped((math.prod(self.shape[:-1]), math.prod(self.shape[-1:])))
        return rows is not None and rows.strides[1] == 1

    @property
    def memory_order(self) -> Shape:
        """The axes from outermost to innermost in memory."""
        if self.is_contiguous or 0 in self.strides:
            return tuple(range(self.ndim))
        return tuple(sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis])))

    def transpose(self, order: Sequence[int]) -> "View":
        unmoved = list(range(len(self.shape)))
        if list(order) == unmoved:
            return self
        if sorted(order) != unmoved:
            raise ValueError(f"{list(order)} does not permute the axes of {list(self.shape)}")
        shape = tuple([self.shape[axis] for axis in order])
        return self._with(shape, tuple([self.strides[axis] for axis in order]))

    def reshaped(self, shape: Shape) -> "View | None":
        """None when the new shape needs a copy."""
        if shape == self.shape:
            return self
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        if self.is_contiguous:
            return self._with(shape, dense_strides(shape))
        old = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides: list[int] = []
        left, stride = 1, 1  # what remains of the current run of evenly spaced elements
        for size in reversed(shape):
            while left % size:
                old_size, old_stride = old.pop()
                if left == 1:
                    stride = old_stride
                elif old_stride != stride * left:
                    return None
                left *= old_size
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._with(shape, tuple(reversed(strides)))

    def sliced(self, axis: int, part: slice) -> "View":
        picked = range(self.shape[axis])[part]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(picked), strides[axis] * picked.step
        offset = self.offset + (picked.start * self.strides[axis] if picked else 0)
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def broadcast(self, shape: Shape) -> "View":
        padding = len(shape) - self.ndim
        strides = [0] * padding + [
            stride if size == wanted else 0
            for size, stride, wanted in zip(self.shape, self.strides, shape[padding:], strict=True)
        ]
        return self._with(shape, tuple(strides))

    def over(self, memory: Array) -> Array:
        """The array that this view describes, in its buffer's bytes."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        item = self.dtype.itemsize
        strides = None if self.is_contiguous else [item * stride for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.offset * item, strides)

    def _with(self, shape: Shape, strides: Shape) -> "View":
        return View(self.buffer, self.dtype, shape, strides, self.offset)


Value = Array | View
"""A tensor while a program is lowered: an array is known then, and a view only when it runs."""


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)
def inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@functools.lru_cache(maxsize=1024)
def joint_shape(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)
