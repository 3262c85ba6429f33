"""LSTM and GRU cells, operation by operation in the order that every native path follows."""

import numpy as np

from qtool.kernels.reference.floats import fma, product, sigmoid
from qtool.kernels.specs import Array


@np.errstate(all="ignore")
def run_cells(
    x: Array, out: Array, weights: Array, bias: Array, state: Array, cell: Array | None
) -> Array | None:
    """Fills `out`, and gives an LSTM's last cell."""
    for given, result in zip(x, out, strict=True):
        gates = 3 if cell is None else 4
        fed, recalled = (np.split(y, gates, 1) for y in (given, product(state, weights) + bias))
        first, second = sigmoid(fed[0] + recalled[0]), sigmoid(fed[1] + recalled[1])
        if cell is None:
            fresh = _tanh(fed[2] + second * recalled[2])
            state = fresh + first * (state - fresh)
        else:
            cell = sigmoid(fed[2] + recalled[2]) * cell + first * _tanh(fed[3] + recalled[3])
            state = second * _tanh(cell)
        result[...] = state
    return cell


def _tanh(x: Array) -> Array:
    return fma(sigmoid(x + x), np.float32(2), np.float32(-1))
