"""The quantizer of each tensor at either width, and what rounding to 8 bits costs the outputs."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qtool.graph.flow import reached
from qtool.graph.npu.support import keeps_codes, operands_of
from qtool.graph.operators import operator_of
from qtool.graph.query import constant, is_op, operand, producer, sizes_of
from qtool.graph.roles import UNBOUNDED, clamp_bounds, gate_bounds, visible_bounds
from qtool.quantization.distribution import Distribution
from qtool.quantization.effects import Effects
from qtool.quantization.formats import Format
from qtool.quantization.npu.context import HEADROOM, NpuContext
from qtool.quantization.npu.units import Reading, Unit, Units
from qtool.quantization.plan import ChannelMap, Plan, Quantizer
from qtool.quantization.ranges import choose_range, covering, full_range, quantizer_for
from qtool.quantization.search.results import channel_ends, range_of
from qtool.quantization.targets import CALIBRATED, WIDE
from qtool.signature import Array

FORMATS = {8: CALIBRATED, 16: WIDE}
_SIGMOID_SLOPE = 0.2  # where most of its inputs lie
_SIGMOID_REACH = 12.0  # beyond it, a Sigmoid is within half a 16-bit step of 0 or 1
_NORMS = ("LayerNormalization", "RMSNormalization")
# Clipping turns the loud rows, and rounding turns all the others. The two are equal at a multiple
# of the usual value that grows with the width's fourth root. Chosen on two BERTs' calibrations.
_LOUDEST = 10.0
# On the simulator, 16-bit results are off by a step or two, mostly in one direction. That costs far
# more than rounding does. Chosen there, on the calibrations of four convolutional networks.
_WIDE_INEXACTNESS = 128
WIDE_NOISE = _WIDE_INEXACTNESS * (HEADROOM * CALIBRATED.steps / WIDE.steps) ** 2
"""As a share of the noise of 8 bits."""


def quantizer_of_constant(values: Array, bits: int) -> Quantizer:
    return quantizer_for(float(values.min()), float(values.max()), FORMATS[bits])


def rounded(values: Array, quantizer: Quantizer) -> Array:
    steps = np.rint(np.clip(values, *quantizer.bounds, dtype=np.float64) / quantizer.scale)
    return np.asarray(steps * quantizer.scale, np.float32)


class Grids:
    """For the tensors as `plan` has rescaled them."""

    def __init__(self, context: NpuContext, effects: Effects, plan: Plan, units: Units) -> None:
        self._context, self._effects, self._plan, self._units = context, effects, plan, units
        self._found: dict[tuple[ir.Value, int], Quantizer] = {}

    def of_tensor(self, unit: Unit, value: ir.Value, bits: int) -> Quantizer:
        """One of the unit's tensors, if the unit has this width."""
        assert unit.rounded is not None
        own = self._quantizer(unit.rounded, bits, unit)
        return replace(own, scale=float(np.float32(own.scale * unit.tensors[value])))

    def converted(self, reading: Reading, held: Quantizer, bits: int) -> Quantizer:
        """What the reader takes, if the source's codes are `held` at another width."""
        if bits > held.bits:  # nothing is rounded again
            finer = 1 << (bits - held.bits)
            return Quantizer(held.scale / finer, held.zero_point * finer, FORMATS[bits].dtype)
        if reading.value in self._context.masked or self._context.distribution(reading.value):
            return self._quantizer(reading.value, bits, None)
        return self.of_tensor(reading.source, reading.value, bits)

    def before_gate(self, gate: ir.Node, bits: int) -> Quantizer:
        """For its restored input. It spans all that the gate can tell apart."""
        low, high = gate_bounds(gate)
        slack = (high - low) / FORMATS[bits].steps
        return quantizer_for(low - slack, high + slack, FORMATS[bits])

    def noise_of_unit(self, unit: Unit) -> Array:
        """If it has 8 bits: that of its result, and of its constants."""
        noise, value = np.zeros(self._effects.outputs), unit.rounded
        if value is None:
            return noise
        step = self._quantizer(value, 8, unit).scale
        weight, power = self._weight(value)
        noise += weight * step**2 / 12
        if unit.node and is_op(unit.node, "Sigmoid") and unit.node.name in self._plan.gates:
            noise += weight * (_SIGMOID_SLOPE * self.before_gate(unit.node, 8).scale) ** 2 / 12
        if unit.node and unit.node not in self._context.layer_at and unit.table is None:
            for x in (x for v in operands_of(unit.node).values() if (x := constant(v)) is not None):
                errors = np.square(rounded(x, quantizer_of_constant(x, 8)) - x, dtype=np.float64)
                if is_op(unit.node, "Mul", "Div"):
                    noise += weight * power * errors.mean() / max(np.square(x).mean(), 1e-30)
                elif is_op(unit.node, "Add", "Sub"):
                    noise += weight * errors.mean()
        return noise

    def noise_of_reading(self, reading: Reading) -> Array | None:
        """If this reader alone rounds the tensor to 8 bits. Only a layer's is measured."""
        layer = self._context.layer_at.get(reading.reader.node) if reading.reader.node else None
        seen = self._context.input_of(layer) if layer else None
        if layer is None or seen is None:
            return None
        held = seen.rescaled_by(self._plan[layer].input_map)
        shares = held.nonzero * _scale_of(held.channel_map) ** 2
        step = self._quantizer(layer.input, 8, None).scale
        noise: Array = self._effects.of_layer(layer).input @ shares * step**2 / 12
        return noise

    def _weight(self, value: ir.Value) -> tuple[Array, float]:
        """What an error of power 1 in the tensor as it is held costs, and the tensor's power."""
        context = self._context
        seen = context.distribution(value)
        if masked := context.masked.get(value):
            return self._effects.of_whole(value) * bool(masked.spread), 1
        if seen is None:
            return np.zeros(self._effects.outputs), 1
        held = seen.rescaled_by(self._plan.maps.get(str(value.name)))
        shares = held.nonzero * _scale_of(held.channel_map) ** 2
        effect = self._effects.of_tensor(value, seen) @ shares
        return effect * self._coherence(value), float(held.power.mean())

    def _coherence(self, value: ir.Value) -> float:
        """That of the last layer before it, since only layers have theirs measured."""
        while node := value.producer():
            if (layer := self._context.layer_at.get(node)) and layer.tensor.size > layer.outputs:
                return self._effects.of_layer(layer).result_coherence
            if (earlier := next((v for v in node.inputs if v and v.producer()), None)) is None:
                break
            value = earlier
        readers = filter(None, map(self._context.layer_at.get, value.consumers()))
        return max((self._effects.of_layer(x).result_coherence for x in readers), default=1.0)

    def _quantizer(self, value: ir.Value, bits: int, unit: Unit | None) -> Quantizer:
        if (value, bits) not in self._found:
            self._found[value, bits] = self._new_quantizer(value, FORMATS[bits], unit)
        return self._found[value, bits]

    def _new_quantizer(self, value: ir.Value, codes: Format, unit: Unit | None) -> Quantizer:
        context, maker = self._context, value.producer()
        rule = operator_of(maker).npu
        if unit and unit.table is not None:
            return quantizer_of_constant(unit.table, codes.bits)
        if codes.bits == 8 and (trained := context.trained_quantizers.get(str(value.name))):
            return trained
        if rule and rule.fixed_range and codes.bits in rule.fixed_at:
            low, high = rule.fixed_range
            step = (high - low) / (codes.steps + 1)
            return Quantizer(step, round(-low / step), codes.dtype)
        if masked := context.masked.get(value):
            return quantizer_for(*masked.range(has_room=codes.bits == 16), codes)
        observed = context.observed(value)
        held = context.rescaled(observed, self._plan)
        assert held is not None
        low, high = full_range(held)
        cast = producer(observed, "Cast")
        source = operand(cast, 0).dtype if cast else None
        if source and not source.is_floating_point() and high - low <= codes.steps:
            return Quantizer(1.0, round(-low), codes.dtype)
        visible = visible_bounds(value)
        if held.channel_map and (seen := context.distribution(observed)) and visible != UNBOUNDED:
            low, high = visible = range_of(channel_ends(context, value, seen), held.channel_map)
            visible = low, (high if np.isfinite(visible_bounds(value)[1]) else np.inf)
        elif visible == UNBOUNDED and not held.channel_map and self._feeds_sigmoids(value):
            visible = -_SIGMOID_REACH, _SIGMOID_REACH
        clamping = producer(value, "Clip", "Relu")
        clamp = (clamp_bounds(clamping) if clamping else None) or UNBOUNDED
        tensors = unit.tensors if unit else [value]
        if context.options.method != "auto" or (codes.bits == 8 and not _is_handed_out(tensors)):
            importance = self._importance(observed, held)
            low, high = choose_range(
                held, codes, context.options, importance=importance, bounds=visible
            )
            if (context.options.method, context.options.activation_bits) == ("auto", "8"):
                reach = self._reach_before_norms(value)
                low, high = max(low, -reach), min(high, reach)
        elif codes.bits == 16:
            low, high = context.roomy_range(observed, held.channel_map)
        low, high = covering((low, high), context.score_ranges.get(value), held)
        # The end codes must lie past the bounds, where the readers are flat.
        slack = (min(high, visible[1]) - max(low, visible[0])) / codes.steps / 2
        low = visible[0] - slack if low <= visible[0] else low
        high = visible[1] + slack if high >= visible[1] else high
        low, high = max(low, clamp[0]), min(high, clamp[1])
        if low == high:  # it was always zero, and still the quantizer must do the clamping
            low, high = max(-1, clamp[0]), min(1, clamp[1])
        return quantizer_for(low, high, codes)

    def _feeds_sigmoids(self, value: ir.Value) -> bool:
        """And nothing else. Their results are codes, which lose the smallest scores anyway."""
        moved, ends = _passed_on(value, keeps_codes)
        are_sigmoids = all(is_op(node, "Sigmoid") and node in self._units.of_node for node in ends)
        return are_sigmoids and not _is_handed_out(moved)

    def _reach_before_norms(self, value: ir.Value) -> float:
        """Infinite, unless all that becomes of the tensor is summed and then normalised by rows.

        A transformer's few loud tokens would leave the others only a few codes. They can be clipped
        hard, since a norm keeps only a row's direction.
        """
        sums, ends = _passed_on(value, lambda node: is_op(node, "Add") or keeps_codes(node))
        if _is_handed_out(sums) or not all(is_op(node, *_NORMS) for node in ends):
            return np.inf
        rows = [(self._context.seen(x), sizes_of(x)[-1]) for x in (operand(n, 0) for n in ends)]
        reaches = (_LOUDEST * width**0.25 * _bulk_of(seen) for seen, width in rows if seen)
        return max(reaches, default=np.inf)

    def _importance(self, value: ir.Value, held: Distribution) -> Array | None:
        seen = self._context.distribution(value)
        assert seen is not None
        weights = self._effects.of_tensor(value, seen).sum(0) * _scale_of(held.channel_map) ** 2
        return weights / weights.max() if weights.any() else None


def _passed_on(
    value: ir.Value, passes: Callable[[ir.Node], bool]
) -> tuple[set[ir.Value], list[ir.Node]]:
    """The tensors that it reaches through such nodes, and all their other readers."""
    tensors = reached(
        [value], lambda v: [x for n in filter(passes, v.consumers()) for x in n.outputs]
    )
    return tensors, [node for each in tensors for node in each.consumers() if not passes(node)]


def _bulk_of(seen: Distribution) -> float:
    """The root mean square, with the values far beyond it pulled in."""
    size = float(np.sqrt(seen.power.mean()))
    for _ in range(3 if size else 0):
        edges = np.linspace(-4 * size, 4 * size, 257)
        size = float(np.sqrt(seen.histogram(edges) @ np.square(edges[1:] + edges[:-1]))) / 2 or size
    return size


def _scale_of(channel_map: ChannelMap | None) -> Array:
    return np.ones(()) if channel_map is None else channel_map.scale.astype(np.float64)


def _is_handed_out(tensors: Iterable[ir.Value]) -> bool:
    """Rare large values, such as a detector's few confident scores, are what counts there."""
    return any(value.is_graph_output() for value in tensors)
