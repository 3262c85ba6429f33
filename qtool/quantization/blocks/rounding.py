"""From a matrix to its blocks' scales, zero points and codes."""

import numpy as np

from qtool.quantization.blocks.inputs import Feedback
from qtool.quantization.formats import Format
from qtool.quantization.plan import QuantizedWeights
from qtool.signature import Array

_SEARCHED_AT_ONCE = 1 << 16  # weights, which stay in the cache
_ROUNDED_AT_ONCE = 1 << 23
_COLUMNS_AT_ONCE = 32
# Of a block's full range. A narrower one clips its ends and is finer for the rest.
_SHARES = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.82, 0.79)
_LEAST_HALF, _MOST_HALF = 2.0**-20, 65504.0  # float16 keeps five bits of the least


def round_blocks(
    rows: Array, scale: Array | None, stored: Format, left: Array, feedback: Feedback | None
) -> QuantizedWeights:
    """`scale` multiplies the columns. `left` and `feedback` are for the matrix as it is given."""
    if scale is not None:
        left, feedback = left / np.square(scale), feedback and feedback.rescaled(scale)
    step_type, parts = _step_type(rows, scale, stored), []
    for start in range(0, len(rows), count := max(_ROUNDED_AT_ONCE // rows.shape[1], 1)):
        part = np.ascontiguousarray(rows[start : start + count], np.float32)
        part = part if scale is None else part * scale
        steps, zeros = _ranges(part, stored, left, step_type)
        parts.append((_codes(part, steps, zeros, stored, feedback), steps, zeros))
    codes, steps, zeros = map(np.concatenate, zip(*parts, strict=True))
    points = None if stored.symmetric else zeros.astype(np.uint8)
    return QuantizedWeights(codes[None, :, :, None], steps.astype(step_type), points)


def placeholder(shape: tuple[int, int], stored: Format) -> QuantizedWeights:
    """Zeros that take as much room in a file as the real codes."""
    blocks = shape[0], -(-shape[1] // stored.block)
    points = None if stored.symmetric else np.zeros(blocks, np.uint8)
    codes = np.zeros((1, *shape, 1), np.int8 if stored.symmetric else np.uint8)
    return QuantizedWeights(codes, np.ones(blocks, np.float16), points)


def in_blocks(x: Array, size: int) -> Array:
    """The last axis as (block, place in the block), filled up with zeros."""
    missing = -x.shape[-1] % size
    x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, missing)]) if missing else x
    return x.reshape(*x.shape[:-1], -1, size)


def full_steps(blocks: Array, stored: Format) -> Array:
    """At which no weight of a block is clipped."""
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    spans = (
        np.maximum(high, -low) / stored.steps_each_way
        if stored.symmetric
        else (high - low) / stored.steps
    )
    return np.asarray(spans, np.float32)


def _step_type(rows: Array, scale: Array | None, stored: Format) -> type[np.floating]:
    """float16, unless the usual step is too small for it or any is too large."""
    factor = 1 if scale is None else scale
    usual = full_steps(in_blocks(rows[:: len(rows) // 256 + 1] * factor, stored.block), stored)
    largest = max(float(rows.max()), -float(rows.min())) * float(np.max(factor))
    smallest = float(np.quantile(usual[usual > 0], 0.01)) if usual.any() else 1.0
    return np.float16 if smallest > _LEAST_HALF and largest < _MOST_HALF else np.float32


def _ranges(
    rows: Array, stored: Format, left: Array, step_type: type[np.floating]
) -> tuple[Array, Array]:
    """For each block the step and the zero point that cost least."""
    importance = in_blocks((left / left.max()).astype(np.float32), stored.block)
    least = np.float32(np.finfo(step_type).smallest_subnormal if step_type is np.float16 else 1e-30)
    found = []
    for start in range(0, len(rows), count := max(_SEARCHED_AT_ONCE // rows.shape[1], 1)):
        blocks = in_blocks(rows[start : start + count], stored.block)
        full = full_steps(blocks, stored)
        if stored.symmetric:  # 8 bits gain nothing by clipping, so the step is rounded up
            steps = np.maximum(
                (full * 1.001 + least / 2).astype(step_type).astype(np.float32), least
            )
            found.append((steps, np.zeros_like(steps)))
            continue
        middle = (np.minimum(blocks.min(-1), 0) + np.maximum(blocks.max(-1), 0)) / 2
        best, best_steps, best_zeros = np.full_like(full, np.inf), full, full
        for share in _SHARES:
            steps = np.maximum((full * share).astype(step_type).astype(np.float32), least)
            zeros = np.rint(stored.steps / 2 - middle / steps).clip(0, stored.steps)
            exact = blocks / steps[..., None]
            exact += zeros[..., None]
            exact -= np.rint(exact).clip(0, stored.steps)
            exact *= exact
            costs = np.einsum("rbk,bk->rb", exact, importance) * np.square(
                steps / np.maximum(full, least)
            )
            wins = costs < best
            best = np.where(wins, costs, best)
            best_steps, best_zeros = (
                np.where(wins, steps, best_steps),
                np.where(wins, zeros, best_zeros),
            )
        found.append((best_steps, best_zeros))
    all_steps, all_zeros = map(np.concatenate, zip(*found, strict=True))
    return all_steps, all_zeros


def _codes(
    rows: Array, steps: Array, zeros: Array, stored: Format, feedback: Feedback | None
) -> Array:
    """Each column is rounded in turn, and the columns still to come make up for its error."""
    low, high = (
        (-stored.steps_each_way, stored.steps_each_way) if stored.symmetric else (0, stored.steps)
    )
    code_type = np.int8 if stored.symmetric else np.uint8
    if feedback is None:
        exact = in_blocks(rows, stored.block) / steps[..., None] + zeros[..., None]
        nearest: Array = np.rint(exact, out=exact).clip(low, high).astype(code_type)
        return nearest.reshape(len(rows), -1)[:, : rows.shape[1]]
    order, factor = feedback.order, feedback.factor
    exact, steps, zeros = (
        rows.T[order],
        np.ascontiguousarray(steps.T),
        np.ascontiguousarray(zeros.T),
    )
    least, most = low - zeros, high - zeros
    codes, errors = np.empty(exact.shape, code_type), np.empty_like(exact)
    for end in range(len(order), 0, -_COLUMNS_AT_ONCE):
        start = max(end - _COLUMNS_AT_ONCE, 0)
        wanted = exact[start:end] + factor[end:, start:end].T @ errors[end:]
        for k in range(end - 1, start - 1, -1):
            block = order[k] // stored.block
            code = np.rint(
                (wanted[k - start] + factor[k + 1 : end, k] @ errors[k + 1 : end]) / steps[block]
            )
            np.minimum(np.maximum(code, least[block], out=code), most[block], out=code)
            codes[k], errors[k] = code + zeros[block], exact[k] - code * steps[block]
    return codes[np.argsort(order)].T
