"""Sizes past which a model is refused, or left unfolded. They are far above real use."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from qtool.errors import QtoolError

MAX_TENSOR_ELEMENTS = 1 << 32
"""Of a stored tensor, and of a computed one whose shape is known before it is computed."""
MAX_RANK = 32
MAX_SUBGRAPH_DEPTH = 16
"""Of If, Loop and Scan bodies, also through local functions."""
MAX_FUNCTION_DEPTH = 64
MAX_NODES = 1 << 20
"""Once local functions are inlined."""
MAX_LOOP_TURNS = 1 << 20
"""Of a Loop with a constant count and no way to stop early."""
MAX_FOLDING_GROWTH_ELEMENTS = 1 << 20
"""A constant node whose result outgrows its inputs by more than this is left for run time."""
FREE_FOLDING_BYTES = 1 << 28
MAX_FOLDING_BYTES_PER_WEIGHT = 32
"""For all folded results together, beyond the free bytes."""


class OverLimit(QtoolError):
    """The model may be sound, but it is past a limit of qtool's."""


def check_size(name: object, sizes: Sequence[int]) -> None:
    # NumPy cannot even describe an empty array whose other sizes overflow.
    if math.prod(max(size, 1) for size in sizes) > MAX_TENSOR_ELEMENTS:
        raise OverLimit(
            f"The model's tensor {name!r} has the shape {list(sizes)}, over qtool's limit of "
            f"{MAX_TENSOR_ELEMENTS:,} elements. Use smaller batches, or export it again."
        )


class FoldingBudget:
    def __init__(self, weights: Iterable[Any]) -> None:
        """Of `weights`, only the shapes are read."""
        stored = sum(math.prod(weight.shape) for weight in weights if weight is not None)
        self._left = FREE_FOLDING_BYTES + MAX_FOLDING_BYTES_PER_WEIGHT * stored

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise OverLimit(
                f"The model's constant nodes make over {FREE_FOLDING_BYTES >> 20} MiB, far more "
                "than its weights, which qtool refuses. Export it again with its constants folded."
            )
