"""Ranges by row: each token or sample gets its own step, so no result depends on the batch.

Runtimes take one zero point for a whole product, so it is fixed. A row's step is the smallest
at which both of its ends fit on their side of that zero point.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.graph.operators import Role, operator_of
from qtool.graph.query import is_op, operand, producer
from qtool.graph.roles import clamp_bounds, role_of
from qtool.quantization.formats import Format
from qtool.quantization.plan import Quantizer
from qtool.signature import Array

LEAST_STEP = 1e-20
"""What a row of zeros is divided by."""

# Shares of the codes that lie below zero. Each leaves both signs some room, since calibration
# may not have seen them both.
_ONE_SIDED, _MOSTLY_ONE_SIDED, _CENTRE = 1 / 128, 1 / 8, 1 / 2
_BELOW_CENTRE = (_ONE_SIDED, *(n / 64 for n in (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 28)))
_MOST_GELU_NODES = 3  # between its Erf or Tanh and its result


def row_quantizer(share_below_zero: float, codes: Format) -> Quantizer:
    """For rows that are divided by their steps already."""
    below = int(share_below_zero * (codes.steps + 1))
    return Quantizer(1.0, codes.least_code + below, codes.dtype)


def steps_per_unit(quantizer: Quantizer) -> Array:
    """What a row's minimum and maximum are multiplied by, to give the step that each needs."""
    return np.array([1 / end for end in quantizer.bounds], np.float32)


def row_steps(x: Array, quantizer: Quantizer) -> Array:
    low, high = steps_per_unit(quantizer)
    needed = np.maximum(x * low, x * high)
    steps: Array = needed.max(-1, keepdims=True, initial=LEAST_STEP)
    return steps


def candidate_quantizers(codes: Format) -> list[Quantizer]:
    lower = [row_quantizer(share, codes) for share in _BELOW_CENTRE]
    top = 2 * codes.least_code + codes.steps
    upper = [replace(quantizer, zero_point=top - quantizer.zero_point) for quantizer in lower]
    return [row_quantizer(_CENTRE, codes), *lower, *upper]


def quantizer_by_origin(value: ir.Value, codes: Format) -> Quantizer:
    return row_quantizer(_share_below_zero(value), codes)


def _share_below_zero(value: ir.Value) -> float:
    """Without statistics, the operator that makes a tensor tells how far below zero it goes."""
    node = value.producer()
    if node is None:
        return _CENTRE
    if role_of(node) is Role.MOVE or operator_of(node).pools or is_op(node, "ReduceMean"):
        return _share_below_zero(operand(node, 0))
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
