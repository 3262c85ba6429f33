"""One quantized node, replayed in float arithmetic on the float model's own tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp, skip_term
from qtool.data.dataset import Batch
from qtool.graph.layers import Layer, Weight
from qtool.graph.query import input_at
from qtool.graph.roles import clamp_bounds, visible_bounds
from qtool.measure.error import ErrorSums
from qtool.quantization.algorithms.rounding import response
from qtool.quantization.formats import Format
from qtool.quantization.plan import ChannelMap, Plan, Quantizer
from qtool.quantization.ranges import quantizer_for
from qtool.quantization.rows import LEAST_STEP, row_steps
from qtool.quantization.sensitivity.stages import Stages
from qtool.runtime import OrtSession
from qtool.signature import Array

Parameters = dict[ir.Value, Array]
"""Values for a node's constant inputs, as large as its float weights: do not keep them."""


@dataclass(frozen=True)
class Call:
    """The float model's tensors in one call, by name."""

    batch: Batch
    tensors: Mapping[str, Array]

    def __getitem__(self, value: ir.Value) -> Array:
        return self.tensors[str(value.name)]

    def real(self, x: Array, axis: int) -> Array:
        """Without padding tokens, and without the repeats that fill a fixed batch."""
        return self.batch.real_tokens(self.batch.real_samples(x), axis)


class SimulatedNode:
    """A node whose weights alone are quantized, such as an embedding table or an LSTM."""

    def __init__(self, weights: Sequence[Weight], plan: Plan) -> None:
        self._weights, self._plan = weights, plan
        self.node, self.name, self.axis = weights[0].node, weights[0].name, -1
        self.treatment = plan[weights[0]].formats.treatment
        self._outputs = [v for v in self.node.outputs if v.uses() or v.is_graph_output()]
        self.results = self._outputs
        self._inputs = [v for v in self.node.inputs if v is not None and not v.is_initializer()]
        self.reads = list(self._inputs)
        self._session: OrtSession | None = None

    def macs(self, call: Call) -> int:
        return sum(self._plan[weight].macs for weight in self._weights) * call.batch.count

    def dequantized(self) -> Parameters:
        """The planned weights, laid out and scaled as the float model has them."""
        found = {}
        for weight in self._weights:
            planned = self._plan[weight]
            assert planned.weights is not None
            filters = planned.weights.dequantized()
            if planned.output_map is not None:
                filters *= planned.output_map.scale.reshape(len(filters), -1, 1, 1)
            if planned.input_map is not None:
                filters /= planned.input_map.scale.reshape(len(filters), 1, -1, 1)
            found[weight.value] = np.ascontiguousarray(weight.as_stored(filters), np.float32)
        return found

    def replay(self, stages: Stages, call: Call, weights: Parameters) -> list[Array]:
        """A value for each of `results`."""
        return self._run(stages, {value: call[value] for value in self._inputs} | weights)

    def add_causes(self, sums: ErrorSums, stages: Stages, call: Call, weights: Parameters) -> None:
        """The clipping, and the error of the weights and of the activations apart."""

    def add_error(self, sums: ErrorSums, kind: str, call: Call, result: Array) -> None:
        pair = (self._visible(x, call) for x in (call[self.results[0]], result))
        sums.add_error((self.name, kind), *pair)

    def restored(self, stored: Array) -> Array:
        """The first result in the float model's terms, given as the quantized model holds it."""
        return stored

    def _visible(self, result: Array, call: Call) -> Array:
        """The part of the first result in which an error matters."""
        return call.real(result, self.axis)

    def _run(self, stages: Stages, inputs: Mapping[ir.Value, Array]) -> list[Array]:
        fed = {str(value.name): np.asarray(x, order="C") for value, x in inputs.items()}
        self._session = self._session or stages.open_part([self.node], fed, self._outputs)
        return list(self._session.run(fed).values())


class SimulatedLayer(SimulatedNode):
    """Its result lies behind a Relu or Clip, where it has one to itself."""

    def __init__(self, layer: Layer, plan: Plan) -> None:
        super().__init__([layer], plan)
        self._layer, self._planned, self.axis = layer, plan[layer], layer.channel_axis
        result = after_clamp(layer.output)
        self.results = [result]
        clamp = None if result is layer.output else result.producer()
        self._clamp = clamp_bounds(clamp) if clamp else None
        self._bounds, skip = visible_bounds(result), skip_term(result)
        self._skip = None if skip is None or skip.is_initializer() else skip
        self.reads += filter(None, [self._skip])
        self._result_quantizer = _result_quantizer(plan, result)
        # Some tools round the product, and then its sum with the bias.
        self._product_quantizer = layer.bias_add and _result_quantizer(plan, self._outputs[0])

    def macs(self, call: Call) -> int:
        layer = self._layer
        if layer.operator.scatters:
            return call[layer.input].size * layer.tensor.size // layer.inputs
        return call[self.results[0]].size * layer.tensor.size // layer.outputs

    def replay(self, stages: Stages, call: Call, weights: Parameters) -> list[Array]:
        rounded = self._round_input(call[self._layer.input])[0]
        return [self._finish(self._multiply(stages, rounded, weights), self._bias(weights))]

    def add_causes(self, sums: ErrorSums, stages: Stages, call: Call, weights: Parameters) -> None:
        layer, x = self._layer, call[self._layer.input]
        rounded, scaled, quantizer = self._round_input(x)
        if quantizer is None:
            return
        product = self._multiply(stages, x, weights)
        self.add_error(sums, "weights", call, self._clamped(product + self._bias(weights)))
        product = self._multiply(stages, rounded, {layer.value: layer.tensor.numpy()})
        self.add_error(sums, "activations", call, self._finish(product, self._float_bias()))
        sums.add((self.name, "clipped input"), *_clipped(call.real(scaled, self.axis), quantizer))
        if self._result_quantizer:
            seen = self._visible(call[self.results[0]], call)
            seen = self._rescaled(seen, self._planned.output_map)
            sums.add((self.name, "clipped result"), *_clipped(seen, self._result_quantizer))

    def restored(self, stored: Array) -> Array:
        if (quantizer := self._result_quantizer) and stored.dtype.kind != "f":
            stored = (stored.astype(np.float32) - quantizer.zero_point) * quantizer.scale
        return self._clamped(self._original(stored, self._planned.output_map))

    def _visible(self, result: Array, call: Call) -> Array:
        """Ranges leave out what the next operators flatten anyway, so that is no error."""
        if self._skip is not None and call[self._skip].shape == result.shape:
            result = np.maximum(result, -np.maximum(call[self._skip], 0))
        if np.isfinite(self._bounds).any():
            result = np.clip(result, *self._bounds)
        return call.real(result, self.axis)

    def _round_input(self, x: Array) -> tuple[Array, Array, Quantizer | None]:
        """The rounded input, the values that its quantizer was given, and that quantizer."""
        planned, formats = self._planned, self._planned.formats
        if not formats.is_integer:
            return x, x, None
        scaled = self._rescaled(x, planned.input_map)
        if formats.is_by_row:
            steps = _row_divisors(scaled, planned.input)
            scaled = scaled / steps
        quantizer = planned.input or _quantizer_of_call(scaled, formats.input)
        rounded = _round(scaled, quantizer)
        if formats.is_by_row:
            rounded *= steps
        return self._original(rounded, planned.input_map), scaled, quantizer

    def _multiply(self, stages: Stages, x: Array, weights: Parameters) -> Array:
        """Without the bias."""
        layer, inputs = self._layer, {self._layer.input: x, **weights}
        if layer.operator.bias and (bias := input_at(self.node, layer.operator.bias)):
            inputs[bias] = np.zeros(layer.outputs, np.float32)
        return self._run(stages, inputs)[0]

    def _finish(self, product: Array, bias: Array) -> Array:
        if self._product_quantizer:
            product = _round(product, self._product_quantizer)
        product += bias
        result, by = self._clamped(product), self._planned.output_map
        if self._result_quantizer is None:
            return result
        return self._original(_round(self._rescaled(result, by), self._result_quantizer), by)

    def _bias(self, weights: Parameters) -> Array:
        """The planned bias, for tensors as the float model holds them."""
        layer, planned, bias = self._layer, self._planned, self._planned.bias
        if bias is None:
            return self._float_bias()
        codes = planned.weights
        is_summed = self._result_quantizer and layer.operator.requantizes
        if is_summed and planned.input and codes and codes.codes.dtype.kind == "i":
            step = planned.input.scale * codes.scale  # that of the integer sums
            bias = np.rint(bias / step) * step
        if (after := planned.output_map) is not None:
            bias = bias * after.scale + after.shift
        if (before := planned.input_map) is not None and before.shift.any():
            bias = bias - response(layer.as_filters(weights[layer.value]), before.shift)
        return self._by_channel(bias)

    def _float_bias(self) -> Array:
        bias = self._layer.bias()
        return np.zeros((), np.float32) if bias is None else self._by_channel(bias)

    def _by_channel(self, vector: Array) -> Array:
        return vector.astype(np.float32, copy=False).reshape(-1, *[1] * (-1 - self.axis))

    def _rescaled(self, x: Array, by: ChannelMap | None) -> Array:
        return x if by is None else (x - self._by_channel(by.shift)) / self._by_channel(by.scale)

    def _original(self, x: Array, by: ChannelMap | None) -> Array:
        return x if by is None else x * self._by_channel(by.scale) + self._by_channel(by.shift)

    def _clamped(self, x: Array) -> Array:
        return x if self._clamp is None else np.clip(x, *self._clamp)


def _result_quantizer(plan: Plan, value: ir.Value) -> Quantizer | None:
    tensor = plan.tensors.get(str(value.name))
    return tensor.quantizer if tensor and tensor.is_result else None


def _row_divisors(x: Array, quantizer: Quantizer | None) -> Array:
    """Some stored files divide each row by its peak, and then find one range for the call."""
    if quantizer is not None:
        return row_steps(x, quantizer)
    peaks: Array = np.abs(x).max(-1, keepdims=True, initial=LEAST_STEP)
    return peaks


def _quantizer_of_call(x: Array, codes: Format) -> Quantizer:
    low, high = np.nan_to_num([x.min(initial=0), x.max(initial=0)], posinf=0, neginf=0).tolist()
    return quantizer_for(low, high, codes)


def _round(x: Array, quantizer: Quantizer) -> Array:
    steps: Array = np.clip(x, *quantizer.bounds)
    steps /= quantizer.scale
    np.rint(steps, out=steps)
    steps *= quantizer.scale
    return steps


def _clipped(x: Array, quantizer: Quantizer) -> tuple[int, int]:
    """How many values there are, and how many lie outside the range."""
    (low, high), half = quantizer.bounds, quantizer.scale / 2
    return x.size, int(np.count_nonzero((x < low - half) | (x > high + half)))
