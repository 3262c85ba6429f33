"""The taps of a convolution or a pooling, each as a strided view."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute
from qtool.signature import Array


class Windows:
    """Windows slide over the `wide` sizes and take the `narrow` number of places."""

    def __init__(
        self, node: ir.Node, kernel: Sequence[int], wide: Sequence[int], narrow: Sequence[int]
    ) -> None:
        ones = [1] * len(kernel)
        strides, dilations = (np.array(attribute(node, n, ones)) for n in ("strides", "dilations"))
        spans = (np.array(narrow) - 1) * strides + 1
        reach = spans + (np.array(kernel) - 1) * dilations
        starts = np.array(attribute(node, "pads", [0] * len(kernel))[: len(kernel)])
        mode = attribute(node, "auto_pad", "NOTSET")
        if mode.startswith("SAME") or "output_shape" in node.attributes:
            starts = (np.maximum(reach - wide, 0) + (mode != "SAME_UPPER")) // 2
        self._padded = tuple(np.maximum(reach, starts + wide).tolist())
        self._inside: Any = (..., *map(slice, starts, starts + wide))
        offsets = (tap * dilations for tap in itertools.product(*map(range, kernel)))
        self._taps: list[Any] = [
            (..., *map(slice, first, first + spans, strides)) for first in offsets
        ]
        self._is_plain = len(self._taps) == 1 and self._padded == tuple(wide) == tuple(narrow)

    def gathered(self, x: Array, fill: float = 0.0) -> Iterator[Array]:
        """What each tap sees of a wide tensor."""
        padded = x
        if x.shape[-len(self._padded) :] != self._padded:
            padded = np.full((*x.shape[: -len(self._padded)], *self._padded), fill, x.dtype)
            padded[self._inside] = x
        return (padded[tap] for tap in self._taps)

    def scattered(self, by_tap: Iterator[Array]) -> Array:
        """The transpose of `gathered`: a wide tensor that sums what each tap hands back."""
        first = next(by_tap)
        if self._is_plain:
            return first
        padded = np.zeros((*first.shape[: -len(self._padded)], *self._padded), np.float32)
        for tap, part in zip(self._taps, itertools.chain([first], by_tap), strict=True):
            padded[tap] += part
        return np.asarray(padded[self._inside])


def conv_windows(node: ir.Node, weights: Array, x: Array, y: Array) -> Windows:
    wide, narrow = (y, x) if node.op_type == "ConvTranspose" else (x, y)
    return Windows(node, weights.shape[2:], wide.shape[2:], narrow.shape[2:])
