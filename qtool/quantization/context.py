"""Everything that planning reads."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from qtool.calibration.record import Calibration
from qtool.calibration.tokens import peaks_name, typical_name
from qtool.graph.layers import Layer, Weight, find_layers, find_other_weights
from qtool.graph.passes.trained_scales import trained_scales
from qtool.graph.scores import Interval, score_ranges
from qtool.quantization.distribution import Distribution
from qtool.quantization.formats import FLOAT, Format, Granularity, LayerFormats
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.plan import Plan, Quantizer
from qtool.quantization.targets import BY_CALL, BY_ROW, TARGETS, Target
from qtool.signature import Array


@dataclass(eq=False)
class PlanningContext:
    """Planning never changes the normalised `model`, so one context serves many plans."""

    model: ir.Model
    calibration: Calibration | None
    options: QuantizeOptions
    _distributions: dict[str, Distribution] = field(default_factory=dict, init=False)

    @cached_property
    def target(self) -> Target:
        target = TARGETS[self.options.target]
        return target.widened() if self.options.activation_bits == "16" else target

    @cached_property
    def layers(self) -> list[Layer]:
        return find_layers(self.model)

    @cached_property
    def other_weights(self) -> list[Weight]:
        return find_other_weights(self.model)

    @cached_property
    def readers_of(self) -> Counter[ir.Value]:
        """How many layers multiply by each weight."""
        return Counter(layer.value for layer in self.layers)

    @cached_property
    def score_ranges(self) -> dict[ir.Value, Interval]:
        return score_ranges(self.model)

    @cached_property
    def trained_quantizers(self) -> dict[str, Quantizer]:
        """The grids that came with the model, by tensor, in the target's codes."""
        grids, codes = trained_scales(self.model).tensors, self.target.activations
        if codes.bits != 8:
            return {}
        found = {name: Quantizer(*grid).retyped(codes.dtype) for name, grid in grids.items()}
        centre = codes.least_code + codes.steps_each_way + 1
        return {n: q for n, q in found.items() if not codes.symmetric or q.zero_point == centre}

    def trained_codes(self, layer: Layer) -> Array | None:
        """Each output's largest code, if the layer's weights came with a grid."""
        return trained_scales(self.model).largest_codes.get(layer.name)

    @property
    def dynamic(self) -> Format:
        """A range may span the call only where the user asks for that."""
        return BY_CALL if self.options.activations == "dynamic" else BY_ROW

    def allows(self, layer: Layer, input_format: Format) -> bool:
        return input_format in self.target.inputs.get(layer.node.op_type, ())

    def formats(self, layer: Layer, input_format: Format = FLOAT) -> LayerFormats:
        """With quantized weights, as the target and the options have them beside this input."""
        target = self.target
        weights = target.float_layer_weights if input_format.is_float else target.integer_weights
        weights = replace(weights, pair_safe=weights.pair_safe and input_format.bits == 8)
        if not (self.options.per_channel and layer.has_output_channels):
            weights = replace(weights, granularity=Granularity.TENSOR)
        return LayerFormats(weights, input_format)

    @cached_property
    def layer_at(self) -> dict[ir.Node, Layer]:
        """A layer by its node, and by its bias Add."""
        return {
            node: layer for layer in self.layers for node in (layer.node, layer.bias_add) if node
        }

    def distribution(self, value: ir.Value) -> Distribution | None:
        """None for a tensor that no sample reached, or that held an infinity or NaN."""
        return self._named(str(value.name))

    def rescaled(self, value: ir.Value, plan: Plan) -> Distribution | None:
        """The distribution as the planned model holds the tensor."""
        found = self.distribution(value)
        return found and found.rescaled_by(plan.maps.get(str(value.name)))

    def by_channel(self, value: ir.Value, axis: int, channels: int) -> Distribution | None:
        """The distribution, if it was recorded along these channels."""
        found = self.distribution(value)
        return found if found and (found.axis, found.channels) == (axis, channels) else None

    def input_of(self, layer: Layer) -> Distribution | None:
        return self.by_channel(layer.input, layer.channel_axis, layer.inputs)

    def typical_input_of(self, layer: Layer) -> Distribution | None:
        """With its loudest tokens turned down, where the calibration has that."""
        whole, typical = self.input_of(layer), self._named(typical_name(str(layer.input.name)))
        fits = (
            whole and typical and (typical.axis, typical.channels) == (whole.axis, whole.channels)
        )
        return typical if fits else whole

    def row_peaks_of(self, layer: Layer) -> Distribution | None:
        """Of each typical row's largest magnitude."""
        return self._named(peaks_name(str(layer.input.name)))

    def elements(self, value: ir.Value) -> float:
        """In one sample, or 0 for a tensor that was not observed."""
        seen = self.calibration
        statistics = seen.tensors.get(str(value.name)) if seen else None
        return statistics.elements / seen.samples if seen and statistics else 0.0

    def _named(self, name: str) -> Distribution | None:
        statistics = self.calibration.tensors.get(name) if self.calibration else None
        if statistics is None or not statistics.finite:
            return None
        if name not in self._distributions:
            self._distributions[name] = Distribution.of(statistics)
        return self._distributions[name]
