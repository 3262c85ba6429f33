"""Folding a channel map into the normalisation before its layers, where there is one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.graph.layers import Layer
from qtool.graph.query import (
    attribute,
    channel_vector,
    input_at,
    is_op,
    operand,
    other_input,
    producer,
    rank,
    sole_consumer,
)
from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import ChannelMap, Plan
from qtool.signature import Array

_Slot = tuple[ir.Node, int]


@dataclass(frozen=True)
class Norm:
    """The gain and offset of a normalisation that can absorb a map."""

    tensors: tuple[ir.Value, ...]
    gain: _Slot
    offset: _Slot
    skips: tuple[Layer, ...] | None
    """Layers whose results are added to the same tensor, and whose biases can undo a shift.
    None if something else reads it."""


def apply_map(plan: Plan, layers: list[Layer], channel_map: ChannelMap, norm: Norm | None) -> None:
    if (channel_map.scale == 1).all() and not channel_map.shift.any():
        return
    for layer in layers:
        plan[layer].input_map = channel_map
        plan[layer].maps_own_input = norm is None or norm.skips != ()
    if norm is None or norm.skips is None:
        return
    ones = np.ones_like(channel_map.scale)
    absorbed = ChannelMap(ones, channel_map.shift) if norm.skips else channel_map
    plan.maps.update((str(value.name), absorbed) for value in norm.tensors)
    gain, offset = (_vector(slot, len(ones)) for slot in (norm.gain, norm.offset))
    assert gain is not None
    plan.constants[str(norm.gain[0].name), norm.gain[1]] = gain / absorbed.scale
    plan.constants[str(norm.offset[0].name), norm.offset[1]] = absorbed.apply(
        np.zeros_like(ones) if offset is None else offset
    )
    for skip in norm.skips:
        plan[skip].output_map = ChannelMap(ones, -channel_map.shift)


def _vector(slot: _Slot, channels: int) -> Array | None:
    return channel_vector(input_at(*slot), channels, -1, rank(slot[0].outputs[0]) or 1)


def norm_before(context: PlanningContext, plan: Plan, layers: list[Layer]) -> Norm | None:
    value, channels = layers[0].input, layers[0].inputs
    nodes, tensors = {layer.node for layer in layers}, [value]
    # Exporters flatten the tokens before a Gemm; the channels stay last.
    if (reshape := producer(value, "Reshape")) and not _other_readers(value, nodes):
        value, nodes = operand(reshape, 0), {reshape}
        tensors.append(value)
        if value.shape is None or list(value.shape[-1:]) != [channels]:
            return None
    slots = _affine_slots(value, channels)
    if slots is None or not layers[0].reads_rows or any(v.is_graph_output() for v in tensors):
        return None
    others = _other_readers(value, nodes)
    skips = [_skip_layer(context.layer_at, plan, node, value, channels) for node in others]
    found = tuple(skip for skip in skips if skip is not None)
    return Norm(tuple(tensors), *slots, found if len(found) == len(skips) else None)


def _other_readers(value: ir.Value, known: Collection[ir.Node]) -> list[ir.Node]:
    return [node for node in value.consumers() if node not in known and not is_op(node, "Shape")]


def _affine_slots(value: ir.Value, channels: int) -> tuple[_Slot, _Slot] | None:
    """A LayerNormalization's constants, or the Mul and Add that end a spelled-out one."""
    if norm := producer(value, "LayerNormalization"):
        over_last_axis = attribute(norm, "axis", -1) in (-1, (rank(value) or 0) - 1)
        offset_is_usable = input_at(norm, 2) is None or _vector((norm, 2), channels) is not None
        usable = over_last_axis and offset_is_usable and _vector((norm, 1), channels) is not None
        return ((norm, 1), (norm, 2)) if usable and value is norm.outputs[0] else None
    add = producer(value, "Add")
    for index in (0, 1) if add else ():
        assert add is not None
        mul = producer(add.inputs[1 - index], "Mul")
        if mul and sole_consumer(mul.outputs[0]) and _vector((add, index), channels) is not None:
            for position in (0, 1):
                if _vector((mul, position), channels) is not None:
                    return (mul, position), (add, index)
    return None


def _skip_layer(
    layer_at: Mapping[ir.Node, Layer], plan: Plan, add: ir.Node, value: ir.Value, channels: int
) -> Layer | None:
    other = other_input(add, value) if is_op(add, "Add") else None
    maker = other.producer() if other is not None and sole_consumer(other) else None
    layer = layer_at.get(maker) if maker else None
    if not (layer and layer.reads_rows and layer.has_output_channels and layer.outputs == channels):
        return None
    return layer if plan[layer].formats.is_integer and plan[layer].output_map is None else None
