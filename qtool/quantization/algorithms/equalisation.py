"""Cross-layer equalisation: channel scales that one layer's weights hand to the next's.

A whole residual stream is rescaled at no cost. A Clip at `c` stays as it is: a channel scaled by
`s <= 1` is then clipped at `c * s`, which is kept above all that calibration saw there.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qtool.graph.query import is_op, operand
from qtool.graph.roles import visible_bounds
from qtool.quantization.algorithms.noise import NoiseModel, ReadingLayer, decibels
from qtool.quantization.algorithms.streams import Stream, trace
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.quantization.plan import ChannelMap, Gate, Plan
from qtool.quantization.targets import CALIBRATED

LEAST_GAIN_DB = 0.5


@dataclass(frozen=True)
class OnCodes:
    """What a target adds on which every operator is quantized."""

    nodes: Collection[ir.Node] = ()
    noise_of: Callable[[ir.Value], float] = lambda value: 1.0
    """Of rounding a tensor, as a share of that with the target's usual codes."""
    worth: Callable[[ir.Value], float] = lambda value: 0.0
    """The noise that one more pass over a tensor must save."""


def equalise(
    context: PlanningContext,
    effects: Effects,
    plan: Plan,
    trained: Collection[str],
    on_codes: OnCodes = OnCodes(),
) -> None:
    """`trained` layers keep their weights."""
    # One scale for all of a layer's weights could not absorb its outputs' scales.
    if not (context.calibration and context.options.rescale and context.options.per_channel):
        return
    rescalable = {
        node: layer
        for node, layer in context.layer_at.items()
        if not plan[layer].formats.weights.is_float
        and context.readers_of[layer.value] == 1
        and layer.has_output_channels
        and layer.name not in trained
    }
    seen: set[ir.Value] = set()
    for layer in dict.fromkeys(rescalable.values()):
        if layer.output not in seen:
            stream = trace(layer, rescalable, on_codes.nodes)
            seen.update(stream.tensors)
            is_trained = any(value.name in context.trained_quantizers for value in stream.tensors)
            limits = len(stream.ceilings) + bool(stream.gates)
            if stream.closed and not is_trained and stream.readers and limits <= 1:
                _rescale(context, effects, plan, stream, on_codes)


def _rescale(
    context: PlanningContext, effects: Effects, plan: Plan, stream: Stream, on_codes: OnCodes
) -> None:
    observed = {value: d for value in stream.tensors if (d := context.distribution(value))}
    if not all(map(context.input_of, stream.readers)):
        return
    if any(seen.channels != stream.channels for seen in observed.values()):
        return
    readers = [ReadingLayer.of(layer, effects) for layer in stream.readers]
    roundings = [
        (
            replace(seen, reach=np.clip(seen.reach, *visible_bounds(value))),
            effects.of_tensor(value, seen) * on_codes.noise_of(value),
        )
        for value, seen in observed.items()
    ]
    model = NoiseModel(roundings, readers, context.target.activations)
    choice = model.best(ceiling=min(stream.ceilings, default=None))
    if stream.gates:  # the factors that restore their inputs are codes too
        scale = choice.channel_map.scale
        step = scale.max() / CALIBRATED.steps
        choice = model.predict(ChannelMap(np.ceil(scale / step - 1e-3).clip(1) * step, 0 * scale))
    before, channel_map = model.unchanged.noise, choice.channel_map
    passes = (on_codes.worth(operand(x, 0)) * (1 + is_op(x, "HardSwish")) for x in stream.gates)
    if decibels(before) - decibels(choice.noise + sum(passes)) < LEAST_GAIN_DB:
        return
    plan.maps.update((str(value.name), channel_map) for value in stream.tensors)
    plan.gates.update(
        (str(node.name), Gate(channel_map, axis)) for node, axis in stream.gates.items()
    )
    for layer in stream.writers:
        plan[layer].output_map = channel_map
    for layer in stream.readers:
        plan[layer].input_map = channel_map
