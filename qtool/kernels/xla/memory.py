"""Follows data from one kernel to the next, given only the host arrays that they were bound to."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import byte_bounds

from qtool.kernels.specs import Array


class Contribution(NamedTuple):
    """A value that holds some or all of what a kernel reads."""

    slot: int
    take: Callable[[jax.Array, jax.Array | None], jax.Array]
    """From the value, and what older sources gave, to the array that is read."""


def find_sources(
    read: Array, writes: Sequence[tuple[int, Array]]
) -> tuple[list[Contribution], bool]:
    """The writes that `read` sees, oldest first, and whether they cover all of it."""
    sources: list[Contribution] = []
    missing: Any = np.True_
    for slot, written in reversed(writes):
        if written.dtype != read.dtype or not np.may_share_memory(read, written):
            continue
        if _is_dense(read) and _is_dense(written) and byte_bounds(read) == byte_bounds(written):
            return [Contribution(slot, _rearranged(read, written)), *sources], True
        sources.insert(0, Contribution(slot, _gathered(read, written)))
        (start, end), (low, high) = byte_bounds(read), byte_bounds(written)
        if _is_dense(written) and low <= start and end <= high:
            return sources, True
        missing = missing & ~_locate(np, read, written)[1]
        if not missing.any():
            return sources, True
    return sources, False


def _order(array: Array) -> list[int]:
    """The axes from outermost to innermost in memory."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _is_dense(array: Array) -> bool:
    return array.transpose(_order(array)).flags.c_contiguous


def _rearranged(read: Array, written: Array) -> Callable[[jax.Array, Any], jax.Array]:
    order = _order(read)
    shape, back = [read.shape[axis] for axis in order], np.argsort(order).tolist()
    return lambda value, _: value.transpose(_order(written)).reshape(shape).transpose(back)


def _gathered(read: Array, written: Array) -> Callable[[jax.Array, jax.Array | None], jax.Array]:
    def take(value: jax.Array, older: jax.Array | None) -> jax.Array:
        index, inside = _locate(jnp, read, written)
        found = value.ravel().at[index].get(mode="clip")
        return found if older is None else jnp.where(inside, found, older)

    return take


def _locate(xp: ModuleType, read: Array, written: Array) -> tuple[Any, Any]:
    """For each element of `read`, its flat index in `written`, and whether it is there at all."""
    rest = xp.full(read.shape, read.ctypes.data - byte_bounds(written)[0], np.int64)
    for place, stride in zip(xp.indices(read.shape, sparse=True), read.strides, strict=True):
        rest = rest + place * stride
    index, inside = xp.zeros_like(rest), rest >= 0
    for axis in _order(written):
        size, stride = written.shape[axis], written.strides[axis]
        if size > 1:
            place, rest = rest // abs(stride), rest % abs(stride)
            inside = inside & (place < size)
            pitch = int(np.prod(written.shape[axis + 1 :]))
            index = index + (place if stride > 0 else size - 1 - place) * pitch
    return index, inside & (rest == 0)
