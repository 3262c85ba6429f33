"""From a layer's float parameters to quantized weights and a corrected bias."""

import numpy as np

from qtool.graph.layers import Layer
from qtool.quantization.formats import FLOAT, Format, Granularity
from qtool.quantization.pairs import largest_pair_sums
from qtool.quantization.plan import QuantizedWeights, WeightPlan
from qtool.signature import Array

# The bias and the sum of products each get a little under half of int32.
_HALF_ACCUMULATOR = 0.99 * 2**30
_LEAST_SCALE = 1e-20


def mapped_parameters(layer: Layer, layer_plan: WeightPlan) -> tuple[Array, Array | None]:
    """The float filters and bias that read and write the tensors as the output model holds them."""
    filters, bias = layer.filters(), layer.bias()
    groups = len(filters)
    if (source := layer_plan.input_map) is not None:
        if source.shift.any():
            bias = (0 if bias is None else bias) + response(filters, source.shift)
        filters = filters * source.scale.reshape(groups, 1, -1, 1)
    if (result := layer_plan.output_map) is not None:
        if bias is not None or result.shift.any():
            bias = result.apply(np.zeros(layer.outputs) if bias is None else bias)
        if (result.scale != 1).any():
            filters = filters / result.scale.reshape(groups, -1, 1, 1)
    return filters, bias


def response(filters: Array, inputs: Array) -> Array:
    """Each output's sum for inputs given by channel, or by channel and tap."""
    groups, _, channels, taps = filters.shape
    spread = np.broadcast_to(inputs.reshape(groups, channels, -1), (groups, channels, taps))
    flat = filters.reshape(groups, -1, channels * taps)
    sums: Array = flat @ spread.reshape(groups, -1, 1).astype(np.float32)
    return sums.ravel().astype(np.float64)


def weight_scales(
    filters: Array,
    stored: Format,
    input_format: Format = FLOAT,
    bias_in_steps: Array | None = None,
    largest_codes: Array | None = None,
) -> Array:
    """The finest steps at which no weight, no pair and no int32 accumulator leaves its range.

    `bias_in_steps` is the bias divided by the input's scale. `largest_codes` keeps a grid that
    the weights lie on, as far as those limits allow.
    """
    peaks = np.maximum(filters.max((2, 3)), -filters.min((2, 3))).ravel().astype(np.float64)
    scale = peaks / (
        stored.steps_each_way if largest_codes is None else np.maximum(largest_codes, 1)
    )
    if stored.pair_safe:
        pairs = largest_pair_sums(filters).ravel().astype(np.float64)
        scale = np.maximum(scale, pairs / stored.steps_each_way)
    depth = filters.shape[2] * filters.shape[3]
    largest_input = 0 if input_format.is_float else input_format.largest_factor
    if largest_input * stored.steps_each_way * depth > _HALF_ACCUMULATOR:
        # Rounding at most doubles a magnitude.
        largest_sums = 2 * largest_input * np.abs(filters).sum((2, 3)).ravel()
        scale = np.maximum(scale, largest_sums / _HALF_ACCUMULATOR)
    if bias_in_steps is not None:
        scale = np.maximum(scale, np.abs(bias_in_steps) / _HALF_ACCUMULATOR)
    scale = np.maximum(scale, _LEAST_SCALE)
    return np.asarray(
        scale.max() if stored.granularity is Granularity.TENSOR else scale, np.float32
    )


def round_to_nearest(filters: Array, scale: Array, stored: Format) -> QuantizedWeights:
    steps = filters / (scale.reshape(*filters.shape[:2], 1, 1) if scale.ndim else scale)
    codes = np.rint(steps, out=steps).clip(stored.least_code, stored.steps_each_way, out=steps)
    return QuantizedWeights(codes.astype(stored.dtype), scale)


def corrected_bias(
    filters: Array, bias: Array | None, weights: QuantizedWeights, mean: Array
) -> Array:
    """Takes away the constant part of the weights' error: its response to the input's mean."""
    error = weights.dequantized()
    error -= filters
    corrected: Array = (0 if bias is None else bias) - response(error, mean)
    return corrected
