"""Fold BatchNorm, and a row of Muls and Adds by channel, into the Conv after it.

Where that cannot be, the row becomes a depthwise Conv of one tap, whose weights int8 holds exactly.
Either way, no constant is cut to 8 bits and no tensor is rounded twice.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import Layer, find_layers
from qtool.graph.passes.affine import affine_step
from qtool.graph.passes.respell import Respelling
from qtool.graph.query import is_constant, is_op, is_static, sizes_of, sole_consumer
from qtool.signature import Array


class Scaling(NamedTuple):
    """What a layer has taken over."""

    gain: Array
    result: str | None
    """The tensor that it makes, if it is a new layer."""


def fold_scalings(editor: Editor, has_channels: Callable[[ir.Value], bool]) -> dict[str, Scaling]:
    """By layer. One takes a new input only if calibration `has_channels` of that."""
    convs = {x.node: x for x in find_layers(editor.model) if is_op(x.node, "Conv")}
    found, taken = {}, set[ir.Node]()
    for first in list(editor.model.graph):
        source = next((value for value in first.inputs if not is_constant(value)), None)
        if first in taken or source is None or not is_static(source) or len(sizes_of(source)) < 3:
            continue
        row, gain, offset = _row_from(first, source)
        if not row or not np.isfinite([gain, offset]).all():
            continue
        taken.update(row)
        result = row[-1].outputs[0]
        only = sole_consumer(result)
        reader = convs.get(only) if only else None
        is_shiftable = reader and not (reader.is_padded and offset.any())
        if reader and is_shiftable and has_channels(source) and len(reader.value.uses()) == 1:
            _fold(editor, reader, source, gain, offset)
            found[reader.name] = Scaling(gain, None)
        elif any(is_op(node, "BatchNormalization") for node in row) or (
            len(row) > 1 and not convs.keys().isdisjoint(result.consumers())
        ):
            found[str(row[-1].name)] = Scaling(gain, str(result.name))
            shape = -1, *[1] * (len(sizes_of(source)) - 1)
            constants = (ir.Tensor(x.astype(np.float32)) for x in (gain.reshape(shape), offset))
            new = Respelling(editor, row[-1])
            new.finish(new.layer("Conv", source, *constants, group=len(gain)))
    return found


def _row_from(first: ir.Node, source: ir.Value) -> tuple[list[ir.Node], Array, Array]:
    _, channels, *sides = sizes_of(source)
    row, gain, offset = [], np.ones(channels), np.zeros(channels)
    node: ir.Node | None = first
    while node and (step := affine_step(node, source, channels, 2 + len(sides))):
        row.append(node)
        gain, offset = gain * step[0], offset * step[0] + step[1]
        source = node.outputs[0]
        node = sole_consumer(source)
    return row, gain, offset


def _fold(editor: Editor, layer: Layer, source: ir.Value, gain: Array, offset: Array) -> None:
    filters, bias, node = layer.filters(), layer.bias(), layer.node
    gains, offsets = (x.reshape(len(filters), 1, -1, 1) for x in (gain, offset))
    weights = layer.as_stored((filters * gains).astype(np.float32))
    bias = (filters * offsets).sum((2, 3)).ravel() + (0 if bias is None else bias)
    node.resize_inputs(3)
    node.replace_input_with(0, source)
    node.replace_input_with(1, editor.constant(f"{node.name}_weight", weights))
    node.replace_input_with(2, editor.constant(f"{node.name}_bias", bias.astype(np.float32)))
