"""Which weights share a 16-bit sum on x86 without VNNI.

`vpmaddubsw` adds two neighbouring uint8 x int8 products and saturates. No input can make it do so
while the two weights' sum is within `PAIR_LIMIT`.
Filters have the axes (group, output, input, tap).
"""

import numpy as np

from qtool.signature import Array

PAIR_LIMIT = 128


def pair_positions(shape: tuple[int, ...]) -> Array:
    """Two rows of positions in a filter flattened as (input, tap).

    ONNX Runtime pairs along (tap, input) without a break; OpenVINO pairs inputs within each tap.
    """
    groups, outputs, inputs, taps = shape
    if groups > 1 and outputs == inputs == 1:  # depthwise kernels widen first
        return np.zeros((2, 0), np.intp)
    by_tap = np.arange(inputs * taps).reshape(inputs, taps).T
    unbroken = by_tap.ravel()[: by_tap.size // 2 * 2].reshape(-1, 2)
    within_taps = by_tap[:, : inputs // 2 * 2].reshape(-1, 2)
    return np.unique(np.concatenate([unbroken, within_taps]), axis=0).T


def largest_pair_sums(filters: Array) -> Array:
    """For each (group, output), the largest magnitude of a pair's sum."""
    if filters.dtype.kind in "iu":
        filters = filters.astype(np.int16)
    if filters.shape[2] % 2 == 0:
        sums = filters[:, :, 0::2] + filters[:, :, 1::2]
    else:
        flat = filters.reshape(*filters.shape[:2], -1, 1)
        first, second = pair_positions(filters.shape)
        sums = flat[:, :, first] + flat[:, :, second]
    largest: Array = np.maximum(sums.max((2, 3), initial=0), -sums.min((2, 3), initial=0))
    return largest


def can_saturate(codes: Array) -> bool:
    return bool((largest_pair_sums(codes) > PAIR_LIMIT).any())
