"""What a model takes and returns, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feeds = dict[str, Array]
Dimension = int | str | None


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. `dtype` is None for sequences and maps, `shape` for an unknown rank."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[Dimension, ...] | None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if d is None else d for d in self.shape]
        return f"{self.name}: {self.dtype or 'non-tensor'}[{', '.join(map(str, sizes))}]"


def fits(shape: Sequence[int], wanted: Sequence[Dimension] | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted)
        and all(not isinstance(w, int) or w == s for s, w in zip(shape, wanted, strict=True))
    )
