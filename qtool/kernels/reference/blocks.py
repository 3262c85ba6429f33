"""Products with block-quantized weights: an exact sum for each block, and one FMA to add it."""

import numpy as np

from qtool.kernels.reference import floats
from qtool.kernels.specs import Array, BlockWeights

LARGEST_CODE = np.float32(127)
LEAST_DIVISOR = np.finfo(np.float32).tiny


def unpaired(pairs: Array) -> Array:
    """Bytes of two nibbles as a byte for each, along the last axis. The low one comes first."""
    both = np.stack([pairs & 15, pairs >> 4 & 15], axis=-1)
    return both.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def unsigned(codes: Array, weights: BlockWeights) -> Array:
    """Codes or zero points, all raised alike so that the lowest is 0."""
    flip = 1 << weights.bits - 1 if weights.values.dtype == np.int8 else 0
    return (codes.view(np.uint8) ^ np.uint8(flip)) & np.uint8((1 << weights.bits) - 1)


def column_codes(weights: BlockWeights, columns: Array | slice = slice(None)) -> Array:
    """Unsigned codes as [columns, K]."""
    stored = weights.values.T[columns]
    return unsigned(unpaired(stored)[:, : weights.depth] if weights.paired else stored, weights)


def dequantized(weights: BlockWeights) -> Array:
    """The float32 [K, N] matrix that the weights stand for."""
    zeros = unsigned(np.asarray(weights.zero_point, weights.values.dtype), weights)
    block = np.arange(weights.depth) // weights.block_size
    zeros = np.broadcast_to(zeros, weights.scale.shape)[block]
    steps = np.subtract(column_codes(weights).T, zeros, dtype=np.float32)
    return np.asarray(steps * weights.scale[block], np.float32)


def quantize_block(x: Array) -> tuple[Array, Array]:
    """The codes of each row, as floats, and its step. NaN is passed over, and becomes -127."""
    step = np.fmax.reduce(np.abs(x), axis=-1, keepdims=True, initial=np.float32(0)) / LARGEST_CODE
    return np.rint(np.fmax(x / np.maximum(step, LEAST_DIVISOR), -LARGEST_CODE)), step


def product(x: Array, weights: BlockWeights) -> Array:
    """[M, K] to [M, N]. No sum of a block reaches 2**24, so float32 holds each exactly."""
    codes, scales = column_codes(weights).T, weights.scale.astype(np.float32)
    zeros = unsigned(np.asarray(weights.zero_point, weights.values.dtype), weights)
    total = np.zeros((len(x), codes.shape[1]), np.float32)
    for block, zero in enumerate(np.broadcast_to(zeros, scales.shape)):
        part = slice(block * weights.block_size, (block + 1) * weights.block_size)
        left, step = quantize_block(x[:, part])
        sums = left @ np.subtract(codes[part], zero, dtype=np.float32)
        total = floats.fma(sums + np.float32(0), step * scales[block], total)  # no sum is -0
    return total
