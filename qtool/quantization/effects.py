"""How much an error at each place costs at the outputs: as measured, or else as guessed.

Arrays have a row for each group of outputs; see `calibration.sensitivity`. A few samples may miss
a channel that matters, so each measurement keeps a little of the guess.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.calibration.sensitivity import Kind, Sensitivities
from qtool.graph.layers import Layer
from qtool.quantization.context import PlanningContext
from qtool.quantization.distribution import Distribution
from qtool.quantization.plan import ChannelMap
from qtool.signature import Array

_GUESS_KEPT = 0.05
_USUAL_EFFECT = 0.1  # most of a layer's error is averaged away before the outputs
_QUIETEST = 1e-6  # of the mean power: a channel below it is taken for dead
_TINY = 1e-30


class LayerEffects(NamedTuple):
    input: Array
    output: Array
    variance: Array
    """Of each input channel, as an error in the weights meets it."""
    result_coherence: float = 1.0


class Effects:
    def __init__(self, context: PlanningContext) -> None:
        self._context = context
        self._measured = (
            context.calibration.sensitivities if context.calibration else Sensitivities()
        )
        self.outputs = max(len(self._measured.outputs), 1)
        self.is_measured = bool(self._measured.arrays)
        self._layers: dict[Layer, LayerEffects] = {}

    def of_layer(self, layer: Layer) -> LayerEffects:
        if layer not in self._layers:
            self._layers[layer] = self._of_layer(layer)
        return self._layers[layer]

    def of_tensor(self, value: ir.Value, distribution: Distribution) -> Array:
        power = distribution.power
        is_alive = power > _QUIETEST * power.mean()
        # Half of the guess takes all channels alike, and half takes each on its own scale.
        guess = 1 / (power.sum() + _TINY) + is_alive / (power * len(power) + _TINY)
        return self._blended(self._found("tensor", value.name, len(power)), guess, power)

    def of_whole(self, value: ir.Value) -> Array:
        """For a tensor without statistics. Zero, unless it was measured."""
        found = self._found("tensor", value.name, 1)
        return np.zeros(self.outputs) if found is None else found[:, 0]

    def of_node(self, node: ir.Node) -> Array:
        """For an error as large as the node's result."""
        found = self._found("relative", node.name, 1)
        return self._usual if found is None else found[:, 0]

    def tightness(self, layer: Layer) -> float:
        """The power of the peaks of the rows that matter, over the histograms' bound on it.

        The bound is loose where a few loud rows hold most of the large values.
        """
        typical, peaks = self._context.typical_input_of(layer), self._context.row_peaks_of(layer)
        if typical is None or peaks is None:
            return 1.0
        power = self._measured.arrays.get(("row_peak", layer.name), peaks.power).flat[0]
        ends = typical.ends_of_groups(typical.rows, ChannelMap.identity(typical.channels))
        bound = float(np.mean(ends.max(0) ** 2))
        return min(float(power) / bound, 1.0) if bound else 1.0

    def taps(self, layer: Layer) -> Array | None:
        """For rounding a kernel's taps against each other. Trained weights are on their grid."""
        found = self._measured.arrays.get(("taps", layer.name))
        if self._context.trained_codes(layer) is not None:
            return None
        return found if found is not None and found.shape == layer.filter_shape[3:] * 2 else None

    def _of_layer(self, layer: Layer) -> LayerEffects:
        seen, name = self._context.typical_input_of(layer), layer.name
        variance = np.ones(layer.inputs)
        if seen is not None:
            variance = np.maximum(seen.variance, _QUIETEST * seen.power)
        filters = layer.filters()
        groups, squares = len(filters), np.einsum("goit,goit->goi", filters, filters)
        made = (squares @ variance.reshape(groups, -1, 1).astype(np.float32)).ravel().astype(float)
        output = self._blended(self._found("output", name, layer.outputs), np.ones(len(made)), made)
        guess = (output.sum(0).reshape(groups, 1, -1).astype(np.float32) @ squares).ravel()
        measured = self._found("input", name, layer.inputs)
        if measured is None:
            shares = output @ made / max(output.sum(0) @ made, _TINY)
            return LayerEffects(np.outer(shares, guess), output, variance)
        coherence = self._measured.arrays.get(("coherence", name), np.ones(2))
        of_input, of_result = np.maximum(np.resize(coherence, 2), 1).tolist()
        met = self._measured.arrays.get(("variance", name))
        if met is not None and met.shape == (1, layer.inputs):
            variance = met[0] + _GUESS_KEPT * variance
        effect = self._blended(measured, guess.astype(float), variance) * of_input
        return LayerEffects(effect, output, variance, of_result)

    def _found(self, kind: Kind, name: str | None, channels: int) -> Array | None:
        found = self._measured.arrays.get((kind, str(name)))
        fits = found is not None and found.shape == (self.outputs, channels) and found.any()
        return found.astype(float) if found is not None and fits else None

    def _blended(self, measured: Array | None, guess: Array, power: Array) -> Array:
        guess = guess / max(float(guess @ power), _TINY)
        if measured is None:
            return np.outer(self._usual, guess)
        blended: Array = measured + _GUESS_KEPT * np.outer(measured @ power, guess)
        return blended

    @cached_property
    def _usual(self) -> Array:
        """What an error as large as its tensor costs in the middle layer."""
        known = [
            found @ seen.variance
            for layer in self._context.layers
            if (seen := self._context.typical_input_of(layer))
            and (found := self._found("input", layer.name, layer.inputs)) is not None
        ]
        return np.median(known, axis=0) if known else np.full(self.outputs, _USUAL_EFFECT)
