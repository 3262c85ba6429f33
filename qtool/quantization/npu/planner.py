"""Making a plan for the NPU: a width for each unit, and then a quantizer for each operand."""

from bisect import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.graph.layers import Layer, Slot
from qtool.graph.npu.rules import LEAST_MULTIPLIER
from qtool.graph.npu.support import operands_of
from qtool.graph.operators import operator_of
from qtool.graph.query import constant, is_op, size_of
from qtool.quantization.algorithms.equalisation import OnCodes, equalise
from qtool.quantization.effects import Effects
from qtool.quantization.formats import Granularity, LayerFormats, RangeSource
from qtool.quantization.interface import plan_interface
from qtool.quantization.npu.context import NpuContext
from qtool.quantization.npu.grids import (
    FORMATS,
    WIDE_NOISE,
    Grids,
    quantizer_of_constant,
)
from qtool.quantization.npu.ladder import WidthLadder, bits_read
from qtool.quantization.npu.smoothing import smooth
from qtool.quantization.npu.units import Unit, Units
from qtool.quantization.parameters import quantize_parameters
from qtool.quantization.plan import Plan, Quantizer, TensorPlan, WeightPlan
from qtool.quantization.planner import Decisions
from qtool.quantization.ranges import choose_range, quantizer_for
from qtool.quantization.search.ladder import Rung
from qtool.quantization.search.limits import Limits, on_to_aim, price_of_time
from qtool.quantization.selection import Overrides, layer_macs, unsupported_weights
from qtool.quantization.sensitivity.simulation import Sensitivity

_NEAR_WIDEST_DB = 0.75
_MOST_WIDE = 0.49  # of the values
_FIRST_GUESS_OF_NOISE = 1e-3
_LARGEST_BIAS = 2**30
_WIDTHS = {"static": 8, "static16": 16}


class NpuPlanner:
    """Has the methods of `Planner`."""

    def __init__(self, context: NpuContext, saved: Overrides | None = None) -> None:
        self.context, self.effects, self._saved = context, Effects(context), saved or {}
        wanted = {n: self._saved[str(n.name)] for n in context.model.graph if n.name in self._saved}
        floats = {node: reason for node, (kind, reason) in wanted.items() if kind == "float"}
        self._units = units = Units(context, floats)
        imposed = self._imposed({name: kind for name, (kind, _) in self._saved.items()})
        start = self._rescaled({x: imposed.get(x, 8) for x in units.all}, _FIRST_GUESS_OF_NOISE)
        self._ladder = WidthLadder(context, self.effects, start, units, imposed)
        self.whole = self._ladder.whole

    def default(self, limits: Limits | None = None) -> Rung:
        """The first rung that is nearly as quiet as 16 bits, or else the last that keeps half of
        the values in 8. As on a CPU, it goes further only to reach the aim."""
        limits = limits or Limits()
        rungs = self._ladder.rungs(limits.bytes, limits.float_macs)
        enough = rungs[-1].noise.sum() * 10 ** (_NEAR_WIDEST_DB / 10)
        near = next(n for n, rung in enumerate(rungs) if rung.noise.sum() <= enough)
        affordable = bisect(rungs, _MOST_WIDE, 1, near + 1, key=self._wide_share)
        return on_to_aim(rungs[affordable - 1], rungs, is_measured=self.effects.is_measured)

    def corrected(
        self, start: Rung, simulated: Sequence[Sensitivity], *, for_budget: bool
    ) -> WidthLadder:
        return self._ladder

    def decisions(self, rung: Rung) -> Decisions:
        plan = self._formats(self._ladder.widths(rung))
        return Decisions({x.name: (x.treatment, "") for x in plan.nodes()}, rung.prices)

    def plan(self, decisions: Decisions, *, with_weights: bool = True) -> Plan:
        context, prices = self.context, decisions.prices
        wanted = decisions.treatments.items()
        rung = self._ladder.at(prices, self._imposed({name: kind for name, (kind, _) in wanted}))
        widths = self._ladder.widths(rung)
        plan = self._rescaled(widths, float(rung.noise.sum()))
        plan.prices = prices
        self._place(plan, widths)
        for slot, planned in plan.weights.items():
            planned.reason = decisions.treatments.get(slot.node, ("", ""))[1] or planned.reason
        for layer in context.layers if self.effects.is_measured else ():
            if unit := self._units.of_node.get(layer.node):
                noise = self._ladder.own_noise(unit, widths[unit])
                plan.output_noise[layer.slot] = float(noise.max())
        plan_interface(context, plan)
        if with_weights:
            quantize_parameters(context, self.effects, plan)
        return plan

    def _wide_share(self, rung: Rung) -> float:
        """Of all the values that its model quantizes, with those of conversions and maps."""
        plan, written = self.plan(self.decisions(rung), with_weights=False), Counter[int]()
        held = {(v, plan.tensors[str(v.name)].quantizer.bits) for v in self._units.of_tensor}
        mapped = set[tuple[ir.Value, int]]()
        for x in self._units.readings:
            assert x.reader.node is not None
            name, layer = str(x.reader.node.name), self.context.layer_at.get(x.reader.node)
            held.add((x.value, bits := plan.operands[Slot(name, x.position)].bits))
            if layer and plan[layer].mapped:
                mapped |= {(x.value, 16), (x.value, plan[layer].formats.input.bits)}
            if name in plan.gates:
                written[bits] += size_of(x.value) * (1 + is_op(x.reader.node, "HardSwish"))
        for value, bits in (*held, *mapped):
            written[bits] += size_of(value)
        return written[16] / max(written.total(), 1)

    def _formats(self, widths: Mapping[Unit, int]) -> Plan:
        context, units = self.context, self._units
        entries = unsupported_weights(context)
        for weight in (*context.layers, *context.other_weights):
            macs = layer_macs(context, weight) if isinstance(weight, Layer) else 0
            size, op_type = weight.tensor.size, weight.node.op_type
            entries[weight.slot] = WeightPlan(op_type, LayerFormats(), "", size, macs)
        nodes = {node.name: node for node in context.model.graph.all_nodes()}
        order = {name: place for place, name in enumerate(nodes)}
        for slot, planned in entries.items():
            node = nodes[slot.node]
            if node not in units.of_node:
                planned.reason = units.why_float.get(node, "it lies in a branch or a loop")
                continue
            codes = FORMATS[widths[units.of_node[node]]]
            planned.reason = f"calibrated ranges in {codes.bits} bits"
            planned.formats = LayerFormats(replace(codes, source=RangeSource.STORED_VALUES), codes)
            if layer := context.layer_at.get(node):
                planned.formats = context.formats(layer, codes)
                if layer.operator.scatters and layer.filter_shape[0] > 1:  # see docs/npu.md
                    stored = replace(planned.formats.weights, granularity=Granularity.TENSOR)
                    planned.formats = LayerFormats(stored, codes)
        return Plan(dict(sorted(entries.items(), key=lambda item: order[item[0].node])))

    def _imposed(self, treatments: Mapping[str, str]) -> dict[Unit, int]:
        units, bits = self._units, self.context.options.activation_bits
        if bits != "auto":
            return dict.fromkeys(units.all, int(bits))
        kinds = ((unit, treatments.get(str(node.name), "")) for node, unit in units.of_node.items())
        return {unit: _WIDTHS[kind] for unit, kind in kinds if kind in _WIDTHS}

    def _rescaled(self, widths: Mapping[Unit, int], noise: float) -> Plan:
        """`noise` is about what the model will have, and so says what a pass must save."""
        context, units, plan = self.context, self._units, self._formats(widths)
        narrowed = {x.source for x in units.readings if bits_read(x, widths) == 8}
        usual = (FORMATS[8].steps / context.target.activations.steps) ** 2
        price = price_of_time(noise) / max(sum(map(size_of, units.of_tensor)), 1)

        def noise_of(value: ir.Value) -> float:
            if (unit := units.of_tensor.get(value)) is None or value is not unit.rounded:
                return 0
            return (1 if unit in narrowed or widths[unit] == 8 else WIDE_NOISE) / usual

        def worth(value: ir.Value) -> float:
            return price * size_of(value) * widths[units.of_tensor[value]] / 8

        trained = {
            x.name
            for x in context.layers
            if context.trained_codes(x) is not None
            or x.input.name in context.trained_quantizers
            or (x.operator.scatters and x.filter_shape[0] > 1)
        }
        equalise(context, self.effects, plan, trained, OnCodes(units.of_node, noise_of, worth))
        smooth(context, self.effects, plan, units, widths, worth)
        return plan

    def _place(self, plan: Plan, widths: Mapping[Unit, int]) -> None:
        units, grids = self._units, Grids(self.context, self.effects, plan, self._units)
        for value, unit in units.of_tensor.items():
            is_result = unit.node is not None or value is not unit.rounded
            quantizer = grids.of_tensor(unit, value, widths[unit])
            plan.tensors[str(value.name)] = TensorPlan(quantizer, is_result)
        readings = {(x.reader.node, x.position): x for x in units.readings}
        for node, unit in units.of_node.items():
            rule, layer = operator_of(node).npu, self.context.layer_at.get(node)
            taken: list[Quantizer] = []
            assert rule is not None
            for index, value in list(operands_of(node).items())[: 1 if layer else None]:
                bits = 8 if index == rule.narrow else widths[unit]
                stored = plan.constants.get((str(node.name), index), constant(value))
                if stored is None:
                    quantizer = plan.tensors[str(value.name)].quantizer
                    if quantizer.bits != bits:
                        quantizer = grids.converted(readings[node, index], quantizer, bits)
                elif index == rule.bias:
                    least = float(np.abs(stored).max()) / _LARGEST_BIAS
                    scale = max(taken[0].scale * taken[1].scale, least)
                    quantizer = Quantizer(float(np.float32(scale)), 0, "int32")
                else:
                    quantizer = quantizer_of_constant(stored, bits)
                plan.operands[Slot(str(node.name), index)] = quantizer
                taken.append(quantizer)
            if gate := plan.gates.get(str(node.name)):
                restored = grids.before_gate(node, widths[unit])
                plan.gates[str(node.name)] = replace(gate, restored=restored)
            if layer:
                plan[layer].input = taken[0]
                if plan[layer].maps_own_input:
                    self._place_own_map(plan, layer, widths[unit])
                source, result = (
                    plan[layer].input,
                    plan.tensors[str(after_clamp(layer.output).name)],
                )
                assert source is not None
                plan[layer].least_scale = (
                    2 * LEAST_MULTIPLIER * result.quantizer.scale / source.scale
                )

    def _place_own_map(self, plan: Plan, layer: Layer, bits: int) -> None:
        """The Mul takes and gives 16 bits. The layer may narrow them."""
        context, planned = self.context, plan[layer]
        seen = context.input_of(layer)
        assert seen is not None
        held = seen.rescaled_by(planned.input_map)
        plan.operands[Slot(layer.name, 0)] = plan.tensors[str(layer.input.name)].quantizer
        planned.mapped = planned.input = quantizer_for(
            *context.roomy_range(layer.input, planned.input_map), FORMATS[16]
        )
        if bits == 8:
            planned.input = quantizer_for(
                *choose_range(held, FORMATS[8], context.options), FORMATS[8]
            )
