"""What a group of matrices multiplies, and so what an error in each column of them costs."""

from dataclasses import dataclass

import numpy as np

from qtool.graph.layers import Layer
from qtool.quantization.blocks.matrices import Matrix
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.signature import Array

_DAMPING = 0.01
_SHRINKAGE = 0.25
_QUIETEST = 1e-4  # of the mean power: an input that was silent here may not always be


@dataclass(frozen=True)
class Feedback:
    """For compensated rounding. Columns are rounded from the last of `order` to the first."""

    order: Array
    factor: Array
    """Lower triangular with ones on its diagonal, in that order: what share of the error in a
    row's column each earlier column can take up."""

    def rescaled(self, scale: Array) -> "Feedback":
        """For inputs that are divided by `scale`."""
        ordered = scale[self.order]
        return Feedback(self.order, self.factor * ordered / ordered[:, None])


@dataclass(frozen=True)
class Inputs:
    power: Array
    variance: Array
    left: Array
    """What an error in each column costs, once the others have made up for what they can."""
    feedback: Feedback | None = None


def inputs_of(context: PlanningContext, effects: Effects, group: list[Matrix]) -> Inputs:
    layers = list({x.input: x for matrix in group for x in matrix.layers}.values())
    width, seen = group[0].main.inputs, context.calibration
    lookups = _lookup_power(effects, group)
    measured = [seen.correlations.of(str(x.input.name), width) for x in layers] if seen else []
    if not (found := [covariance for covariance in measured if covariance]):
        variance, power = np.mean(
            [_moments(context, x) for x in layers] or [np.ones((2, width))], 0
        )
        power = power + _QUIETEST * power.mean() + 1e-30
        return Inputs(power, variance, power + lookups)
    matrix, variance = np.zeros((width, width), np.float32), np.zeros(width)
    for covariance in found:
        own = covariance.matrix.diagonal().copy()
        # Correlations measured on few rows are partly chance.
        shrinkage = _SHRINKAGE * width / (width + covariance.rows)
        matrix += covariance.matrix * ((1 - shrinkage) / len(found))
        matrix += np.outer(covariance.mean, covariance.mean / len(found))
        matrix[np.diag_indices(width)] += own * (shrinkage / len(found))
        variance += own / len(found)
    power = matrix.diagonal() + _QUIETEST * float(matrix.diagonal().mean()) + 1e-30
    matrix[np.diag_indices(width)] = power + _DAMPING * (variance + np.median(power)) + lookups
    order = np.argsort(power, kind="stable")  # the loudest is rounded first
    try:
        factor = np.linalg.cholesky(matrix[np.ix_(order, order)])
    except np.linalg.LinAlgError:
        return Inputs(power, variance, power + lookups)
    left = np.square(factor.diagonal())[np.argsort(order)]
    factor /= factor.diagonal().copy()
    return Inputs(power, variance, left, Feedback(order, factor))


def row_effects(effects: Effects, matrix: Matrix) -> Array:
    """What an error of power 1 in each of its results costs."""
    each = (effects.of_layer(layer).output.sum(0) for layer in matrix.layers)
    return sum(each, np.zeros(matrix.main.outputs))


def lookup_effect(effects: Effects, matrix: Matrix) -> float:
    """What its lookups cost for an error of power 1 in every weight."""
    if not matrix.tables:
        return 0.0
    rows = matrix.rows()
    power = float(np.square(rows[:: len(rows) // 1024 + 1]).mean()) + 1e-30
    return sum(float(effects.of_node(table.node).sum()) for table in matrix.tables) / power


def _lookup_power(effects: Effects, group: list[Matrix]) -> float:
    """A lookup meets each error of a tied table by itself, as if the inputs had this much noise."""
    tied = [matrix for matrix in group if matrix.layers and matrix.tables]
    costs = (lookup_effect(effects, x) / (row_effects(effects, x).sum() + 1e-30) for x in tied)
    return sum(costs) / group[0].main.inputs


def _moments(context: PlanningContext, layer: Layer) -> Array:
    seen = context.typical_input_of(layer)
    return np.ones((2, layer.inputs)) if seen is None else np.array([seen.variance, seen.power])
