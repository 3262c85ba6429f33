"""Filling in a plan from the engine's graph, in which all spellings of a layer look alike."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.engine.graph import Graph, Node
from qtool.engine.ops.products import PRODUCTS, Operands
from qtool.engine.rewrites.dialects import DEQUANTIZE, DYNAMIC, QUANTIZE, code_type
from qtool.evaluation.metadata import Interface
from qtool.graph.layers import Layer, Weight
from qtool.graph.query import attribute
from qtool.quantization.formats import LayerFormats, Treatment
from qtool.quantization.plan import (
    ChannelMap,
    Plan,
    QuantizedWeights,
    Quantizer,
    TensorPlan,
    WeightPlan,
)
from qtool.quantization.targets import BY_CALL, BY_ROW, CALIBRATED, INT8_WEIGHTS
from qtool.signature import Array

# The engine leaves these operators as they are for codes of other than 8 bits.
_QUANTIZE = (QUANTIZE, "QuantizeLinear", "com.microsoft:QuantizeLinear")
_DEQUANTIZE = (DEQUANTIZE, "DequantizeLinear", "com.microsoft:DequantizeLinear")


class UnknownForm(Exception):
    """The file computes something in a way that the analysis does not know."""


@dataclass
class PlanReader:
    graph: Graph
    interface: Interface
    plan: Plan
    results: dict[str, str]

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        written = [node for node in self.graph.nodes if node.origin]
        return {node.name: node for node in (*written, *self.graph.having(*PRODUCTS))}

    def read(self, weight: Weight, counterpart: ir.Node, treatment: Treatment | None) -> None:
        """`treatment` is what the file's metadata says, if qtool wrote it."""
        formats, node = LayerFormats(INT8_WEIGHTS), self._nodes.get(str(counterpart.name))
        planned = WeightPlan(weight.node.op_type, formats, "", weight.tensor.size)
        if node is None:
            self._table(weight, planned)
        elif isinstance(weight, Layer):
            result = self._layer(weight, node, planned, treatment)
            is_renamed = result.startswith("~")  # by the engine, which replaced the node
            self.results[weight.name] = str(counterpart.outputs[0].name) if is_renamed else result
        else:
            planned.weights = self._float_weights(weight, node)
        self.plan.weights[weight.slot] = planned

    def _table(self, table: Weight, planned: WeightPlan) -> None:
        rows = str(table.node.outputs[0].name)
        if scaling := self.graph.producer(rows, "Mul"):
            rows, factors = self.graph.split_constant(scaling)
            by_column = np.broadcast_to(self._constant(factors).ravel(), table.inputs)
            planned.input_map = ChannelMap(1 / by_column, np.zeros_like(by_column))
        if (lookup := self.graph.producer(rows, "qtool:Embedding")) is None:
            raise UnknownForm
        codes, quant = self.graph.array(lookup.inputs[1]), lookup.attrs["quant"]
        scale, zero = (np.reshape(x, (-1, 1)) for x in (quant.scale, quant.zero_point))
        planned.weights = _quantized_weights(table, codes, scale, zero)

    def _float_weights(self, weight: Weight, node: Node) -> QuantizedWeights:
        """Of a node that multiplies in float."""
        real = self._constant(node.input(weight.index))
        if real.dtype.kind != "f":
            raise UnknownForm
        return _quantized_weights(weight, real, 1, 0, bool(node.attrs.get("transB")))

    def _layer(
        self, layer: Layer, node: Node, planned: WeightPlan, treatment: Treatment | None
    ) -> str:
        graph, bias = self.graph, None
        if node.op in PRODUCTS:
            source, bias = self._product(layer, node, planned)
        else:
            planned.weights, source = self._float_weights(layer, node), None
            bias = self._constant(node.input(2)) if node.input(2) else None
            if real := graph.producer(node.inputs[0], *_DEQUANTIZE):
                planned.input = self._quantizer(*map(real.input, range(3)))
        formats = CALIBRATED if planned.input else BY_CALL if source else None
        end = node.output
        if source and (restoring := self._row_steps_after(source, end)):
            formats, end = BY_ROW, restoring.output
        # What a weight-only layer reads may have been rounded for another layer.
        if formats and treatment != "weight_only":
            planned.formats = replace(planned.formats, input=formats)
        # In qtool's files, a quantizer after any layer but a static Conv belongs to the next one.
        requantizes = planned.formats.is_static and (not treatment or layer.operator.requantizes)
        return self._bias_and_result(layer, planned, end, bias, requantizes)

    def _product(
        self, layer: Layer, node: Node, planned: WeightPlan
    ) -> tuple[Node | None, Array | None]:
        """Reads the weights and the input's quantizer. Gives that quantizer's node, and a bias."""
        graph, given = self.graph, Operands(*node.inputs)
        origin = given.x
        while (source := graph.producer(origin)) and source.op not in (QUANTIZE, DYNAMIC):
            origin = source.input(0)
        codes = self._constant(given.w)
        axis = 0 if node.op == "qtool:Conv" else codes.ndim - 1
        scale, zero = (self._along(n, axis, codes.ndim) for n in (given.w_scale, given.w_zero))
        if node.attrs["result"] == np.int32 or not given.w_scale:
            raise UnknownForm
        if source and source.op == QUANTIZE:
            planned.input = self._quantizer(source.output, *source.inputs[1:])
        if given.x_scale:
            planned.input = self._quantizer(given.x, given.x_scale, given.x_zero)
        elif not given.x_params:  # the engine has multiplied the weights' scale by the input's
            coded = self.interface.inputs.get(origin)
            step = planned.input.scale if planned.input else coded.scale if coded else 1.0
            planned.input = replace(self._quantizer(given.x, "", given.x_zero), scale=step)
            scale = scale / step
        planned.weights = _quantized_weights(layer, codes, scale, zero)
        if not given.bias:
            return source, None
        if planned.input is None:
            raise UnknownForm
        return source, graph.array(given.bias).ravel() * scale.ravel() * planned.input.scale

    def _row_steps_after(self, quantize: Node, product: str) -> Node | None:
        """The Mul that gives each row of a product back the step that its input was divided by."""
        graph, restore = self.graph, self.graph.sole_reader(product, "Mul")
        divide = graph.producer(quantize.inputs[0], "Div")
        if divide and restore and graph.producer(divide.inputs[1], "Max"):
            return restore if restore.other(product) == divide.inputs[1] else None
        return None

    def _bias_and_result(
        self, layer: Layer, planned: WeightPlan, end: str, bias: Array | None, requantizes: bool
    ) -> str:
        """Follows `end`, the layer's product, for as long as it still is the layer's result."""
        graph, product = self.graph, None
        rounding = graph.sole_reader(end, *_QUANTIZE) if requantizes else None
        real = end
        if rounding:
            back = graph.sole_reader(rounding.output, *_DEQUANTIZE)
            real = back.output if back and layer.bias() is not None else ""
        add = graph.sole_reader(real, "Add")
        if bias is None and add and (bias := self._as_bias(layer, add.other(real))) is not None:
            end = add.output
            product, rounding = rounding, None
        if requantizes and rounding is None:
            clamp = graph.sole_reader(end, "Relu", "Clip")
            rounding = graph.sole_reader(clamp.output if clamp else end, *_QUANTIZE)
        if bias is not None:
            planned.bias = np.broadcast_to(bias.ravel(), layer.outputs).astype(np.float32)
        elif layer.bias_add is not None:
            product, rounding = rounding, None
        self._add_result(layer.node.outputs[0], product)
        self._add_result(after_clamp(layer.output), rounding)
        if bias is None and layer.bias() is not None:
            return ""
        return rounding.output if rounding else end

    def _add_result(self, value: ir.Value, rounding: Node | None) -> None:
        if rounding is not None:
            quantizer = self._quantizer(rounding.output, rounding.input(1), rounding.input(2))
            self.plan.tensors[str(value.name)] = TensorPlan(quantizer, is_result=True)

    def _as_bias(self, layer: Layer, name: str) -> Array | None:
        if (term := self._stored(name)) is None or not layer.has_output_channels:
            return None
        is_along_channels = term.shape[layer.channel_axis :][:1] == (term.size,) == (layer.outputs,)
        return term if term.size == 1 or is_along_channels else None

    def _quantizer(self, codes: str, scale: str, zero: str) -> Quantizer:
        step = self._constant(scale) if scale else np.ones(())
        stated = code_type(self.graph, codes, zero)
        dtype = np.dtype(np.uint8) if stated is None else stated
        if step.size != 1 or dtype.kind not in "iu" or not 0 < step.item() < np.inf:
            raise UnknownForm
        return Quantizer(float(step.item()), int(self._along(zero, 0, 1).item()), dtype.name)

    def _stored(self, name: str) -> Array | None:
        """A constant. The engine has dequantized it already, unless it has 4 or 16 bits."""
        source = self.graph.producer(name, *_DEQUANTIZE)
        codes = self.graph.constant(source.inputs[0]) if source else None
        if source is None or codes is None or source.attrs.get("block_size"):
            return self.graph.constant(name)
        axis = source.attrs.get("axis", 1) % max(codes.ndim, 1)
        scale, zero = (self._along(source.input(n), axis, codes.ndim) for n in (1, 2))
        return np.reshape((codes.astype(np.float32) - zero) * scale, codes.shape)

    def _constant(self, name: str) -> Array:
        if (found := self._stored(name)) is None:
            raise UnknownForm
        return found

    def _along(self, name: str, axis: int, rank: int) -> Array:
        """A scale or a zero point, shaped to broadcast against its codes. An omitted one is 0."""
        found = self._constant(name).astype(np.float32) if name else np.zeros((), np.float32)
        is_spread = axis and found.ndim > 1  # as a matrix product's may be
        return found if is_spread else found.reshape(-1, *[1] * (rank - 1 - axis))


def _quantized_weights(
    weight: Weight, codes: Array, scale: Array | int, zero: Array | int, is_transposed: bool = False
) -> QuantizedWeights:
    """Unless they are signed bytes with a scale for each output, they are kept as floats."""
    is_turned = is_transposed != bool(attribute(weight.node, "transB", 0))
    if (codes.T if is_turned else codes).shape != weight.tensor.shape.numpy():
        raise UnknownForm

    def as_filters(stored: Array) -> Array:
        whole = np.broadcast_to(stored, codes.shape)
        return weight.as_filters(whole.T if is_turned else whole)

    steps = as_filters(np.asarray(scale, np.float32))
    if codes.dtype == np.int8 and not np.any(zero) and (steps == steps[:, :, :1, :1]).all():
        return QuantizedWeights(as_filters(codes), steps[:, :, 0, 0].flatten())
    real = as_filters(np.subtract(codes, zero, dtype=np.float32)) * steps
    return QuantizedWeights(real, np.ones((), np.float32))
