"""How fast this machine reads main memory, which bounds the speed of a single token."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Several times the last-level cache of most CPUs.
_BYTES = 1 << 29
_PASSES = 7


def read_bandwidth(threads: int, size: int = _BYTES) -> float:
    """Bytes a second, in the best of a few passes."""
    parts = np.array_split(np.ones(size // 4, np.int32), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PASSES):
            start = time.perf_counter()
            list(pool.map(np.max, parts))  # it is vectorised, and releases the GIL
            seconds.append(time.perf_counter() - start)
    return size / min(seconds)
