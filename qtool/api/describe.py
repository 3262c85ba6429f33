"""A plan, as the report's `quantization` section."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict

import numpy as np

from qtool.evaluation.metadata import Interface
from qtool.measure.error import sqnr_db
from qtool.quantization.context import PlanningContext
from qtool.quantization.distribution import Distribution
from qtool.quantization.plan import Plan, Quantizer
from qtool.report.schema import CalibrationInfo, PlannedLayer, Quantization, TensorRange

_HISTOGRAM_BINS = 64


def describe(
    context: PlanningContext, plan: Plan, local_sqnrs: Mapping[str, float | None]
) -> Quantization:
    calibration = context.calibration
    sides = {"inputs": plan.inputs, "outputs": plan.outputs}
    interface = {side: {n: asdict(q) for n, q in found.items()} for side, found in sides.items()}
    options, noises = asdict(context.options), defaultdict[str, float](float)
    for slot, noise in plan.output_noise.items():
        noises[slot.node] += noise
    return Quantization(
        options={key: list(v) if isinstance(v, tuple) else v for key, v in options.items()},
        calibration=None
        if calibration is None
        else CalibrationInfo(samples=calibration.samples, sha256=calibration.data_digest),
        layers=[
            PlannedLayer(
                name=layer.name,
                op_type=layer.op_type,
                treatment=layer.treatment,
                reason=layer.reason,
                macs=layer.macs or None,
                weights=layer.weight_count,
                output_sqnr_db=sqnr_db(1, noises[layer.name]) if noises[layer.name] else None,
                local_sqnr_db=local_sqnrs.get(layer.name),
            )
            for layer in plan.nodes()
        ],
        ranges=list(_ranges(context, plan)),
        interface=Interface.model_validate(interface) if any(sides.values()) else None,
    )


def _ranges(context: PlanningContext, plan: Plan) -> Iterator[TensorRange]:
    """Of the static layers' inputs, as the quantized model holds them."""
    seen = set()
    for layer in context.layers:
        layer_plan, distribution = plan[layer], context.distribution(layer.input)
        if (
            layer_plan.formats.is_static
            and layer_plan.input
            and distribution
            and layer.input not in seen
        ):
            seen.add(layer.input)
            rescaled = distribution.rescaled_by(layer_plan.input_map)
            yield _range(str(layer.input.name), rescaled, layer_plan.input)


def _range(name: str, rescaled: Distribution, quantizer: Quantizer) -> TensorRange:
    low, high = float(rescaled.low.min()), float(rescaled.high.max())
    shares = (
        rescaled.histogram(np.linspace(low, high, _HISTOGRAM_BINS + 1))
        if high > low
        else np.zeros(0)
    )
    total = rescaled.statistics.counts.sum()
    clip_low, clip_high = quantizer.bounds
    return TensorRange(
        tensor=name,
        min=low,
        max=high,
        clip_low=clip_low,
        clip_high=clip_high,
        histogram=[round(share * total) for share in shares],
    )
