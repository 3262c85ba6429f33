"""One quantized layer, replayed in float arithmetic on the float model's own tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import onnx
import onnx_ir as ir

from qtool.calibration.sites import after_clamp, skip_term
from qtool.data.dataset import Batch
from qtool.evaluation.layers.constants import along, evaluate
from qtool.evaluation.layers.forms import Form
from qtool.evaluation.layers.stages import lean_options
from qtool.evaluation.results import Treatment
from qtool.graph.layers import Layer
from qtool.graph.query import operand
from qtool.graph.roles import clamp_bounds, visible_bounds
from qtool.quantization.algorithms.rounding import response
from qtool.quantization.plan import ChannelMap, Quantizer
from qtool.quantization.rows import LEAST_STEP, row_steps
from qtool.quantization.targets import BY_CALL
from qtool.resources import ONE_THREAD
from qtool.runtime import OrtSession
from qtool.signature import Array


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


@dataclass(frozen=True)
class Outcome:
    """A layer's result, and what each half of its quantization would give alone."""

    result: Array
    from_weights: Array | None = None
    from_activations: Array | None = None
    clipped: tuple[tuple[int, int], ...] = ()
    """Values outside the range and all values: of the input, then of the result."""


Replay = Callable[[Call, bool], Outcome]
"""With True, the outcome also has the two halves and the clipping."""


class SimulatedTable:
    treatment: Treatment = "weight_only"
    axis = -1

    def __init__(self, gather: ir.Node, rows: ir.Value) -> None:
        self.node, self.result, self.reads = gather, gather.outputs[0], [operand(gather, 1)]
        self.tap: ir.Value | None = rows

    def macs(self, call: Call) -> int:
        return 0

    def prepare(self) -> Replay:
        def replay(call: Call, in_detail: bool) -> Outcome:
            rows = evaluate(self.tap, call[self.reads[0]]).astype(np.float32)
            return Outcome(rows, from_weights=rows if in_detail else None)

        return replay

    def from_tap(self, tapped: Array) -> Array:
        return tapped

    def visible(self, result: Array, call: Call) -> Array:
        return call.real(result, self.axis)


class SimulatedLayer:
    """Its `result` lies behind a Relu or Clip, where it has one to itself."""

    def __init__(
        self, layer: Layer, form: Form, before: ChannelMap | None, after: ChannelMap | None
    ) -> None:
        self._layer, self._form, self._before, self._after = layer, form, before, after
        self.node, self.axis = layer.node, layer.channel_axis
        self.result = after_clamp(layer.output)
        clamp = None if self.result is layer.output else self.result.producer()
        self._clamp = clamp_bounds(clamp) if clamp else None
        self._bounds, self._skip = visible_bounds(self.result), skip_term(self.result)
        if self._skip is not None and self._skip.const_value is not None:
            self._skip = None
        self.reads = [layer.input, *filter(None, [self._skip])]
        is_dynamic = form.is_dynamic or form.by_row
        self.treatment: Treatment = (
            "dynamic" if is_dynamic else "static" if form.input else "weight_only"
        )
        self.tap = form.end if form.bias is not None or layer.bias() is None else None
        """Where the quantized model holds the result, if anywhere."""

    def macs(self, call: Call) -> int:
        layer = self._layer
        if layer.operator.scatters:
            return call[layer.input].size * layer.tensor.size // layer.inputs
        return call[self.result].size * layer.tensor.size // layer.outputs

    def prepare(self) -> Replay:
        """Decodes the weights, which are as large as the float ones: do not keep the result."""
        weights, bias = self._parameters()
        attributes = (ir.serde.serialize_attribute(a) for a in self.node.attributes.values())
        session = _operator(self.node.op_type, tuple(a.SerializeToString() for a in attributes))

        def multiply(x: Array, weights: Array) -> Array:
            return session.run({"x": x, "w": weights})["y"]

        return partial(self._replay, multiply, np.ascontiguousarray(weights), bias)

    def weights_differ(self) -> bool:
        """By more than rounding would, as when a tool has rescaled them unseen."""
        original = self._layer.tensor.numpy()
        return bool(np.linalg.norm(self._parameters()[0] - original) > np.linalg.norm(original) / 2)

    def from_tap(self, tapped: Array) -> Array:
        if (quantizer := self._form.result) is not None:
            tapped = (tapped.astype(np.float32) - quantizer.zero_point) * quantizer.scale
        return self._clamped(self._original(tapped, self._after))

    def visible(self, result: Array, call: Call) -> Array:
        """Ranges leave out what the next operators flatten anyway, so that is no error."""
        if self._skip is not None and call[self._skip].shape == result.shape:
            result = np.maximum(result, -np.maximum(call[self._skip], 0))
        if np.isfinite(self._bounds).any():
            result = np.clip(result, *self._bounds)
        return call.real(result, self.axis)

    def _replay(
        self,
        multiply: Callable[[Array, Array], Array],
        weights: Array,
        bias: Array,
        call: Call,
        in_detail: bool,
    ) -> Outcome:
        layer, form, x = self._layer, self._form, call[self._layer.input]
        held = self._held(x, self._before)
        if form.by_row:
            steps = _divisors(held, form.input)
            held = held / steps
        rounded, quantizer = x, _dynamic_quantizer(held) if form.is_dynamic else form.input
        if quantizer:
            rounded = _round(held, quantizer)
            rounded = self._original(rounded * steps if form.by_row else rounded, self._before)
        outcome = Outcome(self._finish(multiply(rounded, weights), bias))
        if not in_detail:
            return outcome
        if quantizer is None:
            return replace(outcome, from_weights=outcome.result)
        seen = self._held(self.visible(call[self.result], call), self._after)
        return replace(
            outcome,
            from_weights=self._clamped(multiply(x, weights) + bias),
            from_activations=self._finish(
                multiply(rounded, np.ascontiguousarray(layer.tensor.numpy())), self._float_bias()
            ),
            clipped=(
                _clipped(call.real(held, self.axis), quantizer),
                _clipped(seen, form.result) if form.result else (0, 0),
            ),
        )

    def _finish(self, product: Array, bias: Array) -> Array:
        form = self._form
        if form.product is not None:
            product = _round(product, form.product)
        product += bias
        result = self._clamped(product)
        if form.result is None:
            return result
        return self._original(_round(self._held(result, self._after), form.result), self._after)

    def _parameters(self) -> tuple[Array, Array]:
        """The quantized weights and bias, for tensors as the float model holds them."""
        layer, before, after = self._layer, self._before, self._after
        weights, bias = self._form.weights(layer), self._form.bias
        if before is not None or after is not None:
            filters = layer.as_filters(weights)
            if after is not None:
                filters = filters * after.scale.reshape(len(filters), -1, 1, 1)
                bias = None if bias is None else bias * after.scale + after.shift
            if before is not None:
                filters = filters / before.scale.reshape(len(filters), 1, -1, 1)
                if bias is not None and before.shift.any():
                    bias = bias - response(filters, before.shift)
            weights = layer.as_stored(filters)
        return weights, self._float_bias() if bias is None else self._by_channel(bias)

    def _float_bias(self) -> Array:
        bias = self._layer.bias()
        return self._by_channel(np.zeros(1) if bias is None else bias)

    def _by_channel(self, vector: Array) -> Array:
        return along(vector, self.axis, -self.axis)

    def _held(self, x: Array, by: ChannelMap | None) -> Array:
        return x if by is None else (x - self._by_channel(by.shift)) / self._by_channel(by.scale)

    def _original(self, x: Array, by: ChannelMap | None) -> Array:
        return x if by is None else x * self._by_channel(by.scale) + self._by_channel(by.shift)

    def _clamped(self, x: Array) -> Array:
        return x if self._clamp is None else np.clip(x, *self._clamp)


Simulated = SimulatedLayer | SimulatedTable


@cache
def _operator(op_type: str, attributes: tuple[bytes, ...]) -> OrtSession:
    """The weights are an input, so that layers of one kind share a session."""
    helper = onnx.helper
    node = helper.make_node(op_type, ["x", "w"], ["y"])
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    x, w, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xwy")
    graph = helper.make_graph([node], "layer", [x, w], [y])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return OrtSession(
        model.SerializeToString(), what="a layer", resources=ONE_THREAD, options=lean_options()
    )


def _divisors(x: Array, quantizer: Quantizer | None) -> Array:
    if quantizer is not None:
        return row_steps(x, quantizer)
    peaks: Array = np.abs(x).max(-1, keepdims=True, initial=LEAST_STEP)
    return peaks


def _dynamic_quantizer(x: Array) -> Quantizer:
    low, high = float(x.min(initial=0)), float(x.max(initial=0))
    scale = (high - low) / BY_CALL.steps
    if not 0 < scale < np.inf:
        return Quantizer(1.0, 0, "uint8")
    return Quantizer(scale, round(-low / scale), "uint8")


def _round(x: Array, quantizer: Quantizer) -> Array:
    steps: Array = np.clip(x, *quantizer.bounds)
    steps /= quantizer.scale
    np.rint(steps, out=steps)
    steps *= quantizer.scale
    return steps


def _clipped(x: Array, quantizer: Quantizer) -> tuple[int, int]:
    (low, high), half = quantizer.bounds, quantizer.scale / 2
    return int(np.count_nonzero((x < low - half) | (x > high + half))), x.size
