"""How a quantized file writes one layer: with QDQ pairs, or with one of the integer operators."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.evaluation.layers.constants import UnknownForm, along, dequantize, evaluate, is_stored
from qtool.graph.layers import Layer
from qtool.graph.query import attribute, input_at, operand, other_input, producer, sole_consumer
from qtool.quantization.plan import Quantizer
from qtool.signature import Array

_FLOAT_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INTEGER_OPS = ("ConvInteger", "MatMulInteger")
# Where the bias and the result's scale are among the inputs. The first six are alike in all.
_FUSED_OPS = {"QLinearConv": (8, 6), "QLinearMatMul": (8, 6), "QGemm": (6, 7)}

LAYER_OPS = (*_FLOAT_OPS, *_INTEGER_OPS, *_FUSED_OPS)


@dataclass
class Form:
    node: ir.Node
    end: ir.Value
    """The furthest tensor that still is this layer's result."""
    weight_parts: tuple[ir.Value | None, ...]
    """The decoded weights, or their codes, scale and zero point."""
    input: Quantizer | None = None
    is_dynamic: bool = False
    """One range is found for the whole call."""
    by_row: bool = False
    """Each row is divided by its step before, and the product multiplied by that after.

    In a file that also has `is_dynamic`, the divisor is the row's largest magnitude.
    """
    bias: Array | None = None
    product: Quantizer | None = None
    """Rounds the product before the bias is added."""
    result: Quantizer | None = None
    """Rounds the result, after any Relu or Clip. `end` then holds its codes."""

    def weights(self, layer: Layer) -> Array:
        """Dequantized, and laid out as the float layer stores them."""
        is_turned = bool(attribute(self.node, "transB", 0))
        first, *parameters = (
            np.zeros((), np.int8) if part is None else evaluate(part) for part in self.weight_parts
        )
        if parameters:
            scale, zero_point = parameters[:2]
            first = dequantize(
                first, scale, zero_point, 0 if is_turned or not layer.reads_rows else -1
            )
        if is_turned != bool(attribute(layer.node, "transB", 0)):
            first = first.T
        if first.shape != layer.tensor.shape.numpy():
            raise UnknownForm
        return first.astype(np.float32, copy=False)


def weights_of(node: ir.Node) -> ir.Value | None:
    return input_at(node, 0 if node.op_type == "Gather" else 3 if node.op_type in _FUSED_OPS else 1)


def read_form(node: ir.Node, layer: Layer, *, takes_result: bool) -> Form:
    """Without `takes_result`, a QuantizeLinear that follows belongs to the next layer."""
    if node.op_type in _FUSED_OPS:
        form = _fused(node)
    else:
        form = _integer(node) if node.op_type in _INTEGER_OPS else _qdq(node)
    _take_row_steps(form)
    takes_result &= form.input is not None and not form.by_row
    if takes_result:
        _take_quantizer(form)
    if form.bias is None:
        _take_bias(form, layer)
    if takes_result and form.result is None:
        _take_quantizer(form, behind=sole_consumer(form.end, "Relu", "Clip"))
    if form.bias is not None:
        form.bias = np.broadcast_to(form.bias.ravel(), layer.outputs).astype(np.float32)
    elif layer.bias_add is not None:
        form.product, form.result = form.result, None
    return form


def _qdq(node: ir.Node) -> Form:
    form = Form(node, node.outputs[0], (operand(node, 1),))
    if input_at(node, 2) is not None:
        form.bias = evaluate(node.inputs[2])
    source = operand(node, 0).producer()
    if source is not None and source.op_type == "DequantizeLinear":
        _take_input(form, input_at(source, 1), input_at(source, 2))
    return form


def _integer(node: ir.Node) -> Form:
    cast = sole_consumer(node.outputs[0], "Cast")
    rescale = cast and sole_consumer(cast.outputs[0], "Mul")
    if cast is None or rescale is None:
        raise UnknownForm
    steps = other_input(rescale, cast.outputs[0]).producer()
    if steps is None or steps.op_type != "Mul":
        raise UnknownForm
    input_scale, weight_scale = steps.inputs if is_stored(steps.inputs[1]) else steps.inputs[::-1]
    form = Form(node, rescale.outputs[0], (operand(node, 1), weight_scale, input_at(node, 3)))
    _take_input(form, input_scale, input_at(node, 2))
    return form


def _fused(node: ir.Node) -> Form:
    bias, result = _FUSED_OPS[node.op_type]
    form = Form(node, node.outputs[0], tuple(node.inputs[3:6]))
    form.input = _quantizer(input_at(node, 1), input_at(node, 2))
    if input_at(node, bias) is not None:
        steps = along(evaluate(node.inputs[4]), 0, 1) * form.input.scale
        form.bias = evaluate(node.inputs[bias]) * steps
    if input_at(node, result) is not None:
        form.result = _quantizer(node.inputs[result], input_at(node, result + 1))
    return form


def _take_input(form: Form, scale: ir.Value | None, zero_point: ir.Value | None) -> None:
    finder = None if scale is None else scale.producer()
    form.is_dynamic = finder is not None and finder.op_type == "DynamicQuantizeLinear"
    form.input = None if form.is_dynamic else _quantizer(scale, zero_point)


def _take_row_steps(form: Form) -> None:
    codes = form.node.inputs[0]
    if back := producer(codes, "DequantizeLinear"):
        codes = back.inputs[0]
    quantize = producer(codes, "QuantizeLinear", "DynamicQuantizeLinear")
    divide = producer(quantize.inputs[0], "Div") if quantize else None
    steps, restore = divide.inputs[1] if divide else None, sole_consumer(form.end, "Mul")
    if restore and producer(steps, "Max") and other_input(restore, form.end) is steps:
        form.by_row, form.end = True, restore.outputs[0]


def _take_bias(form: Form, layer: Layer) -> None:
    value = form.end
    if form.result is not None:
        back = _only_reader(value, "DequantizeLinear")
        if back is None or layer.bias() is None:
            return
        value = back.outputs[0]
    add = sole_consumer(value, "Add")
    addend = None if add is None else other_input(add, value)
    if add is None or not layer.has_output_channels or not is_stored(addend):
        return
    bias = evaluate(addend)
    is_along_channels = bias.shape[layer.channel_axis :][:1] == (bias.size,)
    if bias.size == 1 or (bias.size == layer.outputs and is_along_channels):
        form.bias, form.end = bias, add.outputs[0]
        form.product, form.result = form.result, None


def _take_quantizer(form: Form, behind: ir.Node | None = None) -> None:
    node = _only_reader(behind.outputs[0] if behind else form.end, "QuantizeLinear")
    if node is not None and form.result is None:
        form.result, form.end = _quantizer(node.inputs[1], input_at(node, 2)), node.outputs[0]


def _only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    """Some tools repeat a quantizer for each reader. Any operator set counts."""
    readers = value.consumers()
    alike = readers and all(node.op_type == op_type for node in readers)
    return readers[0] if alike and not value.is_graph_output() else None


def _quantizer(scale: ir.Value | None, zero_point: ir.Value | None) -> Quantizer:
    step = evaluate(scale)
    zero = np.zeros((), np.uint8) if zero_point is None else evaluate(zero_point)
    if step.size != 1 or zero.dtype.kind not in "iu" or not 0 < step.item() < np.inf:
        raise UnknownForm
    return Quantizer(float(step.item()), int(zero.item()), zero.dtype.name)
