"""Ranges by row: each token or sample gets its own step, so no result depends on the batch.

Runtimes take one zero point for a whole product, so it is fixed. A row's step is the smallest
at which both of its ends fit on their side of that zero point.
"""

import numpy as np
import onnx_ir as ir

from qtool.graph.query import is_op, operand, producer
from qtool.graph.roles import Role, clamp_bounds, role_of
from qtool.signature import Array

LEAST_STEP = 1e-20
"""What a row of zeros is divided by."""

_TOP_CODE, _CENTRE = 255, 128
_ONE_SIDED, _MOSTLY_ONE_SIDED = 2, 32
# Each leaves both signs some room, since calibration may not have seen them both.
_BELOW_CENTRE = (_ONE_SIDED, 4, 8, 12, 16, 24, _MOSTLY_ONE_SIDED, 48, 64, 80, 96, 112)
ZERO_POINTS = np.array([_CENTRE, *_BELOW_CENTRE, *(_TOP_CODE - z for z in _BELOW_CENTRE)])
_MOST_GELU_NODES = 3  # between its Erf or Tanh and its result


def steps_per_unit(zero_point: int | Array) -> tuple[Array, Array]:
    """What a row's minimum and maximum are multiplied by, to give the step that each needs."""
    low, high = -1 / zero_point, 1 / (_TOP_CODE - zero_point)
    return np.asarray(low, np.float32), np.asarray(high, np.float32)


def row_steps(x: Array, zero_point: int) -> Array:
    low, high = steps_per_unit(zero_point)
    needed = np.maximum(x * low, x * high)
    steps: Array = needed.max(-1, keepdims=True, initial=LEAST_STEP)
    return steps


def zero_point_by_origin(value: ir.Value) -> int:
    """Without statistics, the operator that makes a tensor tells how far below zero it goes."""
    node = value.producer()
    if node is None:
        return _CENTRE
    if role_of(node) is Role.MOVE or is_op(node, "AveragePool", "GlobalAveragePool", "ReduceMean"):
        return zero_point_by_origin(operand(node, 0))
    bounds = clamp_bounds(node) if is_op(node, "Relu", "Clip") else None
    if (bounds and bounds[0] >= 0) or is_op(node, "Sigmoid", "HardSigmoid", "Softmax"):
        return _ONE_SIDED
    return _MOSTLY_ONE_SIDED if _is_gelu(node) else _CENTRE


def _is_gelu(node: ir.Node) -> bool:
    """One operator, or a product with `1 + Erf` or `1 + Tanh` among its factors."""

    def has_gate(value: ir.Value | None, depth: int) -> bool:
        if add := producer(value, "Add"):
            return any(producer(term, "Erf", "Tanh") for term in add.inputs)
        product = producer(value, "Mul") if depth else None
        return product is not None and any(has_gate(x, depth - 1) for x in product.inputs)

    is_product = is_op(node, "Mul") and has_gate(node.outputs[0], _MOST_GELU_NODES)
    return is_product or is_op(node, "Gelu", "HardSwish")
