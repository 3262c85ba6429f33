"""The activations' side of a plan: quantizers, channel maps and the model's interface."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.graph.edit import Editor, graph_of
from qtool.graph.flow import reached
from qtool.graph.layers import Layer, Slot
from qtool.graph.operators import Role, operator_of
from qtool.graph.query import attribute, is_op, operand, producer
from qtool.graph.roles import clamp_bounds, data_inputs, role_of
from qtool.quantization.plan import ByteInput, ChannelMap, Plan, Quantizer
from qtool.quantization.rows import LEAST_STEP, steps_per_unit
from qtool.quantization.targets import WIDE
from qtool.signature import Array

_AXES_AS_INPUT_OPSET = 18


@dataclass(frozen=True)
class Codes:
    """A quantized tensor in the graph."""

    values: ir.Value
    scale: ir.Value
    zero_point: ir.Value

    @property
    def inputs(self) -> list[ir.Value]:
        return [self.values, self.scale, self.zero_point]


class TensorWriter:
    """Quantizes each tensor once, however many nodes read it."""

    def __init__(
        self, editor: Editor, plan: Plan, layers: list[Layer], activation_type: str
    ) -> None:
        self._editor, self._plan, self._activation_type = editor, plan, activation_type
        graph = editor.model.graph
        self.nodes = {str(node.name): node for node in graph.all_nodes()}
        values = [v for body in editor.model.graphs() for v in body.inputs]
        values += [v for node in self.nodes.values() for v in node.outputs]
        self._values = {str(value.name): value for value in values}
        self._parameters: dict[Quantizer, tuple[ir.Value, ir.Value]] = {}
        self._codes: dict[tuple[ir.Value, Quantizer | None], Codes] = {}
        self._dequantized: dict[tuple[Codes, ir.Graph], ir.Value] = {}
        self._mapped: dict[tuple[ir.Value, ChannelMap], ir.Value] = {}
        self._rows: dict[tuple[ir.Value, Quantizer], tuple[Codes, ir.Value]] = {}
        self._axes = {after_clamp(layer.output): layer.channel_axis for layer in layers}
        self._float_layers = {s.node for s, p in plan.weights.items() if not p.formats.is_integer}
        self._results: dict[ir.Value, Codes] = {}
        for name, tensor in plan.tensors.items():
            if tensor.is_result:
                self._write_result(self._values[name], tensor.quantizer)

    def write_constants(self) -> None:
        for (name, index), data in self._plan.constants.items():
            node = self.nodes[name]
            node.resize_inputs(max(len(node.inputs), index + 1))
            node.replace_input_with(index, self._floats(f"{name}_smoothed", data))

    def write_int8_nodes(self) -> None:
        for name in sorted(self._plan.int8_nodes):
            node = self.nodes[name]
            for index, value in enumerate(data_inputs(node)):
                if (tensor := self._plan.tensors.get(str(value.name))) is not None:
                    codes = self.quantize(value, tensor.quantizer)
                    node.replace_input_with(index, self.dequantize(codes, node))

    def result_codes(self, layer: Layer) -> Codes | None:
        """What a layer's result is quantized to, if nothing lies between."""
        return self._results.get(layer.output)

    def layer_input(self, layer: Layer) -> ir.Value:
        """The float tensor as the layer's weights expect it."""
        layer_plan, value = self._plan[layer], layer.input
        wanted = layer_plan.input_map
        if wanted is None or not layer_plan.maps_own_input:
            return value
        if (value, wanted) not in self._mapped:
            result, axis = value, layer.channel_axis
            # A shift that is already in the tensor was absorbed by a normalisation.
            if wanted.shift.any() and str(value.name) not in self._plan.maps:
                result = self.per_channel(value, "Sub", result, wanted.shift, axis, "centred")
            self._mapped[value, wanted] = self.per_channel(
                value, "Mul", result, 1 / wanted.scale, axis, "smoothed"
            )
        return self._mapped[value, wanted]

    def quantize_rows(self, value: ir.Value, quantizer: Quantizer) -> tuple[Codes, ir.Value]:
        """The codes of each row over its own step, and those steps. See `rows`."""
        if (value, quantizer) not in self._rows:
            editor, name = self._editor, value.name
            needed = []
            for op, by in zip(("ReduceMin", "ReduceMax"), steps_per_unit(quantizer), strict=True):
                factors = [self._row_end(value, op), editor.constant(f"{name}_step_per_unit", by)]
                needed.append(editor.add(value, "Mul", factors, f"{name}_needed_step"))
            least = editor.constant(f"{name}_least_step", np.float32(LEAST_STEP))
            steps = editor.add(value, "Max", [*needed, least], f"{name}_steps")
            even = editor.add(value, "Div", [value, steps], f"{name}_in_steps")
            codes = self.quantize(even, quantizer)
            self._rows[value, quantizer] = codes, steps
        return self._rows[value, quantizer]

    def _row_end(self, value: ir.Value, op: str) -> ir.Value:
        editor, name = self._editor, f"{value.name}_row_end"
        if editor.model.opset_imports[""] < _AXES_AS_INPUT_OPSET:
            return editor.add(value, op, [value], name, axes=[-1])
        return editor.add(value, op, [value, editor.ints(f"{name}_axes", -1)], name)

    def per_channel(
        self,
        near: ir.Value | ir.Node,
        op: str,
        value: ir.Value,
        vector: Array,
        axis: int,
        what: str,
    ) -> ir.Value:
        name = f"{value.name}_{what}"
        constant = self._floats(f"{name}_by", vector.reshape(-1, *[1] * (-1 - axis)))
        return self._editor.add(near, op, [value, constant], name)

    def quantize(self, value: ir.Value, quantizer: Quantizer | None) -> Codes:
        """Without a quantizer, the range is found at run time."""
        if (value, quantizer) not in self._codes:
            name = f"{value.name}_quantized"
            if quantizer is None:
                hints = [name, f"{value.name}_scale", f"{value.name}_zero_point"]
                parts = self._editor.add_many(value, "DynamicQuantizeLinear", [value], hints)
                codes = Codes(*parts)
            else:
                parameters = self.parameters(quantizer, str(value.name))
                values = self._editor.add(value, "QuantizeLinear", [value, *parameters], name)
                codes = Codes(values, *parameters)
            self._codes[value, quantizer] = codes
        return self._codes[value, quantizer]

    def dequantize(self, codes: Codes, near: ir.Node | ir.Value) -> ir.Value:
        """In the reader's own graph, since runtimes do not fuse across a subgraph's border."""
        key = codes, graph_of(near)
        if key not in self._dequantized:
            name = f"{codes.values.name}".removesuffix("_quantized") + "_dequantized"
            self._dequantized[key] = self._editor.add(near, "DequantizeLinear", codes.inputs, name)
        return self._dequantized[key]

    def parameters(self, quantizer: Quantizer, name: str) -> tuple[ir.Value, ir.Value]:
        if quantizer not in self._parameters:
            zero_point = np.array(quantizer.zero_point, quantizer.dtype)
            self._parameters[quantizer] = (
                self._editor.constant(f"{name}_scale", np.float32(quantizer.scale)),
                self._editor.constant(f"{name}_zero_point", zero_point),
            )
        return self._parameters[quantizer]

    def byte_codes(self, layer: Layer, source: ByteInput, quantizer: Quantizer) -> Codes:
        editor, node, values = self._editor, layer.node, self._values[source.source]
        for move in (self.nodes[name] for name in source.moves):
            inputs = [values, *move.inputs[1:]]
            values = editor.add(node, move.op_type, inputs, f"{move.name}_bytes", **move.attributes)
        if source.pad_codes:
            sides = np.reshape(attribute(node, "pads"), (2, -1))
            pads = editor.ints(f"{layer.name}_pads", *np.pad(sides, [(0, 0), (2, 0)]).flat)
            hints = [f"{source.source}_channel"] * len(source.pad_codes)
            sizes = editor.ints(f"{layer.name}_split", *[1] * len(hints))
            planes = editor.add_many(node, "Split", [values, sizes], hints, axis=1)
            fills = [editor.constant(f"{layer.name}_fill", np.uint8(c)) for c in source.pad_codes]
            padded = [
                editor.add(node, "Pad", [plane, pads, fill], f"{plane.name}_padded")
                for plane, fill in zip(planes, fills, strict=True)
            ]
            values = editor.add(node, "Concat", padded, f"{source.source}_padded", axis=1)
            del node.attributes["pads"]
        return Codes(values, *self.parameters(quantizer, source.source))

    def publish_results(self) -> None:
        """Hand dequantized results to their float readers."""
        for name, tensor in self._plan.tensors.items():
            if tensor.is_result:
                self._publish_result(name, tensor.quantizer)

    def keep_from_fusing(self) -> None:
        """A runtime fuses whatever it finds between two quantizers, even where it gets it wrong.

        ONNX Runtime even rounds a float layer's weights there, with one scale for them all.
        """
        for node in self.nodes.values():
            operator = operator_of(node)
            is_misfused = operator.role is Role.COMPUTE and not operator.applies(node)
            if is_misfused or (node.name in self._float_layers and _is_between_quantizers(node)):
                source = operand(node, 0)
                node.replace_input_with(
                    0, self._editor.add(node, "Sum", [source], f"{source.name}_unfused")
                )

    def write_interface(self) -> None:
        for name, quantizer in self._plan.inputs.items():
            self._quantize_input(self._values[name], quantizer)
        for value in list(self._editor.model.graph.outputs):
            if value.name in self._plan.outputs:
                self._quantize_output(value, self._plan.outputs[str(value.name)])

    def _write_result(self, value: ir.Value, quantizer: Quantizer) -> None:
        source, clamp = value, value.producer()
        maker, plan = str(clamp and clamp.name), self._plan
        reads_codes = maker in plan.int8_nodes or Slot(maker, 0) in plan.operands
        if clamp and role_of(clamp) is Role.CLAMP and not reads_codes:
            if quantizer.clamps_to(*clamp_bounds(clamp) or (0, 0)):
                source = operand(clamp, 0)  # the quantizer clamps as well
            elif operator_of(operand(clamp, 0).producer()).requantizes:
                # A runtime fuses the layer only if it is rounded at once. The grid is the same.
                early = self._results[operand(clamp, 0)] = self.quantize(
                    operand(clamp, 0), quantizer
                )
                clamp.replace_input_with(0, self.dequantize(early, clamp))
        parameters = self.parameters(quantizer, str(value.name))
        name = f"{value.name}_quantized"
        values = self._editor.add(value, "QuantizeLinear", [source, *parameters], name)
        self._results[source] = self._codes[value, quantizer] = Codes(values, *parameters)

    def _publish_result(self, name: str, quantizer: Quantizer) -> None:
        value = self._values[name]
        codes = self._codes[value, quantizer]
        quantize = codes.values.producer()
        if not value.is_graph_output() and all(node is quantize for node in value.consumers()):
            return
        result = self._editor.add(value, "DequantizeLinear", codes.inputs, f"{name}_unrounded")
        if name in self._plan.restored:
            rescaled, axis = self._plan.maps[name], self._axes[value]
            result = self.per_channel(value, "Mul", result, rescaled.scale, axis, "restored")
            if rescaled.shift.any():
                result = self.per_channel(value, "Add", result, rescaled.shift, axis, "shifted")
        self._editor.move_readers(value, result, keep=[quantize] if quantize else [])

    def _quantize_input(self, value: ir.Value, quantizer: Quantizer) -> None:
        readers, parameters = list(value.uses()), self.parameters(quantizer, str(value.name))
        real = self.dequantize(Codes(value, *parameters), value)
        same = self._codes.get((value, quantizer))
        for node, index in readers:
            node.replace_input_with(index, real)
        if same is not None:
            same.values.replace_all_uses_with(value)
        value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(quantizer.dtype)))

    def _quantize_output(self, value: ir.Value, quantizer: Quantizer) -> None:
        parameters = self.parameters(quantizer, str(value.name))
        maker = producer(value, "DequantizeLinear")
        if maker is not None and tuple(maker.inputs[1:]) == parameters:
            codes = operand(maker, 0)
        else:
            source = value
            if maker is None and quantizer.dtype != self._activation_type != WIDE.dtype:
                # ONNX Runtime fuses a layer only if its input and result have one type.
                inner = self.quantize(value, quantizer.retyped(self._activation_type))
                source = self.dequantize(inner, value)
            inputs = [source, *parameters]
            codes = self._editor.add(value, "QuantizeLinear", inputs, f"{value.name}_float")
        self._editor.move_readers(value, codes, keep=value.consumers())
        codes.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(quantizer.dtype)))

    def _floats(self, hint: str, data: Array) -> ir.Value:
        return self._editor.constant(hint, data.astype(np.float32))


def _is_between_quantizers(node: ir.Node) -> bool:
    """Runtimes move quantizers across operators that only pick or clamp."""

    def passes_codes(other: ir.Node | None) -> bool:
        return other is not None and role_of(other) in (Role.MOVE, Role.CLAMP)

    if operator_of(node).bias is None:
        return False
    before = reached(
        [operand(node, 0)],
        lambda v: data_inputs(n) if (n := v.producer()) and passes_codes(n) else [],
    )
    after = reached(
        node.outputs, lambda v: [n.outputs[0] for n in v.consumers() if passes_codes(n)]
    )
    return any(producer(value, "DequantizeLinear") for value in before) and any(
        is_op(reader, "QuantizeLinear") for value in after for reader in value.consumers()
    )
