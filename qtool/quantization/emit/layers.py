"""The weighted layers and embedding tables of a plan, in either format."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import Layer, Weight
from qtool.graph.query import rank
from qtool.quantization.algorithms.rounding import mapped_parameters
from qtool.quantization.emit.tensors import Codes, TensorWriter
from qtool.quantization.plan import Plan, WeightPlan
from qtool.quantization.targets import Target
from qtool.signature import Array

_FLOAT = ir.DataType.FLOAT


class LayerWriter:
    """The node that does a layer's arithmetic keeps the user's name for it."""

    def __init__(
        self,
        editor: Editor,
        plan: Plan,
        tensors: TensorWriter,
        target: Target,
        file_format: str,
        other_weights: Sequence[Weight],
    ) -> None:
        self._editor, self._plan, self._tensors, self._target = editor, plan, tensors, target
        self._is_qoperator = file_format == "qoperator"
        self._tables = {id(plan[w].weights): w for w in other_weights if w.operator.looks_up}
        self._stored: dict[tuple[int, str], ir.Value] = {}

    def write_layer(self, layer: Layer) -> None:
        layer_plan, tensors = self._plan[layer], self._tensors
        result = tensors.result_codes(layer)
        formats = layer_plan.formats
        if not formats.is_integer:
            self.write_qdq(layer, tensors.layer_input(layer))
            return
        if formats.is_by_row:
            self._write_by_row(layer, layer_plan)
            return
        if layer.name in self._plan.byte_inputs and layer_plan.input:
            source = tensors.byte_codes(layer, self._plan.byte_inputs[layer.name], layer_plan.input)
        else:
            source = tensors.quantize(tensors.layer_input(layer), layer_plan.input)
        if not formats.is_static or (self._is_qoperator and layer.reads_rows):
            self._finish(layer, layer_plan, self._matmul_integer(layer, layer_plan, source))
        elif self._is_qoperator and result is not None:
            self._write_qlinear_conv(layer, layer_plan, source, result)
        else:
            self.write_qdq(layer, tensors.dequantize(source, layer.node))

    def write_qdq(self, layer: Layer, source: ir.Value) -> None:
        """The layer stays a float operator, and reads `source`."""
        layer.node.replace_input_with(0, source)
        layer.node.replace_input_with(layer.index, self._real_weights(layer, self._plan[layer]))
        self._write_bias(layer, self._plan[layer])

    def write_rescaled_floats(self, layer: Layer) -> None:
        """A float layer among layers whose channels are rescaled."""
        filters, bias = mapped_parameters(layer, self._plan[layer])
        weights = self._editor.constant(f"{layer.name}_weight", layer.as_stored(filters))
        layer.node.replace_input_with(layer.index, weights)
        self._write_bias(layer, replace(self._plan[layer], bias=bias))

    def write_other_weight(self, weight: Weight) -> None:
        if weight.operator.looks_up:
            self._write_lookup(weight)
        else:
            codes = self._stored_codes(weight, self._plan[weight], weight.name)
            weight.node.replace_input_with(weight.index, self._scaled(weight, codes))

    def _write_lookup(self, table: Weight) -> None:
        """Looks up codes and then scales them: dequantizing first would expand the whole table."""
        editor, gather, planned = self._editor, table.node, self._plan[table]
        name, indices, weights = str(gather.outputs[0].name), gather.inputs[1], planned.weights
        assert weights is not None
        codes = self._stored_codes(table, planned, name)
        rows = editor.add(gather, "Gather", [codes, indices], f"{name}_codes")
        row_scales = table.along_outputs(np.broadcast_to(weights.scale, table.outputs).copy())
        scale = self._once(weights, "row_scales", name, row_scales)
        steps = editor.add(gather, "Gather", [scale, indices], f"{name}_steps")
        wide = editor.add(gather, "Cast", [rows], f"{name}_cast", to=_FLOAT)
        result = editor.add(gather, "Mul", [wide, steps], f"{name}_rows")
        if planned.input_map is not None:
            factors = 1 / planned.input_map.scale
            result = self._tensors.per_channel(gather, "Mul", result, factors, -1, "restored")
        editor.replace(gather, result, heir=rows)

    def _scaled(self, weight: Weight, codes: ir.Value) -> ir.Value:
        """Float weights from a Cast and a Mul, which a runtime computes once as it loads them."""
        weights, name = self._plan[weight].weights, f"{weight.name}_weight"
        assert weights is not None
        steps = weight.along_outputs(weights.scale) if weights.scale.ndim else weights.scale
        scale = self._once(weights, f"steps_{weight.output_axis}", weight.name, steps)
        wide = self._editor.add(codes, "Cast", [codes], f"{name}_cast", to=_FLOAT)
        return self._editor.add(codes, "Mul", [wide, scale], name)

    def _write_bias(self, layer: Layer, layer_plan: WeightPlan) -> None:
        editor, node, bias = self._editor, layer.node, layer_plan.bias
        if bias is None:
            return
        if layer.operator.bias is None:
            self._add_bias(layer, node.outputs[0], bias)
            return
        if layer_plan.formats.is_static and self._target.int32_bias:
            codes = self._int32_bias(layer, layer_plan)
            axis = {"axis": 0} if rank(codes.scale) else {}
            stored = editor.add(
                node, "DequantizeLinear", codes.inputs, f"{layer.name}_bias", **axis
            )
        else:
            stored = editor.constant(f"{layer.name}_bias", bias.astype(np.float32))
        node.resize_inputs(layer.operator.bias + 1)
        node.replace_input_with(layer.operator.bias, stored)

    def _real_weights(self, layer: Layer, layer_plan: WeightPlan) -> ir.Value:
        weights, name = self._weights(layer, layer_plan), f"{layer.name}_weight"
        axis = {"axis": layer.output_axis} if rank(weights.scale) else {}
        near = layer.node if layer_plan.formats.is_integer else weights.values
        is_groupless = not layer.output_axis or layer.filter_shape[0] == 1
        if near is weights.values and is_groupless and self._target.integer_operators:
            # Behind a DequantizeLinear, ONNX Runtime would scale the weights in every call, and
            # round a MatMul's input as well.
            return self._scaled(layer, weights.values)
        return self._editor.add(near, "DequantizeLinear", weights.inputs, name, **axis)

    def _write_qlinear_conv(
        self, layer: Layer, layer_plan: WeightPlan, source: Codes, result: Codes
    ) -> None:
        node, weights = layer.node, self._weights(layer, layer_plan)
        inputs = [*source.inputs, *weights.inputs, result.scale, result.zero_point]
        if layer_plan.bias is not None:
            inputs.append(self._int32_bias(layer, layer_plan).values)
        # The result's QuantizeLinear becomes the layer, so that its readers need no change.
        quantize = result.values.producer()
        assert quantize is not None
        quantize.op_type = "QLinearConv"
        quantize.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            quantize.replace_input_with(index, value)
        quantize.attributes.update(node.attributes)
        quantize.name, node.name = node.name, quantize.name

    def _write_by_row(self, layer: Layer, layer_plan: WeightPlan) -> None:
        """A static product without a bias, whose rows are then multiplied by their steps."""
        editor, tensors, node = self._editor, self._tensors, layer.node
        assert layer_plan.input is not None
        source, steps = tensors.quantize_rows(tensors.layer_input(layer), layer_plan.input)
        name = f"{layer.name}_in_steps"
        if self._is_qoperator:
            product = editor.add(node, "Mul", self._matmul_integer(layer, layer_plan, source), name)
        else:
            operands = [tensors.dequantize(source, node), self._real_weights(layer, layer_plan)]
            product = editor.add(node, node.op_type, operands, name, **node.attributes)
            _take_name(product, node)
        self._finish(layer, layer_plan, [product, steps])

    def _matmul_integer(
        self, layer: Layer, layer_plan: WeightPlan, source: Codes
    ) -> list[ir.Value]:
        """The two factors of the product: its sums and their unit."""
        editor, node, name = self._editor, layer.node, layer.name
        weights = self._weights(layer, layer_plan, inputs_first=True)
        operands = [source.values, weights.values, source.zero_point, weights.zero_point]
        sums = editor.add(node, "MatMulInteger", operands, f"{name}_sums")
        steps = editor.add(node, "Mul", [source.scale, weights.scale], f"{name}_steps")
        wide = editor.add(node, "Cast", [sums], f"{name}_cast", to=_FLOAT)
        _take_name(sums, node)
        return [wide, steps]

    def _finish(self, layer: Layer, layer_plan: WeightPlan, factors: list[ir.Value]) -> None:
        """Multiply, and add the bias. The layer's last node is reused, so its readers stay."""
        editor, node, name = self._editor, layer.node, layer.name
        product = editor.add(node, "Mul", factors, f"{name}_product")
        last = layer.bias_add or node
        last.attributes.clear()
        last.resize_inputs(2)
        if layer_plan.bias is None:
            last.op_type, terms = "Mul", factors
        else:
            bias = editor.constant(f"{name}_bias", layer_plan.bias.astype(np.float32))
            last.op_type, terms = "Add", [product, bias]
        for index, term in enumerate(terms):
            last.replace_input_with(index, term)
        if last is node:
            node.name = editor.fresh(f"{name}_result/{node.op_type}")

    def _add_bias(self, layer: Layer, product: ir.Value, bias: Array) -> None:
        # With a vector here, ONNX Runtime may turn the pair into a Gemm that it runs in float.
        shape = [*[1] * (max(rank(layer.output) or 1, 1) - 1), -1]
        stored = self._editor.constant(f"{layer.name}_bias", bias.astype(np.float32).reshape(shape))
        if layer.bias_add is not None:
            layer.bias_add.replace_input_with(0, product)
            layer.bias_add.replace_input_with(1, stored)
            return
        # The MatMul moves to a new node and the old one adds, which keeps the output value.
        node = layer.node
        inner = self._editor.add(node, "MatMul", node.inputs, f"{layer.name}_product")
        maker = inner.producer()
        assert maker is not None
        maker.name, node.name = node.name, self._editor.fresh(f"{layer.name}_bias/Add")
        node.op_type = "Add"
        node.replace_input_with(0, inner)
        node.replace_input_with(1, stored)

    def _weights(
        self, layer: Layer, layer_plan: WeightPlan, *, inputs_first: bool = False
    ) -> Codes:
        weights, name = layer_plan.weights, layer.name
        assert weights is not None
        is_turned = layer.reads_rows and (inputs_first or layer.output_axis != 0)
        if table := self._tables.get(id(weights)):
            values = self._stored_codes(table, layer_plan, name)
            if is_turned:
                values = self._editor.add(
                    values, "Transpose", [values], f"{name}_table", perm=[1, 0]
                )
        else:
            codes = layer.as_stored(weights.codes)
            if is_turned and layer.output_axis == 0:
                codes = codes.T
            part = "weight_columns" if is_turned else "weight_codes"
            values = self._once(weights.codes, part, name, codes)
        scale = weights.scale
        if layer.output_axis and scale.ndim:
            scale = scale[: weights.codes.shape[1]]  # equal in every group
        return Codes(
            values,
            self._once(weights, "weight_scale", name, scale),
            # ONNX Runtime leaves a Gemm in float if this is left out.
            self._once(
                weights.codes, "weight_zero_point", name, np.zeros(scale.shape, weights.codes.dtype)
            ),
        )

    def _stored_codes(self, weight: Weight, planned: WeightPlan, name: str) -> ir.Value:
        assert planned.weights is not None
        return self._once(planned.weights, "table", name, weight.as_stored(planned.weights.codes))

    def _int32_bias(self, layer: Layer, layer_plan: WeightPlan) -> Codes:
        assert layer_plan.input is not None
        assert layer_plan.weights is not None
        assert layer_plan.bias is not None
        scale = np.float32(layer_plan.input.scale) * layer_plan.weights.scale
        codes = np.rint(layer_plan.bias / scale.astype(np.float64))
        sizes = np.abs(layer_plan.weights.codes).sum((2, 3), dtype=np.int64).ravel()
        products = layer_plan.formats.input.largest_factor * sizes
        assert (np.abs(codes) + products < 2**31).all(), f"{layer.name} could overflow int32"
        name, constant = f"{layer.name}_bias", self._editor.constant
        return Codes(
            constant(f"{name}_codes", codes.astype(np.int32)),
            constant(f"{name}_scale", scale),
            constant(f"{name}_zero_point", np.zeros(scale.shape, np.int32)),
        )

    def _once(self, owner: object, part: str, name: str, data: Array) -> ir.Value:
        """One constant for all that share this object of the plan."""
        if (id(owner), part) not in self._stored:
            self._stored[id(owner), part] = self._editor.constant(f"{name}_{part}", data)
        return self._stored[id(owner), part]


def _take_name(result: ir.Value, node: ir.Node) -> None:
    maker = result.producer()
    assert maker is not None
    maker.name, node.name = node.name, maker.name
