"""The tensors that must share their channels' scales, with the layers at both ends.

A positive scale commutes with Relu, pooling and the Add of two tensors that both carry it. Where
every operator is quantized anyway, it also passes a gated activation such as SiLU, whose gate is
then given the original values back.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qtool.graph.layers import Layer
from qtool.graph.operators import Role, operator_of
from qtool.graph.query import attribute, is_constant, is_op, producer, rank
from qtool.graph.roles import UNBOUNDED, clamp_bounds, role_of, visible_bounds

_GATES = ("HardSigmoid", "Sigmoid")


@dataclass
class Stream:
    channels: int
    tensors: dict[ir.Value, int] = field(default_factory=dict)
    """Each with its channel axis."""
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    ceilings: set[float] = field(default_factory=set)
    gates: dict[ir.Node, int] = field(default_factory=dict)
    """The nodes that need the original values, with their channel axis."""
    closed: bool = True


def trace(
    start: Layer, rescalable: Mapping[ir.Node, Layer], on_codes: Collection[ir.Node]
) -> Stream:
    """`on_codes` are the nodes of a target on which every operator is quantized."""
    stream = Stream(start.outputs)
    axes = {start.output: start.channel_axis}
    pending = [start.output]

    def join(value: ir.Value | None, axis: int) -> None:
        if value is not None and value not in axes:
            pending.append(value)
            axes[value] = axis
        stream.closed &= value is not None and axes[value] == axis

    def carried(node: ir.Node, axis: int) -> list[ir.Value | None]:
        """The inputs whose scales reach its result."""
        if _passes_scales(node, stream, axis):
            return list(node.inputs if node.op_type == "Add" else node.inputs[:1])
        return _carried_on_codes(node, stream, axis) if node in on_codes else []

    while pending:
        value = pending.pop()
        axis, maker = axes[value], value.producer()
        stream.tensors[value] = axis
        stream.closed &= not value.is_graph_output()
        writer = rescalable.get(maker) if maker else None
        if writer is not None and writer.output is value:
            stream.writers.append(writer)
            stream.closed &= (writer.outputs, writer.channel_axis) == (stream.channels, axis)
        elif maker is not None and (sources := carried(maker, axis)):
            for source in sources:
                join(source, 1 - (rank(source) or 0) if _drops_unit_axes(maker, stream) else axis)
        else:
            stream.closed = False
        for node, index in value.uses():
            reader = rescalable.get(node)
            if reader is not None and reader.node is node and index == 0:
                stream.readers.append(reader)
                stream.closed &= (reader.inputs, reader.channel_axis) == (stream.channels, axis)
            elif value in carried(node, axis):
                join(node.outputs[0], -1 if _drops_unit_axes(node, stream) else axis)
            elif node in on_codes and is_op(node, *_GATES) and visible_bounds(value) != UNBOUNDED:
                stream.gates[node] = axis
            elif not is_op(node, "Shape"):
                stream.closed = False
    return stream


def _carried_on_codes(node: ir.Node, stream: Stream, axis: int) -> list[ir.Value | None]:
    if is_op(node, "HardSwish"):
        stream.gates[node] = axis
        return [node.inputs[0]]
    for index in (0, 1) if is_op(node, "Mul") else ():
        own, gate = node.inputs[index], node.inputs[1 - index]
        if producer(gate, *_GATES) and _channels(own, axis) == stream.channels:
            return [own]
    return []


def _passes_scales(node: ir.Node, stream: Stream, axis: int) -> bool:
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


def _drops_unit_axes(node: ir.Node, stream: Stream) -> bool:
    """(batch, channels, 1, 1) to (batch, channels), as before a classifier."""
    source = node.inputs[0] if is_op(node, "Flatten", "Reshape", "Squeeze") else None
    if source is None or source.shape is None or rank(node.outputs[0]) != 2:
        return False
    pooled = list(source.shape[1:]) == [stream.channels, *[1] * (len(source.shape) - 2)]
    return pooled and attribute(node, "axis", 1) == 1
