"""Cutting a data set into parts whose results add up to the whole's."""

import math
from collections.abc import Sequence
from itertools import pairwise

from qtool.signature import TensorSpec


def shares_of(size: int, count: int, inputs: Sequence[TensorSpec]) -> list[range]:
    """Up to `count` runs of positions. No cut falls inside a call of a fixed batch size."""
    fixed = {spec.shape[0] for spec in inputs if spec.shape and isinstance(spec.shape[0], int)}
    step = max(fixed.pop(), 1) if len(fixed) == 1 else 1
    calls = math.ceil(size / step)
    count = min(count, calls)
    cuts = [min(index * calls // count * step, size) for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts)]
