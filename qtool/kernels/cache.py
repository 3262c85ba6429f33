"""Floats in panels, as the kernels read them: a layer's keys and values, and float weights."""

from typing import Self

import numpy as np

from qtool.signature import Array

PANEL = 32
"""Keys that lie side by side, one for each vector lane. It is kCachePanel in csrc/jobs.h."""


def _zeros(*shape: int) -> Array:
    """On a cache line's boundary."""
    size = int(np.prod(shape))
    memory = np.zeros(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(shape)


class FloatWeights:
    """A [K, N] matrix, with its columns side by side as a cache has its keys."""

    def __init__(self, matrix: Array) -> None:
        self.depth, self.columns = matrix.shape
        self.panels = _zeros(-(-self.columns // PANEL), self.depth, PANEL)
        for first, panel in zip(range(0, self.columns, PANEL), self.panels, strict=True):
            panel[:, : self.columns - first] = matrix[:, first : first + PANEL]

    def matrix(self) -> Array:
        return self.panels.swapaxes(0, 1).reshape(self.depth, -1)[:, : self.columns]


class KeyValueCache:
    """`read` and `write` speak in the usual layout, [heads, tokens, channels]."""

    def __init__(self, keys: Array, values: Array, width: int) -> None:
        self.keys, self.values, self.width = keys, values, width
        self.heads, self.depth, self.capacity = len(keys), keys.shape[2], values.shape[1]

    @classmethod
    def several(cls, count: int, heads: int, depth: int, width: int, capacity: int) -> list[Self]:
        """Empty ones. They share their arrays, since NumPy asks for huge pages for large ones."""
        panels = -(-capacity // PANEL)
        keys = _zeros(count, heads, panels, depth, PANEL)
        values = _zeros(count, heads, panels * PANEL, -(-width // PANEL) * PANEL)
        return [cls(*pair, width) for pair in zip(keys, values, strict=True)]

    def read(self, start: int, end: int) -> tuple[Array, Array]:
        """The results may be views of the cache."""
        panels = self.keys[:, start // PANEL : -(-end // PANEL)].swapaxes(2, 3)
        keys = panels.reshape(self.heads, -1, self.depth)[:, start % PANEL :][:, : end - start]
        return keys, self.values[:, start:end, : self.width]

    def write(self, start: int, keys: Array, values: Array) -> None:
        count, done = keys.shape[1], 0
        self.values[:, start : start + count, : self.width] = values
        while done < count:  # the end of a panel, whole panels, and the start of another
            panel, lane = divmod(start + done, PANEL)
            lanes = min(PANEL - lane, count - done)
            panels = (count - done) // PANEL if lanes == PANEL else 1
            part = keys[:, done : (done := done + panels * lanes)]
            columns = part.reshape(self.heads, panels, lanes, self.depth).swapaxes(2, 3)
            self.keys[:, panel : panel + panels, :, lane : lane + lanes] = columns
