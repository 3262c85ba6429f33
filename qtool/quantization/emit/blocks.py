"""Layers and tables whose weights are held in blocks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.graph.edit import Editor
from qtool.graph.layers import Layer, Weight, find_layers, find_other_weights
from qtool.graph.ort_fusion import INT8_ACCURACY_LEVEL
from qtool.graph.passes.opset import convert_opset
from qtool.graph.query import channel_vector, input_at, is_op, operand, rank
from qtool.quantization.blocks.rounding import in_blocks
from qtool.quantization.emit.tensors import TensorWriter
from qtool.quantization.formats import Format
from qtool.quantization.plan import Plan, QuantizedWeights, WeightPlan
from qtool.signature import Array

_FLOAT = ir.DataType.FLOAT
_CONTRIB = "com.microsoft"
_BLOCKS_OPSET, _BLOCKS_IR_VERSION = 21, 10
# By operator: the inputs that its result is proportional to.
_GAINS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}


def standard_layers(model: ir.Model, plan: Plan, file_format: str) -> set[str]:
    """The layers that ONNX Runtime fuses from a DequantizeLinear. Raises the opset for them.

    It fuses none inside a branch, with shared weights or beside other quantizers. A model that has
    its operators already gains nothing from the standard form.
    """
    layers = [x for x in find_layers(model) if plan[x].formats.weights.block]
    if not layers or file_format == "qoperator" or plan.tensors:
        return set()
    if any(node.domain == _CONTRIB for node in model.graph.all_nodes()):
        return set()
    users = Counter(id(plan[x].weights) for x in (*layers, *find_other_weights(model)))
    found = {
        x.name for x in layers if x.node.graph is model.graph and users[id(plan[x].weights)] == 1
    }
    with suppress(QtoolError):
        if found and model.opset_imports[""] < _BLOCKS_OPSET:
            convert_opset(model, _BLOCKS_OPSET)
        model.ir_version = max(model.ir_version, _BLOCKS_IR_VERSION if found else 0)
        return found
    return set()


class BlockWriter:
    def __init__(
        self, editor: Editor, plan: Plan, tensors: TensorWriter, standard: set[str]
    ) -> None:
        self._editor, self._plan, self._tensors, self._standard = editor, plan, tensors, standard
        self._packed: dict[int, list[ir.Value]] = {}

    def write_layers(self, layers: Sequence[Layer]) -> None:
        readers: dict[ir.Value, list[Layer]] = {}
        for layer in layers:
            readers.setdefault(layer.input, []).append(layer)
        for own in readers.values():
            is_absorbed = self._absorb_map(own)
            for layer in own:
                self._write_layer(
                    layer, layer.input if is_absorbed else self._tensors.layer_input(layer)
                )

    def write_lookup(self, table: Weight) -> None:
        """Looks up the codes and then unpacks them, with standard operators."""
        editor, gather, planned = self._editor, table.node, self._plan[table]
        name, stored, width = str(gather.outputs[0].name), planned.formats.weights, table.inputs
        blocks = -(-width // stored.block)

        def op(op_type: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
            values = [x if isinstance(x, ir.Value) else editor.constant(name, x) for x in inputs]
            return editor.add(gather, op_type, values, f"{name}_{op_type.lower()}", **attributes)

        def shaped(x: ir.Value, *sizes: int) -> ir.Value:
            return op("Reshape", x, np.array([0, *sizes]))

        def first(x: ir.Value, count: int, of: int) -> ir.Value:
            return x if count == of else op("Slice", x, *np.array([[0], [count], [1]]))

        def halves(x: ir.Value, count: int) -> ir.Value:
            """Of each of `count` bytes, the low one first."""
            shifted = op("Floor", op("Mul", shaped(x, count, 1), np.array([1, 1 / 16], np.float32)))
            return op("Mod", shifted, np.array(16, np.float32), fmod=1)

        ids = op("Reshape", operand(gather, 1), np.array([-1]))
        picked = [op("Gather", part, ids) for part in self._packed_parts(planned, name)]
        codes, steps, *points = (op("Cast", part, to=_FLOAT) for part in picked)
        zeros: ir.Value | Array = np.array(stored.steps_each_way + 1, np.float32)
        if points:
            codes = shaped(halves(codes, blocks * stored.block // 2), blocks, stored.block)
            pairs = -(-blocks // 2)
            zeros = first(shaped(halves(points[0], pairs), 2 * pairs, 1), blocks, 2 * pairs)
        rows = op("Mul", op("Sub", codes, zeros), shaped(steps, blocks, 1))
        rows = first(shaped(rows, blocks * stored.block), width, blocks * stored.block)
        if planned.input_map is not None:
            rows = op("Mul", rows, 1 / planned.input_map.scale)
        shape = op("Concat", op("Shape", operand(gather, 1)), np.array([width]), axis=0)
        editor.replace(gather, op("Reshape", rows, shape), heir=picked[0])

    def _write_layer(self, layer: Layer, source: ir.Value) -> None:
        editor, node, planned = self._editor, layer.node, self._plan[layer]
        bias = None if layer.operator.bias is None else input_at(node, layer.operator.bias)
        stored, attributes = planned.formats.weights, {}
        if layer.name in self._standard:
            node.op_type, operands = "MatMul", [source, self._dequantized(layer, planned)]
        else:
            codes, steps, *points = self._packed_parts(planned, layer.name)
            # With its optimiser off, ONNX Runtime 1.32 gives zeros if the codes are constant and
            # the steps are not. With it on, both operators are folded away.
            if steps.dtype != _FLOAT:
                codes = editor.add(node, "Identity", [codes], f"{layer.name}_codes")
            operands = [source, codes, self._in_float32(steps, node), *points]
            node.op_type, node.domain = "MatMulNBits", _CONTRIB
            editor.model.opset_imports.setdefault(_CONTRIB, 1)
            attributes = {"K": layer.inputs, "N": layer.outputs, "bits": stored.bits}
            attributes |= {"block_size": stored.block, "accuracy_level": INT8_ACCURACY_LEVEL}
        node.attributes.clear()
        node.attributes.update({key: ir.AttrInt64(key, x) for key, x in attributes.items()})
        node.resize_inputs(len(operands))
        for index, value in enumerate(operands):
            node.replace_input_with(index, value)
        if bias is not None:
            total = editor.add(node, "Add", [node.outputs[0], bias], f"{layer.name}_product")
            editor.move_readers(node.outputs[0], total, keep=[x for x in [total.producer()] if x])

    def _absorb_map(self, layers: list[Layer]) -> bool:
        """Into the gain of the normalisation before the layers, if nothing else reads that."""
        value, channel_map = layers[0].input, self._plan[layers[0]].input_map
        maker, nodes = value.producer(), {layer.node for layer in layers}
        if channel_map is None or maker is None or value is not maker.outputs[0]:
            return False
        others = [
            node for node in value.consumers() if node not in nodes and not is_op(node, "Shape")
        ]
        if (
            others
            or value.is_graph_output()
            or any(self._plan[x].input_map is not channel_map for x in layers)
        ):
            return False

        def vector(index: int) -> Array | None:
            return channel_vector(input_at(maker, index), layers[0].inputs, -1, rank(value) or 1)

        places = [index for index in _GAINS.get(maker.op_type, ()) if input_at(maker, index)]
        if is_op(maker, "Mul"):
            places = [index for index in (0, 1) if vector(index) is not None][:1]
        gains = [gain for index in places if (gain := vector(index)) is not None]
        axis = maker.attributes.get_int("axis", -1)
        if not places or len(gains) < len(places) or axis not in (-1, (rank(value) or 0) - 1):
            return False
        for index, gain in zip(places, gains, strict=True):
            rescaled = (gain / channel_map.scale).astype(np.float32)
            maker.replace_input_with(index, self._editor.constant(f"{maker.name}_gain", rescaled))
        return True

    def _dequantized(self, layer: Layer, planned: WeightPlan) -> ir.Value:
        weights, stored, name = _weights_of(planned), planned.formats.weights, layer.name

        def constant(part: str, codes: Array) -> ir.Value:
            if stored.bits == 8:
                return self._editor.constant(f"{name}_{part}", np.ascontiguousarray(codes.T))
            packed = ir.PackedTensor(
                _two_a_byte(codes.T.ravel()), ir.DataType.UINT4, shape=codes.shape[::-1]
            )
            return self._editor.constant(f"{name}_{part}", packed)

        steps = self._editor.constant(f"{name}_steps", np.ascontiguousarray(weights.scale.T))
        inputs = [constant("codes", weights.codes[0, :, :, 0]), self._in_float32(steps, layer.node)]
        if weights.zero_points is not None:
            inputs.append(constant("zeros", weights.zero_points))
        layout = {"axis": 0, "block_size": stored.block}
        return self._editor.add(layer.node, "DequantizeLinear", inputs, f"{name}_weight", **layout)

    def _packed_parts(self, planned: WeightPlan, name: str) -> list[ir.Value]:
        """The codes, the steps and any zero points, as MatMulNBits takes them."""
        weights = _weights_of(planned)
        if id(weights) not in self._packed:
            parts = {
                "codes": _packed_codes(weights, planned.formats.weights),
                "steps": weights.scale,
            }
            if weights.zero_points is not None:
                parts["zeros"] = _two_a_byte(weights.zero_points)
            self._packed[id(weights)] = [
                self._editor.constant(f"{name}_{k}", x) for k, x in parts.items()
            ]
        return self._packed[id(weights)]

    def _in_float32(self, steps: ir.Value, reader: ir.Node) -> ir.Value:
        """A runtime does this once, as it loads the file."""
        if steps.dtype == _FLOAT:
            return steps
        return self._editor.add(reader, "Cast", [steps], f"{steps.name}32", to=_FLOAT)


def _weights_of(planned: WeightPlan) -> QuantizedWeights:
    assert planned.weights is not None
    return planned.weights


def _packed_codes(weights: QuantizedWeights, stored: Format) -> Array:
    blocks = in_blocks(weights.codes[0, :, :, 0], stored.block)
    return blocks.view(np.uint8) ^ np.uint8(128) if stored.bits == 8 else _two_a_byte(blocks)


def _two_a_byte(codes: Array) -> Array:
    """Along the last axis, the first in the low half."""
    pairs = in_blocks(codes, 2)
    return np.ascontiguousarray(pairs[..., 0] | pairs[..., 1] << 4)
