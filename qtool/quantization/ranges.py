"""Choosing the range of an activation, and the quantizer for a range."""

from collections.abc import Callable

import numpy as np

from qtool.quantization.distribution import Distribution
from qtool.quantization.formats import Format
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.plan import Quantizer
from qtool.signature import Array

Range = tuple[float, float]

_GRID = 2048
_LEAST_SCALE = 1e-12  # keeps the product with a weight's scale a normal float32
# Clipping errors all point one way and hit the strongest features, while rounding errors cancel.
_AUTO_CLIPPING_COST = 4.0


def quantizer_for(low: float, high: float, codes: Format) -> Quantizer:
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        high = 1.0
    step = max(-low, high) / codes.steps_each_way if codes.symmetric else (high - low) / codes.steps
    scale = float(np.float32(max(step, _LEAST_SCALE)))
    below_zero = codes.steps_each_way + 1 if codes.symmetric else round(-low / scale)
    return Quantizer(scale, codes.least_code + below_zero, codes.dtype)


def rounding_noise(chosen: Range, codes: Format) -> float:
    return max(((chosen[1] - chosen[0]) / codes.steps) ** 2 / 12, 1e-60)


def full_range(distribution: Distribution) -> Range:
    """The tensor's minimum and maximum; if it is rescaled, with room for each channel to grow."""
    low, high = distribution.reach
    return min(float(low.min()), 0.0), max(float(high.max()), 0.0)


def covering(chosen: Range, needed: Range | None, rescaled: Distribution) -> Range:
    """Widened to an interval of the original tensor, which a channel map may have changed."""
    if needed is None:
        return chosen
    ends = np.array(needed)[:, None]
    if rescaled.channel_map is not None:
        ends = rescaled.channel_map.apply(ends)
    return min(chosen[0], float(ends.min())), max(chosen[1], float(ends.max()))


def choose_range(
    distribution: Distribution,
    codes: Format,
    options: QuantizeOptions,
    *,
    importance: Array | None = None,
    bounds: Range = (-np.inf, np.inf),
) -> Range:
    """`importance` weighs the channels' errors; outside `bounds`, values are clipped at no cost."""
    low, high = np.clip(full_range(distribution), *bounds).tolist()
    if options.method == "minmax" or high - low < codes.steps * _LEAST_SCALE:
        return low, high
    if codes.symmetric:
        low, high = min(low, -high), max(high, -low)
    edges = np.linspace(low, high, _GRID + 1)
    if options.method == "percentile":
        first, last = _percentile(distribution.histogram(edges), 1 - options.percentile / 100)
    elif options.method == "entropy":
        first, last = _entropy(distribution.histogram(edges), edges, codes)
    else:
        cost = _AUTO_CLIPPING_COST if options.method == "auto" else 1.0
        first, last = _least_error(
            distribution.histogram(edges, importance, unseen=distribution.channel_map is not None),
            edges,
            codes,
            cost,
        )
    return min(float(edges[first]), 0.0), max(float(edges[last]), 0.0)


def _percentile(shares: Array, tail: float) -> tuple[int, int]:
    below, above = np.cumsum(shares), np.cumsum(shares[::-1])
    return int(np.searchsorted(below, tail)), _GRID - int(np.searchsorted(above, tail))


def _least_error(shares: Array, edges: Array, codes: Format, cost: float) -> tuple[int, int]:
    """The squared error of clipping on both sides, plus that of rounding what is left."""
    centres = np.arange(_GRID) + 0.5

    def clipped_below(weights: Array) -> Array:
        mass, first, second = (np.r_[0, np.cumsum(weights * centres**p)] for p in range(3))
        at = np.arange(_GRID + 1.0)
        error: Array = second - 2 * at * first + at**2 * mass
        return error

    below, above = clipped_below(shares), clipped_below(shares[::-1])[::-1]

    def error(first: Array, last: Array) -> Array:
        rounding = shares.sum() * ((last - first) / codes.steps) ** 2 / 12
        total: Array = cost * (below[first] + above[last]) + rounding
        return total

    return _best_ends(error, edges, codes.symmetric, stride=4)


def _entropy(shares: Array, edges: Array, codes: Format) -> tuple[int, int]:
    """The divergence between the clipped distribution and its quantized version."""
    total = max(float(shares.sum()), 1e-30)
    shares = np.where(shares > 1e-14 * total, shares / total, 0)

    def divergence(first: int, last: int) -> float:
        kept = shares[first:last]
        if len(kept) <= codes.steps or not kept.any():
            return np.inf
        clipped = kept.copy()
        clipped[0] += shares[:first].sum()
        clipped[-1] += shares[last:].sum()
        level, used = np.arange(len(kept)) * codes.steps // len(kept), clipped > 0
        coarse = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level]
        coarse = np.maximum(coarse[used] / kept.sum(), 1e-12)
        return float((clipped[used] * np.log(clipped[used] / coarse)).sum())

    return _best_ends(np.vectorize(divergence, otypes=[float]), edges, codes.symmetric, stride=32)


def _best_ends(
    cost: Callable[[Array, Array], Array], edges: Array, symmetric: bool, stride: int
) -> tuple[int, int]:
    """Move each end in turn; zero stays inside, and the widest range wins a tie."""
    zero = int(np.abs(edges).argmin())
    firsts, lasts = (
        np.arange(0, max(zero, 1), stride),
        np.arange(_GRID, min(zero, _GRID - 1), -stride),
    )
    if symmetric:
        first = int(firsts[cost(firsts, _GRID - firsts).argmin()])
        return first, _GRID - first
    first, last = 0, _GRID
    for _ in range(2):
        last = int(lasts[cost(np.array(first), lasts).argmin()])
        first = int(firsts[cost(firsts, np.array(last)).argmin()])
    return first, last
