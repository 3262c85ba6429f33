"""`--effort high`: better plans from the samples themselves, and a measured choice among them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qtool import progress
from qtool.data.dataset import Dataset
from qtool.graph.layers import Layer
from qtool.graph.randomness import repeatable, seeded
from qtool.graph.save import open_in_ort, open_unsaturated
from qtool.measure.error import ErrorSums
from qtool.quantization.algorithms import compensation, rounding
from qtool.quantization.context import PlanningContext
from qtool.quantization.covariance import Covariance, covariances
from qtool.quantization.emit import emit
from qtool.quantization.plan import Plan
from qtool.quantization.planner import make_plan, scales_for
from qtool.quantization.selection import Overrides
from qtool.quantization.targets import BY_ROW
from qtool.resources import Resources
from qtool.signature import Array

_WEIGHT_NOISE_LEFT = 0.5
_MAX_DEPTH = 1 << 14  # the covariance of a deeper filter would take over a gigabyte
_ALL_DYNAMIC_COST_DB = 0.3

_log = logging.getLogger("qtool")


class _Candidate(NamedTuple):
    label: str
    plan: Plan
    cost_db: float = 0.0
    """What it must gain to be worth its time when it runs."""


def refine(
    context: PlanningContext,
    dataset: Dataset,
    overrides: Overrides,
    resources: Resources,
) -> Plan:
    """The default plan competes too, so the result is never worse on these samples."""
    rounded = make_plan(context, overrides, weight_share=_WEIGHT_NOISE_LEFT)
    candidates = [_Candidate("compensated rounding", rounded)]
    if wider := _all_dynamic(context, rounded, overrides):
        plan = make_plan(context, wider, weight_share=_WEIGHT_NOISE_LEFT)
        label = "compensated rounding and dynamic ranges"
        candidates.append(_Candidate(label, plan, _ALL_DYNAMIC_COST_DB))
    plans = [candidate.plan for candidate in candidates]
    layers = [x for x in context.layers if context.readers_of[x.value] == 1 and _can_compensate(x)]
    layers = [x for x in layers if any(plan[x].weights for plan in plans)]
    for layer, covariance in covariances(context, layers, dataset, resources):
        for plan in plans:
            _compensate(context, plan, layer, covariance)
    candidates.insert(0, _Candidate("default rounding", make_plan(context, overrides)))
    sqnrs = _output_sqnrs(context, [x.plan for x in candidates], dataset, resources)
    for candidate, db in zip(candidates, sqnrs, strict=True):
        _log.info("With %s: %.1f dB on the samples.", candidate.label, db)
    merits = [db - candidate.cost_db for candidate, db in zip(candidates, sqnrs, strict=True)]
    return candidates[merits.index(max(merits))].plan


def _all_dynamic(context: PlanningContext, plan: Plan, overrides: Overrides) -> Overrides | None:
    """Tried only on a model that has dynamic layers already, so that a static one stays so."""
    has_dynamic = any(plan[layer].formats.is_by_row for layer in context.layers)
    if context.options.activations != "auto" or not has_dynamic:
        return None
    settled = {*overrides, *plan.byte_inputs}
    layers = [x for x in context.layers if context.allows(x, BY_ROW) and x.name not in settled]
    moved: Overrides = {x.name: ("dynamic", "dynamic ranges measured better") for x in layers}
    return {**moved, **overrides} if any(plan[x].formats.is_static for x in layers) else None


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
