"""Placing a lowered program's buffers in one arena, reusing space as soon as it is free."""

import weakref
from bisect import insort
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from qtool.engine.steps import Lowered
from qtool.signature import Array

_ALIGNMENT = 64


@dataclass(frozen=True)
class BufferLayout:
    offsets: dict[int, int]
    size: int


def place(lowered: Lowered, elsewhere: Container[int]) -> BufferLayout:
    """First fit. Buffers in `elsewhere`, and those that nothing touches, get no place."""
    last_use = lowered.last_uses()
    given = [view.buffer for view in lowered.inputs.values() if view.buffer in last_use]
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []
    size = 0
    for index, buffers in enumerate([given, *(step.writes for step in lowered.steps)], -1):
        live = [block for block in live if block[2] >= index]
        for buffer in buffers:
            if buffer in offsets or buffer in elsewhere:
                continue
            length, start = -(-lowered.buffer_bytes[buffer] // _ALIGNMENT) * _ALIGNMENT, 0
            for begin, end, _ in live:
                if begin - start >= length:
                    break
                start = max(start, end)
            offsets[buffer], size = start, max(size, start + length)
            insort(live, (start, start + length, last_use[buffer]))
    return BufferLayout(offsets, size)


def aligned_bytes(size: int, *, zeroed: bool = False) -> Array:
    memory = (np.zeros if zeroed else np.empty)(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


class Lender:
    """Memory for results that grow from call to call. Fresh pages are slow, so it is reused.

    A caller that passes a result back in holds one loan while it takes the next, so two are kept.
    """

    def __init__(self) -> None:
        self._loans: list[tuple[Array, weakref.ref[Array]]] = []

    def lend(self, size: int) -> Array:
        free = (memory for memory, loan in self._loans if loan() is None and memory.size >= size)
        if (memory := next(free, None)) is None:
            self._loans = [(memory, loan) for memory, loan in self._loans if loan() is not None]
            memory = aligned_bytes(size * 3 // 2)
        # Views of this array, unlike those of `memory`, all keep it alive.
        lent = np.frombuffer(memory.data, np.uint8, size)
        others = [pair for pair in self._loans if pair[0] is not memory]
        self._loans = [*others[-1:], (memory, weakref.ref(lent))]
        return lent


def without_loan(lent: Array) -> Array:
    """The same bytes, for a kernel that stays bound to them once the caller has dropped them."""
    assert isinstance(lent.base, memoryview)
    return np.frombuffer(lent.base, np.uint8, lent.size)
