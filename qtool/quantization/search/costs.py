"""The time and the bytes that each choice adds to a model with every layer in int8."""

from functools import cached_property

import onnx_ir as ir

from qtool.calibration.sites import after_clamp, chain_nodes
from qtool.graph.layers import Layer, Weight
from qtool.graph.query import is_op
from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import Plan
from qtool.quantization.search.choices import Cost

_BYTES_OF_A_NODE, _BYTES_OF_A_MAPPED_CHANNEL, _BYTES_OF_A_SCALED_OUTPUT = 150, 7, 5
_PASSES_IN_FLOAT = 5  # out of int8, through an operator or two in float, and back
# ONNX Runtime is no faster on these in int8, so only qtool's engine gains where they stay there.
_GATES, _PASSES_OF_A_GATE = ("HardSigmoid", "HardSwish", "Mul", "Sigmoid"), 1
_PASSES_AROUND_A_CONV = 3
# Ranges by row take seven small operators, and a Mul and an Add after each layer.
_PASSES_BEFORE_ROWS, _PASSES_AFTER_ROWS = 10, 5


class CostModel:
    def __init__(self, context: PlanningContext, plan: Plan) -> None:
        self._context, self._plan, self._times = context, plan, context.target.times
        self._chain = set(chain_nodes(context.model, context.layers))
        self._is_convolutional = 2 * sum(x.reads_rows for x in context.layers) <= len(
            context.layers
        )

    @cached_property
    def whole(self) -> Cost:
        """The model's own time and size, and all of the work that could be done in integers."""
        layers, plan = self._context.layers, self._plan
        time = sum(map(self._own_time, layers))
        weights = {x.value: x.tensor.size for x in (*layers, *self._context.other_weights)}
        macs = sum(plan[x].macs for x in layers if plan[x].formats.is_integer)
        return Cost(max(time, 1), max(sum(weights.values()), 1), max(macs, 1))

    def weight_only(self, layer: Layer) -> Cost:
        if not self._plan[layer].formats.is_integer:
            return Cost()
        slower = self._time(layer, in_float=True) - self._time(layer, in_float=False)
        # Beside integer operators it needs conversions. Elsewhere it saves them, and a Conv then
        # also saves a change of layout on each side.
        saved = 1 if layer.reads_rows else _PASSES_AROUND_A_CONV
        reads_codes, writes_codes = (
            self._is_integer(layer.input.producer()),
            self._writes_codes(layer),
        )
        values = self._inputs(layer) * (2 if reads_codes else -saved)
        values += self._results(layer) * (2 if writes_codes else -saved)
        share = self._times.float_layers / len(self._context.layers)
        share += self._times.island * (reads_codes or writes_codes)
        # Where a range for each row would do as well, the layer stays in integers.
        rows = self._row_time([layer]) * layer.reads_rows
        time = max(slower + self._pass(values), rows) + share * self.whole.time
        # Its codes may differ from those of the integer layers that share its weights.
        copy = layer.tensor.size * (self._context.readers_of[layer.value] > 1)
        return Cost(time, copy, self._plan[layer].macs)

    def float_weights(self, weight: Weight) -> Cost:
        """Beside `weight_only`."""
        return Cost(
            bytes=max(3 * weight.tensor.size - _BYTES_OF_A_SCALED_OUTPUT * weight.outputs, 1)
        )

    def input_map(self, layer: Layer, operators: int, vectors: int) -> Cost:
        size = vectors * _BYTES_OF_A_MAPPED_CHANNEL * layer.inputs + operators * _BYTES_OF_A_NODE
        return Cost(operators * self._pass(self._inputs(layer)), size)

    def rows(self, layers: list[Layer]) -> Cost:
        share = self._times.dynamic * self._is_convolutional
        return Cost(self._row_time(layers) + share * self.whole.time)

    def result_map(self, layer: Layer, operators: int) -> Cost:
        readers = after_clamp(layer.output).consumers()
        passes = operators + max(map(self._passes_saved, readers), default=0)
        size = operators * (_BYTES_OF_A_MAPPED_CHANNEL * layer.outputs + _BYTES_OF_A_NODE)
        return Cost(passes * self._pass(self._results(layer)), size)

    def float_result(self, layer: Layer) -> Cost:
        """Only qtool's engine still multiplies in integers. ONNX Runtime converts both factors."""
        in_float = self.weight_only(layer)
        conversions = self._pass(self._inputs(layer) + layer.tensor.size)
        return Cost(in_float.time * self._times.float_result + conversions, 0, in_float.float_macs)

    def broken_chain(self, value: ir.Value) -> Cost:
        """If the operator that makes this tensor could have stayed in int8."""
        after = (output for node in value.consumers() for output in node.outputs)
        values = max(self._context.elements(x) for x in (value, *after))
        return Cost(self._passes_saved(value.producer()) * self._pass(values))

    def is_in_chain(self, value: ir.Value) -> bool:
        return value.producer() in self._chain

    def _own_time(self, layer: Layer) -> float:
        """In int8, with the operators up to the next layer."""
        passes = 1 if self._writes_codes(layer) else _PASSES_IN_FLOAT
        return self._time(layer, in_float=False) + passes * self._pass(self._results(layer))

    def _row_time(self, layers: list[Layer]) -> float:
        """At most the layers' own: narrow ones spend most of theirs on the calls, not the rows."""
        values = _PASSES_BEFORE_ROWS * self._inputs(layers[0])
        values += _PASSES_AFTER_ROWS * sum(map(self._results, layers))
        return min(self._pass(values), sum(map(self._own_time, layers)))

    def _passes_saved(self, node: ir.Node | None) -> int:
        if node not in self._chain:
            return 0
        return _PASSES_OF_A_GATE if is_op(node, *_GATES) else _PASSES_IN_FLOAT

    def _is_integer(self, node: ir.Node | None) -> bool:
        layer = self._context.layer_at.get(node) if node else None
        return not layer.reads_rows if layer else self._passes_saved(node) == _PASSES_IN_FLOAT

    def _writes_codes(self, layer: Layer) -> bool:
        readers = after_clamp(layer.output).consumers()
        return not layer.reads_rows and bool(readers) and all(map(self._is_integer, readers))

    def _time(self, layer: Layer, *, in_float: bool) -> float:
        times, is_depthwise = self._times, layer.filter_shape[2] == 1 < layer.filter_shape[0]
        both = times.depthwise_mac if is_depthwise else times.mac
        return self._plan[layer].macs * both[in_float]

    def _pass(self, values: float) -> float:
        return values * self._times.value

    def _positions(self, layer: Layer) -> float:
        return max(self._plan[layer].macs / layer.tensor.size, 1)

    def _inputs(self, layer: Layer) -> float:
        return self._context.elements(layer.input) or self._positions(layer) * layer.inputs

    def _results(self, layer: Layer) -> float:
        return self._positions(layer) * layer.outputs
