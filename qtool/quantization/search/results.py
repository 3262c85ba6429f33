"""The ranges that a layer's result can have: one for the tensor, one for each channel, or none."""

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.graph.layers import Layer
from qtool.graph.query import producer
from qtool.graph.roles import visible_bounds
from qtool.quantization.algorithms.noise import extents
from qtool.quantization.context import PlanningContext
from qtool.quantization.distribution import Distribution
from qtool.quantization.effects import Effects
from qtool.quantization.plan import ChannelMap, Plan
from qtool.quantization.ranges import Range, rounding_noise
from qtool.quantization.search.choices import ResultChoice
from qtool.quantization.search.costs import CostModel
from qtool.signature import Array


def channel_ends(context: PlanningContext, value: ir.Value, seen: Distribution) -> Array:
    """(low or high, channel): what each channel's range must hold."""
    ends: Array = np.clip(seen.reach, *visible_bounds(value))
    if (needed := context.score_ranges.get(value)) is not None:
        ends = np.array([np.minimum(ends[0], needed[0]), np.maximum(ends[1], needed[1])])
    return ends


def range_of(ends: Array, channel_map: ChannelMap | None) -> Range:
    low, high = ends if channel_map is None else channel_map.apply(ends)
    return float(low.min(initial=0)), float(high.max(initial=0))


def result_choices(
    context: PlanningContext, effects: Effects, costs: CostModel, plan: Plan, layer: Layer
) -> list[ResultChoice]:
    value = after_clamp(layer.output)
    name, seen = str(value.name), context.distribution(value)
    in_float = ResultChoice("float", cost=costs.float_result(layer))
    if seen is None or name in plan.tensors:
        return [ResultChoice("tensor")]
    ends = channel_ends(context, value, seen)
    effect = effects.of_tensor(value, seen) * effects.of_layer(layer).result_coherence

    def noise(channel_map: ChannelMap | None) -> Array:
        step_power = rounding_noise(range_of(ends, channel_map), context.target.activations)
        scale = 1 if channel_map is None else channel_map.scale.astype(float)
        found: Array = effect @ (seen.nonzero * scale**2) * step_power
        return found

    choices = [ResultChoice("tensor", noise(plan.maps.get(name))), in_float]
    if name in plan.maps or not _can_map(context, layer, value) or not np.ptp(ends, axis=0).any():
        return choices
    sizes = extents(ends[None])
    maps = [ChannelMap.near(sizes / sizes.max())]
    if value is layer.output:  # a shift cannot pass a Relu
        widths = np.maximum(np.ptp(ends, axis=0), np.abs(ends).max(0) / 256 + sizes.min() / 256)
        maps.append(ChannelMap.near(widths / widths.max(), ends.mean(0)))
    return choices + [
        ResultChoice("channel", noise(found), costs.result_map(layer, operators), found)
        for operators, found in enumerate(maps, 1)
    ]


def _can_map(context: PlanningContext, layer: Layer, value: ir.Value) -> bool:
    """Float readers get the original back. A layer would read the codes as they are."""
    options = context.options
    return (
        options.rescale
        and options.per_channel
        and context.by_channel(value, layer.channel_axis, layer.outputs) is not None
        and (value is layer.output or producer(value, "Relu") is not None)
        and not any(node in context.layer_at for node in value.consumers())
    )
