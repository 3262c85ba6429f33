"""Cross-layer equalisation: channel scales that one layer's weights hand to the next's.

A positive scale commutes with Relu, pooling and the Add of two tensors that both carry it, so a
whole residual stream is rescaled at no cost. A Clip at `c` stays as it is: a channel scaled by
`s <= 1` is then clipped at `c * s`, which is kept above all that calibration saw there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qtool.graph.layers import Layer
from qtool.graph.operators import Role, operator_of
from qtool.graph.query import attribute, is_constant, is_op, rank
from qtool.graph.roles import clamp_bounds, role_of
from qtool.quantization.algorithms.noise import NoiseModel, ReadingLayer, decibels
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.quantization.plan import Plan

_LEAST_GAIN_DB = 0.5


@dataclass
class _Stream:
    """Tensors that must share their scales, with the layers at both ends."""

    channels: int
    tensors: dict[ir.Value, None] = field(default_factory=dict)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    ceilings: set[float] = field(default_factory=set)
    closed: bool = True


def equalise(
    context: PlanningContext,
    effects: Effects,
    plan: Plan,
    rescalable: Mapping[ir.Node, Layer],
) -> None:
    """`rescalable` are the layers whose weights may change, by node and by bias Add."""
    seen: set[ir.Value] = set()
    for layer in dict.fromkeys(rescalable.values()):
        if layer.output not in seen:
            stream = _trace(layer, rescalable)
            seen.update(stream.tensors)
            is_trained = any(value.name in plan.tensors for value in stream.tensors)
            if stream.closed and not is_trained and stream.readers and len(stream.ceilings) <= 1:
                _rescale(context, effects, plan, stream)


def _rescale(context: PlanningContext, effects: Effects, plan: Plan, stream: _Stream) -> None:
    observed = {value: d for value in stream.tensors if (d := context.distribution(value))}
    if not all(map(context.input_of, stream.readers)):
        return
    if any(seen.channels != stream.channels for seen in observed.values()):
        return
    readers = [ReadingLayer.of(layer, effects) for layer in stream.readers]
    roundings = [(seen, effects.of_tensor(value, seen)) for value, seen in observed.items()]
    model = NoiseModel(roundings, readers, context.target.activations)
    choice = model.best(ceiling=min(stream.ceilings, default=None))
    if decibels(model.unchanged.noise) - decibels(choice.noise) < _LEAST_GAIN_DB:
        return
    plan.maps.update((str(value.name), choice.channel_map) for value in stream.tensors)
    for layer in stream.writers:
        plan[layer].output_map = choice.channel_map
    for layer in stream.readers:
        plan[layer].input_map = choice.channel_map


def _trace(start: Layer, rescalable: Mapping[ir.Node, Layer]) -> _Stream:
    stream = _Stream(start.outputs)
    axes = {start.output: start.channel_axis}
    pending = [start.output]

    def join(value: ir.Value | None, axis: int) -> None:
        if value is not None and value not in axes:
            pending.append(value)
            axes[value] = axis
        stream.closed &= value is not None and axes[value] == axis

    while pending:
        value = pending.pop()
        axis, maker = axes[value], value.producer()
        stream.tensors[value] = None
        stream.closed &= not value.is_graph_output()
        writer = rescalable.get(maker) if maker else None
        if writer is not None and writer.output is value:
            stream.writers.append(writer)
            stream.closed &= (writer.outputs, writer.channel_axis) == (stream.channels, axis)
        elif maker is not None and _passes_scales(maker, stream, axis):
            for source in _carried(maker):
                join(source, 1 - (rank(source) or 0) if _drops_unit_axes(maker, stream) else axis)
        else:
            stream.closed = False
        for node, index in value.uses():
            reader = rescalable.get(node)
            if reader is not None and reader.node is node and index == 0:
                stream.readers.append(reader)
                stream.closed &= (reader.inputs, reader.channel_axis) == (stream.channels, axis)
            elif value in _carried(node) and _passes_scales(node, stream, axis):
                join(node.outputs[0], -1 if _drops_unit_axes(node, stream) else axis)
            elif not is_op(node, "Shape"):
                stream.closed = False
    return stream


def _carried(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs if node.op_type == "Add" else node.inputs[:1])


def _passes_scales(node: ir.Node, stream: _Stream, axis: int) -> bool:
    if is_op(node, "Add"):
        return not any(map(is_constant, node.inputs))
    if role_of(node) is Role.CLAMP:
        low, high = clamp_bounds(node) or (-1, 0)
        stream.ceilings.update([high] if np.isfinite(high) else [])
        return low == 0
    if operator_of(node).pools:
        return len(node.outputs) == 1 and axis == 1 - (rank(node.inputs[0]) or 0)
    if is_op(node, "Resize"):
        return (
            _channels(node.inputs[0], axis) == _channels(node.outputs[0], axis) == stream.channels
        )
    return is_op(node, "LeakyRelu") or _drops_unit_axes(node, stream)


def _channels(value: ir.Value | None, axis: int) -> object:
    return value.shape[axis] if value and value.shape and len(value.shape) >= -axis else None


def _drops_unit_axes(node: ir.Node, stream: _Stream) -> bool:
    """(batch, channels, 1, 1) to (batch, channels), as before a classifier."""
    source = node.inputs[0] if is_op(node, "Flatten", "Reshape", "Squeeze") else None
    if source is None or source.shape is None or rank(node.outputs[0]) != 2:
        return False
    pooled = list(source.shape[1:]) == [stream.channels, *[1] * (len(source.shape) - 2)]
    return pooled and attribute(node, "axis", 1) == 1
