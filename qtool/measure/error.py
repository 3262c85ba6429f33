"""Signal and error power, and the SQNR that follows from them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.data.dataset import Batch
from qtool.measure.tokens import without_padding
from qtool.signature import Array

MAX_SQNR_DB = 200.0

_BLOCK = 1 << 17  # elements: a block's error stays in the cache, and its float32 sums precise
_LARGEST = float(np.finfo(np.float32).max)  # squares of larger values would overflow


def sqnr_db(signal: float, noise: float) -> float:
    """From sums of squares, within the report's cap."""
    if noise <= 0:
        return MAX_SQNR_DB
    if signal <= 0 or not math.isfinite(noise):
        return -MAX_SQNR_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -MAX_SQNR_DB), MAX_SQNR_DB)


class Powers(NamedTuple):
    signal: Array
    noise: Array
    """Like `signal`, a sum of squares for each channel."""
    overlap: float
    """The inner product of signal and error."""
    finite_parts: tuple[Array, Array] | None = None
    """Where there was a NaN or an infinity, both tensors with zeros in its place."""
    is_broken: bool = False
    """The result is NaN somewhere, or infinite where the expected one is not."""


@np.errstate(all="ignore")
def powers(expected: Array, actual: Array) -> Powers:
    """For [positions, channels]. Positions with no finite value to expect do not count.

    Masked logits, for example, are minus infinity in both models.
    """
    found = _sums_of_squares(expected, actual)
    if math.isfinite(found.signal.sum() + found.noise.sum()):
        return found
    defined, sound = np.isfinite(expected), np.isfinite(actual)
    before, after = (
        np.where(kept, rows, 0).astype(np.float64).clip(-_LARGEST, _LARGEST)
        for rows, kept in ((expected, defined), (actual, defined & sound))
    )
    is_broken = bool(((defined & ~sound) | (np.isnan(actual) & ~np.isnan(expected))).any())
    found = _sums_of_squares(before, after)
    return found._replace(finite_parts=(before, after), is_broken=is_broken)


def comparable(expected: Array, actual: Any) -> Array:
    """A result that is missing or has another shape counts as zeros: all of its signal is lost."""
    fits = isinstance(actual, np.ndarray) and actual.shape == expected.shape
    return actual if fits else np.zeros_like(expected)


def _sums_of_squares(expected: Array, actual: Array) -> Powers:
    is_exact = expected.size < _BLOCK or expected.dtype == np.float64
    dtype: type[np.floating] = np.float64 if is_exact else np.float32
    signal, noise, overlap = np.zeros((3, expected.shape[1]))
    step = max(_BLOCK // expected.shape[1], 8)
    for start in range(0, len(expected), step):
        block = expected[start : start + step].astype(dtype, copy=False)
        error = np.subtract(actual[start : start + step], block, dtype=dtype)
        signal += np.einsum("ij,ij->j", block, block)
        noise += np.einsum("ij,ij->j", error, error)
        overlap += np.einsum("ij,ij->j", block, error)
    return Powers(signal, noise, float(overlap.sum()))


@dataclass
class ErrorSums:
    """Pairs of a whole and a part, such as signal and noise power. The sums of shards merge."""

    samples: int = 0
    pairs: dict[tuple[str, ...], Array] = field(default_factory=dict)

    def add(self, key: tuple[str, ...], whole: float, part: float) -> None:
        self.pairs[key] = self.pairs.get(key, 0) + np.array([whole, part])

    def add_error(self, key: tuple[str, ...], expected: Array, actual: Array) -> None:
        found = powers(expected.reshape(-1, 1), actual.reshape(-1, 1))
        self.add(key, found.signal.item(), math.inf if found.is_broken else found.noise.item())

    def add_outputs(
        self,
        name: str,
        outputs: Iterable[ir.Value],
        batch: Batch,
        expected: Mapping[str, Any],
        actual: Mapping[str, Any],
    ) -> None:
        """The error of one call, for the variant of the model that has this name."""
        for value in outputs:
            wanted = expected[output := str(value.name)]
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind in "fiub":
                pair = wanted, comparable(wanted, actual.get(output))
                real = (without_padding(value, tensor, batch) for tensor in pair)
                self.add_error((name, "output", output), *real)

    def merge(self, other: "ErrorSums") -> None:
        self.samples += other.samples
        for key, pair in other.pairs.items():
            self.add(key, *pair)

    def sqnr(self, *key: str) -> float | None:
        return sqnr_db(*self.pairs[key]) if key in self.pairs else None

    def output_sqnr(self, name: str) -> float:
        """Of the worst output, as --min-sqnr judges."""
        found = (pair for key, pair in self.pairs.items() if key[:2] == (name, "output"))
        return min((sqnr_db(*pair) for pair in found), default=MAX_SQNR_DB)

    def share(self, *key: str) -> float | None:
        whole, part = self.pairs.get(key, (0, 0))
        return float(part / whole) if whole else None
