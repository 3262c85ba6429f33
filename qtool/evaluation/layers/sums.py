"""What the analysis adds up over the samples. It pickles, and the sums of shards merge."""

from dataclasses import dataclass, field

import numpy as np

from qtool.evaluation.fidelity import sqnr_db
from qtool.signature import Array

_BLOCK = 1 << 16  # elements: float32 sums stay precise


@dataclass
class LayerSums:
    """Pairs of a whole and a part: signal and noise power, or values and clipped values."""

    samples: int = 0
    pairs: dict[tuple[str, ...], Array] = field(default_factory=dict)

    def add(self, key: tuple[str, ...], whole: float, part: float) -> None:
        self.pairs[key] = self.pairs.get(key, 0) + np.array([whole, part])

    def add_error(self, key: tuple[str, ...], expected: Array, actual: Array) -> None:
        self.add(key, *_powers(expected, actual))

    def merge(self, other: "LayerSums") -> None:
        self.samples += other.samples
        for key, pair in other.pairs.items():
            self.add(key, *pair)

    def sqnr(self, *key: str) -> float | None:
        return sqnr_db(*self.pairs[key]) if key in self.pairs else None

    def share(self, *key: str) -> float | None:
        whole, part = self.pairs.get(key, (0, 0))
        return float(part / whole) if whole else None


def _powers(expected: Array, actual: Array) -> tuple[float, float]:
    if actual.shape != expected.shape:
        actual = np.zeros_like(expected)
    expected, actual, signal, noise = expected.ravel(), actual.ravel(), 0.0, 0.0
    for start in range(0, expected.size, _BLOCK):
        block, other = (x[start : start + _BLOCK] for x in (expected, actual))
        powers = _squares(block, other, np.result_type(block, np.float32))
        if not np.isfinite(powers).all():  # masked logits are -inf in both models
            defined = np.isfinite(block)
            powers = _squares(block[defined], other[defined], np.dtype(np.float64))
        signal, noise = signal + powers[0], noise + powers[1]
    return signal, noise


def _squares(expected: Array, actual: Array, dtype: np.dtype[np.generic]) -> list[float]:
    parts = expected.astype(dtype, copy=False), np.subtract(actual, expected, dtype=dtype)
    return [float(np.einsum("i,i", part, part)) for part in parts]
