"""`--effort high`: weights rounded against the samples themselves."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qtool import progress
from qtool.calibration.covariance import Covariance, covariances
from qtool.data.dataset import Dataset
from qtool.graph.layers import Layer
from qtool.graph.randomness import repeatable, seeded
from qtool.graph.save import open_in_ort, open_unsaturated
from qtool.measure.error import ErrorSums
from qtool.quantization.algorithms import compensation, rounding
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.parameters import scales_for
from qtool.quantization.plan import Plan
from qtool.resources import Resources
from qtool.signature import Array

_MAX_DEPTH = 1 << 14  # the covariance of a deeper filter would take over a gigabyte
_CHECKED_ONE_IN = 5

_log = logging.getLogger("qtool")


def refine(context: PlanningContext, plain: Plan, dataset: Dataset, resources: Resources) -> Plan:
    """The plain plan is kept if it does better on samples that the rounding was not fitted to."""
    checked = range(_CHECKED_ONE_IN - 1, len(dataset), _CHECKED_ONE_IN)
    if not checked:
        return plain
    fitted = dataset.subset(sorted(set(range(len(dataset))).difference(checked)))
    plan = replace(plain, weights={slot: replace(x) for slot, x in plain.weights.items()})
    layers = [x for x in context.layers if context.readers_of[x.value] == 1 and _can_compensate(x)]
    layers = [layer for layer in layers if plan[layer].weights]
    for layer, covariance in covariances(context.model, layers, fitted, resources):
        _compensate(context, plan, layer, covariance)
    before, after = _output_sqnrs(context, [plain, plan], dataset.subset(checked), resources)
    _log.info("Compensated rounding gives %.1f dB, and plain rounding %.1f dB.", after, before)
    return plan if after > before else plain


def _can_compensate(layer: Layer) -> bool:
    _, _, inputs, taps = layer.filter_shape
    return layer.takes_correction and inputs * taps <= _MAX_DEPTH


def _compensate(context: PlanningContext, plan: Plan, layer: Layer, covariance: Covariance) -> None:
    layer_plan = plan[layer]
    if layer_plan.weights is None:
        return
    if any(plan[other].weights is layer_plan.weights for other in context.other_weights):
        return  # a lookup of tied weights would meet their larger errors uncompensated
    filters, bias = rounding.mapped_parameters(layer, layer_plan)
    groups, _, _, taps = filters.shape

    def by_position(channels: Array) -> Array:
        return np.repeat(channels, taps).reshape(groups, -1)

    mean, matrix = covariance.mean, covariance.matrix
    if (rescaled := layer_plan.input_map) is not None:
        factor = 1 / by_position(rescaled.scale)
        mean = (mean - by_position(rescaled.shift)) * factor
        matrix = matrix * factor[:, :, None] * factor[:, None, :]
    matrix = compensation.regularised(matrix, covariance.rows)
    scale = scales_for(context, layer, layer_plan, filters, bias)
    try:
        weights = compensation.round_compensated(filters, scale, matrix, layer_plan.formats.weights)
    except np.linalg.LinAlgError:
        return  # the layer keeps its plain rounding
    layer_plan.weights = weights
    if context.options.bias_correction:
        layer_plan.bias = rounding.corrected_bias(filters, bias, weights, mean)


def _output_sqnrs(
    context: PlanningContext, plans: Sequence[Plan], dataset: Dataset, resources: Resources
) -> list[float]:
    """The models run side by side, so that no output has to be kept."""
    model, sums = repeatable(context.model), ErrorSums()
    # Weights that are not pair-safe would saturate here, though not where they will run.
    load = open_in_ort if context.target.integer_weights.pair_safe else open_unsaturated
    written = (emit(context, replace(plan, inputs={}, outputs={})) for plan in plans)
    sessions = {str(n): load(repeatable(x), resources=resources) for n, x in enumerate(written)}
    reference = open_in_ort(model, resources=resources)
    with progress.task("Measuring the plans", len(dataset)) as advance:
        for batch in dataset.batches(1):
            feeds = seeded(batch.feeds, model)
            expected = reference.run(feeds)
            for name, session in sessions.items():
                sums.add_outputs(name, model.graph.outputs, batch, expected, session.run(feeds))
            advance(batch.count)
    return [sums.output_sqnr(name) for name in sessions]
