"""How much of an error at each place of a model reaches its outputs."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from qtool.signature import Array

MOST_OUTPUT_GROUPS = 4  # each takes a backward pass
_ROUNDING = 1e-3

Kind = Literal["tensor", "input", "output", "variance", "taps", "coherence", "row_peak", "relative"]
"""What is measured at a place. The outputs' error is always relative to their own power.

- tensor: (output, channel). The outputs' error power for an error of power 1 in that channel.
- input, output: the same for a layer's input as that layer alone reads it, and for its result.
- variance: (1, input channel). What turns an error in a weight into one of the layer's result.
- taps: (tap, tap). How the effects of errors in the taps of one kernel add up or cancel.
- coherence: (1, 2). How many times more rounding a layer's input, and its result, costs than
  random errors of that size. Equal values, as on a blank page, are all rounded the same way.
- row_peak: (1, 1). The power of a row's largest value, with each row counted as much as it matters.
- relative: (output, 1). The outputs' error if a node's error were as large as its result.
"""


def is_possible(kind: Kind, array: Array) -> bool:
    """Whether some data could give it, which is all that planning relies on."""
    if not np.isfinite(array).all():
        return False
    if kind != "taps":
        return bool((array >= 0).all())
    is_covariance = array.shape[0] == array.shape[1] and np.abs(array).max() <= len(array) + 1
    return bool(is_covariance and np.linalg.eigvalsh(array.astype(float))[0] > -_ROUNDING)


@dataclass(frozen=True, eq=False)
class Sensitivities:
    samples: int = 0
    outputs: tuple[str, ...] = ()
    """What the rows stand for: an output, a part of one, or a few outputs together."""
    arrays: dict[tuple[Kind, str], Array] = field(default_factory=dict)
    """By the name of a tensor for that kind, and of a node for the others."""

    def __or__(self, other: "Sensitivities") -> "Sensitivities":
        """The one that rests on more samples. Their order makes no difference."""
        return max(self, other, key=Sensitivities._rank)

    def _rank(self) -> tuple[int, list[bytes]]:
        return self.samples, [self.arrays[key].tobytes() for key in sorted(self.arrays)]
