"""A plan for the NPU: every operand behind a DequantizeLinear, and conversions between widths."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.flow import reached
from qtool.graph.layers import Layer, Slot
from qtool.graph.npu.rules import crashes_at_16_bits
from qtool.graph.operators import operator_of
from qtool.graph.query import attribute, constant, operand, producer
from qtool.quantization.emit.layers import LayerWriter
from qtool.quantization.emit.tensors import Codes, TensorWriter
from qtool.quantization.npu.grids import FORMATS, quantizer_of_constant
from qtool.quantization.plan import Gate, Plan, Quantizer
from qtool.quantization.ranges import quantizer_for
from qtool.signature import Array


class NpuWriter:
    def __init__(self, editor: Editor, plan: Plan, tensors: TensorWriter) -> None:
        self._editor, self._plan, self._tensors = editor, plan, tensors
        self._constants: dict[tuple[ir.Value, Quantizer], ir.Value] = {}
        self._mapped: dict[ir.Value, ir.Value] = {}

    def write(self, layers: list[Layer], writer: LayerWriter) -> None:
        plan, nodes = self._plan, self._tensors.nodes
        for slot, wanted in plan.operands.items():
            node = nodes[slot.node]
            node.replace_input_with(slot.input, self._read(operand(node, slot.input), wanted))
        for layer in (layer for layer in layers if Slot(layer.name, 0) in plan.operands):
            crashes = plan[layer].formats.input.bits == 16 and crashes_at_16_bits(layer.node)
            writer.write_qdq(layer, self._smoothed(layer))
            if crashes:
                self._add_idle_tap(layer.node)
        for name, gate in plan.gates.items():
            self._restore(nodes[name], gate)
        self._tensors.publish_results()
        self._keep_floats_apart()

    def _read(self, value: ir.Value, wanted: Quantizer) -> ir.Value:
        if (values := constant(value)) is not None:
            if (value, wanted) not in self._constants:
                self._constants[value, wanted] = self._stored(
                    str(value.name), values, wanted, value
                )
            return self._constants[value, wanted]
        return self._rounded(value, self._plan.tensors[str(value.name)].quantizer, wanted)

    def _rounded(self, value: ir.Value, *quantizers: Quantizer | None) -> ir.Value:
        for quantizer in dict.fromkeys(quantizers):
            value = self._tensors.dequantize(self._tensors.quantize(value, quantizer), value)
        return value

    def _stored(self, name: str, values: Array, quantizer: Quantizer, near: ir.Value) -> ir.Value:
        limits = np.iinfo(quantizer.dtype)
        steps = np.rint(values / np.float64(quantizer.scale)) + quantizer.zero_point
        codes = np.clip(steps, limits.min, limits.max).astype(quantizer.dtype)
        stored = self._editor.constant(f"{name}_quantized", codes)
        parameters = self._tensors.parameters(quantizer, name)
        return self._tensors.dequantize(Codes(stored, *parameters), near)

    def _smoothed(self, layer: Layer) -> ir.Value:
        planned, source = self._plan[layer], layer.input
        if planned.mapped is None or planned.input_map is None:
            return source
        if source not in self._mapped:
            factors, name = 1 / planned.input_map.scale, f"{layer.name}_smoothed"
            self._mapped[source] = self._scaled(name, source, factors, layer.channel_axis, 16)
        return self._rounded(self._mapped[source], planned.mapped, planned.input)

    def _add_idle_tap(self, conv: ir.Node) -> None:
        """A second tap, of weight zero, changes no result and gets past Qualcomm's compiler."""
        weights = producer(conv.inputs[1], "DequantizeLinear")
        assert weights is not None
        codes = np.asarray(constant(weights.inputs[0]))
        longer = np.concatenate([codes, np.zeros_like(codes)], axis=-1)
        weights.replace_input_with(0, self._editor.constant(f"{conv.name}_weight_codes", longer))
        *pads, last = attribute(conv, "pads", [0] * 2 * (codes.ndim - 2))
        for name in ("auto_pad", "dilations", "kernel_shape"):
            conv.attributes.pop(name, None)
        conv.attributes.add(ir.AttrInt64s("pads", [*pads, last + 1]))

    def _restore(self, node: ir.Node, gate: Gate) -> None:
        """A HardSwish comes apart, so that only its gate gets the original values."""
        assert gate.restored is not None
        source, bits, name = operand(node, 0), gate.restored.bits, f"{node.name}_restored"
        original = self._scaled(name, source, gate.channel_map.scale, gate.axis, bits)
        original = self._rounded(original, gate.restored)
        if node.op_type != "HardSwish":
            node.replace_input_with(0, original)
            return
        opening = self._editor.add(node, "HardSigmoid", [original], f"{name}_gate", alpha=1 / 6)
        node.op_type = "Mul"
        node.resize_inputs(2)
        node.replace_input_with(1, self._rounded(opening, quantizer_for(0, 1, FORMATS[bits])))

    def _scaled(
        self, name: str, source: ir.Value, factors: Array, axis: int, bits: int
    ) -> ir.Value:
        factors = factors.reshape(-1, *[1] * (-1 - axis))
        by = self._stored(f"{name}_by", factors, quantizer_of_constant(factors, bits), source)
        return self._editor.add(source, "Mul", [source, by], name)

    def _keep_floats_apart(self) -> None:
        """Between a DequantizeLinear and a QuantizeLinear, a float node would run on codes too.

        A Max with the lowest float changes no value, and no optimiser removes it.
        """
        editor, on_codes = self._editor, {slot.node for slot in self._plan.operands}
        quantized = [n.outputs[0] for n in editor.model.graph if n.op_type == "QuantizeLinear"]
        before = reached(quantized, lambda v: filter(None, n.inputs) if (n := v.producer()) else [])
        for name, node in self._tensors.nodes.items():
            if name in on_codes or not operator_of(node).npu or before.isdisjoint(node.outputs):
                continue
            for index, value in enumerate(node.inputs):
                if value and producer(value, "DequantizeLinear"):
                    lowest = editor.constant(f"{name}_lowest", np.finfo(np.float32).min)
                    apart = editor.add(node, "Max", [value, lowest], f"{value.name}_unfused")
                    node.replace_input_with(index, apart)
