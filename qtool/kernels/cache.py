"""Floats in panels, as the kernels read them: a layer's keys and values, and float weights."""

from typing import Self

import numpy as np

from qtool.signature import Array

PANEL = 32
"""Keys that lie side by side, one for each vector lane. It is kCachePanel in csrc/jobs.h."""


def _zeros(*shape: int) -> Array:
    """On a cache line's boundary. Pages that are never written take no memory."""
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

    def __init__(self, heads: int, depth: int, width: int, capacity: int) -> None:
        panels = -(-capacity // PANEL)
        self.heads, self.depth, self.width, self.capacity = heads, depth, width, panels * PANEL
        self.keys = _zeros(heads, panels, depth, PANEL)
        self.values = _zeros(heads, self.capacity, -(-width // PANEL) * PANEL)

    def grown(self, capacity: int) -> Self:
        larger = type(self)(self.heads, self.depth, self.width, capacity)
        larger.keys[:, : self.keys.shape[1]] = self.keys
        larger.values[:, : self.capacity] = self.values
        return larger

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
