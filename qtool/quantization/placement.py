"""Which tensors are quantized, and with what range.

A static layer needs its input quantized, and a Conv its result. So does a chain of operators
between two such layers. All else is float. A range covers what calibration saw and, on the way to
a score, all that the score can become.
"""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.graph.layers import Layer
from qtool.graph.operators import Role
from qtool.graph.query import is_op, other_input, sole_consumer
from qtool.graph.roles import UNBOUNDED, data_inputs, role_of, visible_bounds
from qtool.quantization.algorithms.noise import decibels
from qtool.quantization.chains import int8_chain
from qtool.quantization.context import PlanningContext
from qtool.quantization.distribution import Distribution
from qtool.quantization.effects import Effects
from qtool.quantization.plan import Plan, Quantizer, TensorPlan
from qtool.quantization.ranges import (
    Range,
    choose_range,
    covering,
    full_range,
    quantizer_for,
    rounding_noise,
)
from qtool.quantization.search.results import channel_ends, range_of
from qtool.signature import Array

_SCORE_DB = 25.0


class RangePlacer:
    def __init__(
        self,
        context: PlanningContext,
        effects: Effects,
        plan: Plan,
        excluded: Collection[ir.Node],
        tolerated_noise: Callable[[ir.Value], float],
    ) -> None:
        """`tolerated_noise` is what the time is worth that a tensor's operator saves in int8."""
        self._context, self._effects, self._plan = context, effects, plan
        self._excluded, self._tolerated_noise = excluded, tolerated_noise
        self._static = [layer for layer in context.layers if plan[layer].formats.is_static]
        self._codes = context.target.activations
        self._direct = {
            layer.node: layer
            for layer in self._static
            if not plan[layer].maps_own_input and layer.name not in plan.byte_inputs
        }
        self._chain: list[ir.Node] = []
        self._needed = context.score_ranges

    def place(self) -> None:
        target = self._context.target
        for layer in list(self._static):
            if layer.name not in self._plan.byte_inputs and self._drowns_input(layer):
                self._keep_weights_only(layer, "8 bits are too few for the scores that it reads")
        results = {after_clamp(x.output): x for x in self._static if x.operator.requantizes}
        if target.quantizes_results:
            results = {
                value: layer
                for value, layer in results.items()
                if self._plan[layer].rounds_result and self._can_requantize(value, layer)
            }
            starts = {value for value in results if value.name not in self._plan.restored}
            self._chain = int8_chain(
                self._context.model, self._static, starts, self._direct, self._stays_in_int8
            )
            for value in results:
                self._quantize(value, is_result=True)
        for node in self._chain:
            self._extend(node)
        for layer in self._static:
            if layer.name not in self._plan.byte_inputs:
                self._plan[layer].input = self._input_quantizer(layer)
        if not target.quantizes_results:
            self._share_skips(results)

    def _rescaled(self, value: ir.Value) -> Distribution | None:
        return self._context.rescaled(value, self._plan)

    def _stays_in_int8(self, node: ir.Node) -> bool:
        if node in self._excluded or role_of(node) is Role.MOVE:
            return node not in self._excluded
        value = after_clamp(node.outputs[0])
        if (
            seen := self._context.distribution(value)
        ) is None or value.producer() in self._excluded:
            return False
        if self._readers(value):
            return True  # it is quantized for that layer in any case
        channel_map = self._plan.maps.get(str(value.name))
        rescaled, scale = seen.rescaled_by(channel_map), channel_map.scale if channel_map else 1
        chosen = choose_range(rescaled, self._codes, self._context.options)
        noise = rounding_noise(covering(chosen, self._needed.get(value), rescaled), self._codes)
        effect = self._effects.of_tensor(value, seen) @ (seen.nonzero * np.square(scale))
        return noise * float(effect.sum()) <= self._tolerated_noise(value)

    def _can_requantize(self, value: ir.Value, layer: Layer) -> bool:
        rescaled = self._rescaled(value)
        if rescaled is None:
            self._keep_weights_only(layer, "its result held an infinity or NaN")
        elif self._drowns(value, rescaled, rescaled.power[rescaled.power > 0].min(initial=np.inf)):
            self._keep_weights_only(layer, "8 bits are too few for all the scores that it can give")
        return layer in self._static

    def _drowns_input(self, layer: Layer) -> bool:
        distribution = self._context.distribution(layer.input)
        assert distribution is not None
        rescaled = distribution.rescaled_by(self._plan[layer].input_map)
        return self._drowns(layer.input, rescaled)

    def _drowns(self, value: ir.Value, rescaled: Distribution, weakest: float = np.inf) -> bool:
        """Whether the range that a score needs is too coarse for what calibration saw."""
        if (needed := self._needed.get(value)) is None:
            return False
        signal = min(float(rescaled.variance.mean()), weakest)
        return (
            decibels(signal / rounding_noise(covering((0, 0), needed, rescaled), self._codes))
            < _SCORE_DB
        )

    def _keep_weights_only(self, layer: Layer, reason: str) -> None:
        layer_plan = self._plan[layer]
        layer_plan.formats, layer_plan.reason = self._context.formats(layer), reason
        self._static.remove(layer)
        self._direct.pop(layer.node, None)

    def _extend(self, node: ir.Node) -> None:
        self._plan.int8_nodes.add(str(node.name))
        quantizers = [self._quantize(value) for value in data_inputs(node)]
        if role_of(node) is Role.MOVE:
            for value in node.outputs:
                self._plan.tensors[str(value.name)] = TensorPlan(quantizers[0], is_result=True)
        else:
            self._quantize(after_clamp(node.outputs[0]), is_result=True)

    def _input_quantizer(self, layer: Layer) -> Quantizer:
        if layer.node in self._direct:
            return self._quantize(layer.input)
        distribution = self._context.distribution(layer.input)
        assert distribution is not None
        own = self._plan[layer].input_map
        readers = [
            other
            for node in layer.input.consumers()
            if (other := self._context.layer_at.get(node)) is not None
            and self._plan[other].formats.is_static
            and (self._plan[other].maps_own_input, self._plan[other].input_map) == (True, own)
        ]
        shared = next(filter(None, (self._plan[other].input for other in readers)), None)
        rescaled = distribution.rescaled_by(own)
        return shared or self._quantizer(
            self._range(layer.input, rescaled, readers), layer.input, rescaled
        )

    def _quantize(self, value: ir.Value, *, is_result: bool = False) -> Quantizer:
        name = str(value.name)
        if name not in self._plan.tensors:
            rescaled = self._rescaled(value)
            assert rescaled is not None
            bounds = visible_bounds(value)
            if name in self._plan.restored and (seen := self._context.distribution(value)):
                low, high = range_of(
                    channel_ends(self._context, value, seen), self._plan.maps[name]
                )
            elif self._context.options.method == "auto" and is_result and self._leaves_int8(value):
                # Rare large values, such as a detector's few confident scores, are what counts.
                low, high = np.clip(full_range(rescaled), *bounds).tolist()
            else:
                low, high = self._range(value, rescaled, self._readers(value), bounds)
            self._plan.tensors[name] = TensorPlan(
                self._quantizer((low, high), value, rescaled), is_result
            )
        return self._plan.tensors[name].quantizer

    def _range(
        self,
        value: ir.Value,
        rescaled: Distribution,
        readers: list[Layer],
        bounds: Range = UNBOUNDED,
    ) -> Range:
        return choose_range(
            rescaled,
            self._codes,
            self._context.options,
            importance=self._importance(value, rescaled, readers),
            bounds=bounds,
        )

    def _importance(
        self, value: ir.Value, rescaled: Distribution, readers: list[Layer]
    ) -> Array | None:
        """A channel's error counts at its original scale, and as it reaches the outputs."""
        weights = np.ones(rescaled.channels)
        if readers and all(self._context.input_of(layer) for layer in readers):
            weights = np.sum([self._effects.of_layer(x).input.sum(0) for x in readers], axis=0)
        elif (seen := self._context.distribution(value)) and seen.channels == rescaled.channels:
            weights = self._effects.of_tensor(value, seen).sum(0)
        if rescaled.channel_map is not None:
            weights = weights * np.square(rescaled.channel_map.scale, dtype=np.float64)
        return weights / weights.max() if weights.any() else None

    def _quantizer(self, chosen: Range, value: ir.Value, rescaled: Distribution) -> Quantizer:
        return quantizer_for(*covering(chosen, self._needed.get(value), rescaled), self._codes)

    def _readers(self, value: ir.Value) -> list[Layer]:
        return [self._direct[node] for node in value.consumers() if node in self._direct]

    def _leaves_int8(self, value: ir.Value) -> bool:
        def stays(node: ir.Node) -> bool:
            return node in self._chain or node in self._context.layer_at or is_op(node, "Shape")

        return value.is_graph_output() or not all(map(stays, value.consumers()))

    def _share_skips(self, results: Collection[ir.Value]) -> None:
        """A runtime fuses a residual Add into its Conv if the other term is quantized too."""
        for value in results:
            add = sole_consumer(value, "Add")
            if add is None or add in self._excluded or str(add.name) in self._plan.int8_nodes:
                continue
            skip = other_input(add, value)
            if skip is not None and self._rescaled(skip) is not None:
                self._quantize(skip)
                self._plan.int8_nodes.add(str(add.name))
