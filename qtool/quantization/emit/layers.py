"""The weighted layers and embedding tables of a plan, in either format."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import Layer
from qtool.graph.query import rank
from qtool.quantization.emit.tensors import Codes, TensorWriter
from qtool.quantization.plan import LayerPlan, Plan, TablePlan, Treatment, Weights
from qtool.quantization.targets import Target
from qtool.signature import Array

_FLOAT = ir.DataType.FLOAT


class LayerWriter:
    """The node that does a layer's arithmetic keeps the user's name for it."""

    def __init__(
        self, editor: Editor, plan: Plan, tensors: TensorWriter, target: Target, file_format: str
    ) -> None:
        self._editor, self._plan, self._tensors, self._target = editor, plan, tensors, target
        self._is_qoperator = file_format == "qoperator"
        self._tables = {id(table.weights) for table in plan.tables.values()}
        self._stored: dict[tuple[int, str], ir.Value] = {}

    def write_layer(self, layer: Layer) -> None:
        layer_plan, tensors = self._plan.layers[layer.name], self._tensors
        result = tensors.result_codes(layer)
        if layer_plan.treatment is Treatment.WEIGHT_ONLY:
            self._write_qdq(layer, layer_plan, tensors.layer_input(layer))
            return
        if layer_plan.row_zero_point is not None:
            self._write_by_row(layer, layer_plan, layer_plan.row_zero_point)
            return
        if layer.name in self._plan.byte_inputs and layer_plan.input:
            source = tensors.byte_codes(layer, self._plan.byte_inputs[layer.name], layer_plan.input)
        else:
            source = tensors.quantize(tensors.layer_input(layer), layer_plan.input)
        if layer_plan.treatment is Treatment.DYNAMIC or (self._is_qoperator and not layer.is_conv):
            self._finish(layer, layer_plan, self._matmul_integer(layer, layer_plan, source))
        elif self._is_qoperator and result is not None:
            self._write_qlinear_conv(layer, layer_plan, source, result)
        else:
            self._write_qdq(layer, layer_plan, tensors.dequantize(source, layer.node))

    def write_table(self, gather: ir.Node, table: TablePlan) -> None:
        """Looks up codes and then scales them: dequantizing first would expand the whole table."""
        editor, name, indices = self._editor, gather.outputs[0].name, gather.inputs[1]
        rows = editor.add(
            gather, "Gather", [self._table(table.weights, str(name)), indices], f"{name}_codes"
        )
        scale = self._once(table.weights, "row_scales", str(name), _row_scales(table.weights))
        steps = editor.add(gather, "Gather", [scale, indices], f"{name}_steps")
        wide = editor.add(gather, "Cast", [rows], f"{name}_cast", to=_FLOAT)
        result = editor.add(gather, "Mul", [wide, steps], f"{name}_rows")
        if table.column_map is not None:
            factors = 1 / table.column_map.scale
            result = self._tensors.per_channel(gather, "Mul", result, factors, -1, "restored")
        editor.replace(gather, result, heir=rows)

    def _write_qdq(self, layer: Layer, layer_plan: LayerPlan, source: ir.Value) -> None:
        editor, node, bias = self._editor, layer.node, layer_plan.bias
        node.replace_input_with(0, source)
        node.replace_input_with(1, self._real_weights(layer, layer_plan))
        if bias is None:
            return
        if layer.op_type == "MatMul":
            self._add_bias(layer, node.outputs[0], bias)
            return
        if layer_plan.input is not None and self._target.int32_bias:
            codes = self._int32_bias(layer_plan)
            axis = {"axis": 0} if rank(codes.scale) else {}
            stored = editor.add(
                node, "DequantizeLinear", codes.inputs, f"{layer.name}_bias", **axis
            )
        else:
            stored = editor.constant(f"{layer.name}_bias", bias.astype(np.float32))
        node.resize_inputs(3)
        node.replace_input_with(2, stored)

    def _real_weights(self, layer: Layer, layer_plan: LayerPlan) -> ir.Value:
        weights, name = self._weights(layer, layer_plan), f"{layer.name}_weight"
        axis = {"axis": layer.output_axis} if rank(weights.scale) else {}
        near = weights.values if layer_plan.treatment is Treatment.WEIGHT_ONLY else layer.node
        if near is weights.values and not layer.is_conv and self._target.integer_operators:
            # Behind a DequantizeLinear, ONNX Runtime would round this layer's input as well.
            wide = self._editor.add(near, "Cast", [weights.values], f"{name}_cast", to=_FLOAT)
            assert layer_plan.weights is not None
            steps = layer_plan.weights.scale
            if steps.ndim and layer.output_axis == 0:
                steps = steps[:, None]
            scale = self._once(layer_plan.weights, f"steps_{steps.ndim}", layer.name, steps)
            return self._editor.add(near, "Mul", [wide, scale], name)
        return self._editor.add(near, "DequantizeLinear", weights.inputs, name, **axis)

    def _write_qlinear_conv(
        self, layer: Layer, layer_plan: LayerPlan, source: Codes, result: Codes
    ) -> None:
        node, weights = layer.node, self._weights(layer, layer_plan)
        inputs = [*source.inputs, *weights.inputs, result.scale, result.zero_point]
        if layer_plan.bias is not None:
            inputs.append(self._int32_bias(layer_plan).values)
        # The result's QuantizeLinear becomes the layer, so that its readers need no change.
        quantize = result.values.producer()
        assert quantize is not None
        quantize.op_type = "QLinearConv"
        quantize.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            quantize.replace_input_with(index, value)
        quantize.attributes.update(node.attributes)
        quantize.name, node.name = node.name, quantize.name

    def _write_by_row(self, layer: Layer, layer_plan: LayerPlan, zero_point: int) -> None:
        """A static product without a bias, whose rows are then multiplied by their steps."""
        editor, tensors, node = self._editor, self._tensors, layer.node
        source, steps = tensors.quantize_rows(tensors.layer_input(layer), zero_point)
        name = f"{layer.name}_in_steps"
        if self._is_qoperator:
            product = editor.add(node, "Mul", self._matmul_integer(layer, layer_plan, source), name)
        else:
            operands = [tensors.dequantize(source, node), self._real_weights(layer, layer_plan)]
            product = editor.add(node, node.op_type, operands, name, **node.attributes)
            _take_name(product, node)
        self._finish(layer, layer_plan, [product, steps])

    def _matmul_integer(self, layer: Layer, layer_plan: LayerPlan, source: Codes) -> list[ir.Value]:
        """The two factors of the product: its sums and their unit."""
        editor, node, name = self._editor, layer.node, layer.name
        weights = self._weights(layer, layer_plan, inputs_first=True)
        operands = [source.values, weights.values, source.zero_point, weights.zero_point]
        sums = editor.add(node, "MatMulInteger", operands, f"{name}_sums")
        steps = editor.add(node, "Mul", [source.scale, weights.scale], f"{name}_steps")
        wide = editor.add(node, "Cast", [sums], f"{name}_cast", to=_FLOAT)
        _take_name(sums, node)
        return [wide, steps]

    def _finish(self, layer: Layer, layer_plan: LayerPlan, factors: list[ir.Value]) -> None:
        """Multiply, and add the bias. The layer's last node is reused, so its readers stay."""
        editor, node, name = self._editor, layer.node, layer_plan.name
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

    def _weights(self, layer: Layer, layer_plan: LayerPlan, *, inputs_first: bool = False) -> Codes:
        weights, name = layer_plan.weights, layer.name
        assert weights is not None
        is_turned = not layer.is_conv and (inputs_first or layer.output_axis != 0)
        if id(weights) in self._tables:
            values = self._table(weights, name)
            if is_turned:
                values = self._editor.add(
                    values, "Transpose", [values], f"{name}_table", perm=[1, 0]
                )
        else:
            codes = layer.as_stored(weights.codes)
            if is_turned and layer.output_axis == 0:
                codes = codes.T
            values = self._once(
                weights, "weight_columns" if is_turned else "weight_codes", name, codes
            )
        scale = weights.scale
        if layer.op_type == "ConvTranspose" and scale.ndim and len(weights.codes) > 1:
            scale = scale[: weights.codes.shape[1]]  # equal in every group
        return Codes(
            values,
            self._once(weights, "weight_scale", name, scale),
            # ONNX Runtime leaves a Gemm in float if this is left out.
            self._once(weights, "weight_zero_point", name, np.zeros(scale.shape, np.int8)),
        )

    def _table(self, weights: Weights, name: str) -> ir.Value:
        return self._once(weights, "table", name, weights.codes[0, :, :, 0])

    def _int32_bias(self, layer_plan: LayerPlan) -> Codes:
        assert layer_plan.input is not None
        assert layer_plan.weights is not None
        assert layer_plan.bias is not None
        scale = np.float32(layer_plan.input.scale) * layer_plan.weights.scale
        codes = np.rint(layer_plan.bias / scale.astype(np.float64))
        products = 255 * np.abs(layer_plan.weights.codes).sum((2, 3), dtype=np.int64).ravel()
        assert (np.abs(codes) + products < 2**31).all(), f"{layer_plan.name} could overflow int32"
        name, constant = f"{layer_plan.name}_bias", self._editor.constant
        return Codes(
            constant(f"{name}_codes", codes.astype(np.int32)),
            constant(f"{name}_scale", scale),
            constant(f"{name}_zero_point", np.zeros(scale.shape, np.int32)),
        )

    def _once(self, weights: Weights, part: str, name: str, data: Array) -> ir.Value:
        if (id(weights), part) not in self._stored:
            self._stored[id(weights), part] = self._editor.constant(f"{name}_{part}", data)
        return self._stored[id(weights), part]


def _take_name(result: ir.Value, node: ir.Node) -> None:
    maker = result.producer()
    assert maker is not None
    maker.name, node.name = node.name, maker.name


def _row_scales(weights: Weights) -> Array:
    return np.broadcast_to(weights.scale, weights.codes.shape[1]).reshape(-1, 1).copy()
