"""Error-compensated rounding, after GPTQ (Frantar et al., 2022), within the pair bound.

Weights are rounded one input at a time. The inputs are correlated, so the weights not yet rounded
can take up much of the error made so far.
"""

from dataclasses import replace

import numpy as np

from qtool.quantization.formats import Format
from qtool.quantization.pairs import PAIR_LIMIT, largest_pair_sums, pair_positions
from qtool.quantization.plan import QuantizedWeights
from qtool.signature import Array

_BLOCK = 64
_LEAST_SHRINKAGE = 0.01
_SHRINKAGE = 0.25
_TAP_DAMPING = 0.02


def regularised(covariance: Array, rows: int) -> Array:
    """Correlations measured on few rows are partly chance, so they are shrunk towards zero."""
    depth = covariance.shape[-1]
    shrinkage = max(_SHRINKAGE * depth / (depth + rows), _LEAST_SHRINKAGE)
    variance = np.maximum(np.einsum("gkk->gk", covariance), 0).astype(np.float64)
    matrix = covariance.astype(np.float64)
    matrix *= 1 - shrinkage
    # An input that was silent here may not always be.
    floor = _LEAST_SHRINKAGE * np.median(variance, axis=1, keepdims=True)
    np.einsum("gkk->gk", matrix)[:] = (
        variance + floor + 1e-6 * variance.max(1, keepdims=True) + 1e-30
    )
    return matrix


def round_compensated(
    filters: Array, scale: Array, matrix: Array, stored: Format
) -> QuantizedWeights:
    groups, outputs, _, _ = filters.shape
    # The loudest inputs go first, while many others can still make up for them.
    order = np.argsort(np.einsum("gkk->k", matrix), kind="stable")
    factor = np.linalg.cholesky(matrix[:, order[:, None], order])
    feedback = (
        (factor / np.einsum("gkk->gk", factor)[:, None]).swapaxes(1, 2).astype(np.float32, "C")
    )
    steps = np.broadcast_to(scale, groups * outputs).reshape(groups, 1, outputs)
    exact = np.ascontiguousarray(
        filters.reshape(groups, outputs, -1).swapaxes(1, 2)[:, order] / steps
    )
    codes, errors = np.zeros_like(exact), np.zeros_like(exact)
    partners = _earlier_partners(filters.shape, order) if stored.pair_safe else {}
    limit = stored.steps_each_way
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for k in range(end - 1, start - 1, -1):
            nearby = feedback[:, k, None, k + 1 : end] @ errors[:, k + 1 : end]
            code = np.rint(wanted[:, k - start] + nearby[:, 0]).clip(-limit, limit)
            for partner in partners.get(k, ()):
                code = code.clip(-PAIR_LIMIT - codes[:, partner], PAIR_LIMIT - codes[:, partner])
            codes[:, k], errors[:, k] = code, exact[:, k] - code
    restored = codes.astype(stored.dtype)[:, np.argsort(order)].swapaxes(1, 2)
    return QuantizedWeights(restored.reshape(filters.shape), scale)


def round_kernels(
    filters: Array, nearest: QuantizedWeights, taps: Array, stored: Format
) -> QuantizedWeights:
    """Within each kernel alone: neighbouring pixels are alike, so their errors can cancel."""
    _, _, inputs, size = filters.shape
    scale = np.broadcast_to(nearest.scale, filters.shape[0] * filters.shape[1]).repeat(inputs)
    kernels, unpaired = filters.reshape(1, -1, 1, size), replace(stored, pair_safe=False)
    codes = round_compensated(kernels, scale, _damped(taps), unpaired).codes.reshape(filters.shape)
    pairs = pair_positions(filters.shape)
    while stored.pair_safe and (unsafe := largest_pair_sums(codes) > PAIR_LIMIT).any():
        rows = codes[unsafe]
        sums = rows.reshape(len(rows), -1)[:, pairs].sum(1)
        row, pair = np.nonzero(np.abs(sums) > PAIR_LIMIT)
        for kernel in pairs[:, pair] // size:
            rows[row, kernel] = nearest.codes[unsafe][row, kernel]
        codes[unsafe] = rows
    return QuantizedWeights(codes, nearest.scale)


def noise_left(taps: Array | None) -> float:
    """By `round_kernels`, as a share of plain rounding's."""
    return (
        1.0
        if taps is None
        else float(np.mean(np.linalg.cholesky(_damped(taps))[0].diagonal() ** 2))
    )


def _damped(taps: Array) -> Array:
    damped: Array = (taps + _TAP_DAMPING * np.eye(len(taps)))[None] / (1 + _TAP_DAMPING)
    return damped


def _earlier_partners(shape: tuple[int, ...], order: Array) -> dict[int, list[int]]:
    """For each place in `order`, the places of its pair partners that are rounded before it."""
    partners: dict[int, list[int]] = {}
    for later, earlier in np.sort(np.argsort(order)[pair_positions(shape)], axis=0).T.tolist():
        partners.setdefault(later, []).append(earlier)
    return partners
