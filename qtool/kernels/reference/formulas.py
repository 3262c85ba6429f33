"""Formulas, and the float convolutions that end in one."""

from collections.abc import Callable, Sequence

import numpy as np

from qtool.kernels.formulas import Formula, Operation
from qtool.kernels.reference import floats, integer
from qtool.kernels.specs import Array, Window

_OPERATIONS: dict[Operation, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "raise": lambda a, b: np.where(b > a, b, a),
    "lower": lambda a, b: np.where(b < a, b, a),
    "sigmoid": lambda a, _: floats.sigmoid(np.atleast_1d(a)).reshape(np.shape(a)),
}


@np.errstate(all="ignore")
def evaluate(formula: Formula, operands: Sequence[Array], outs: Sequence[Array]) -> None:
    values = {-1 - place: x.astype(np.float32) for place, x in enumerate(operands)}
    for place, (operation, a, b) in enumerate(formula.terms):
        values[place] = _OPERATIONS[operation](values[a], values[b])
    for out, (value, codes) in zip(outs, formula.results, strict=True):
        out[...] = integer.to_codes(values[value], codes) if codes else values[value]


@np.errstate(all="ignore")
def convolve(x: Array, weights: Array, window: Window) -> Array:
    """One chain of fused multiply-adds for each result: tap by tap, then channel by channel."""
    taps = np.concatenate(list(integer.taps(x, window, 0)), -1)
    return floats.product(taps.reshape(-1, len(weights)), weights).reshape(*taps.shape[:-1], -1)


@np.errstate(all="ignore")
def convolve_depthwise(x: Array, weights: Array, window: Window) -> Array:
    """Taps in the padding are passed over."""
    inside = integer.taps(np.ones((1, *x.shape[1:-1], 1), bool), window, 0)
    total = np.zeros((), np.float32)
    for seen, is_inside, weight in zip(integer.taps(x, window, 0), inside, weights, strict=True):
        total = np.where(is_inside, floats.fma(seen, weight, total), total)
    return total
