"""Channel maps for layers whose input no earlier layer can rescale."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from qtool.graph.layers import Layer
from qtool.graph.query import channel_vector, input_at, is_op, rank
from qtool.quantization.algorithms.equalisation import LEAST_GAIN_DB
from qtool.quantization.algorithms.noise import NoiseModel, Prediction, ReadingLayer, decibels
from qtool.quantization.algorithms.norms import Norm, apply_map, norm_before
from qtool.quantization.effects import Effects
from qtool.quantization.npu.context import NpuContext
from qtool.quantization.npu.grids import FORMATS, quantizer_of_constant, rounded
from qtool.quantization.npu.units import Unit, Units
from qtool.quantization.plan import ChannelMap, Plan
from qtool.signature import Array


def smooth(
    context: NpuContext,
    effects: Effects,
    plan: Plan,
    units: Units,
    widths: Mapping[Unit, int],
    worth: Callable[[ir.Value], float],
) -> None:
    """A normalisation absorbs a map where it can. Otherwise a Mul does, if its input still has 16
    bits, and if it saves more noise than a pass over that tensor is `worth`."""
    if not context.options.rescale:
        return
    sharing: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in context.layers:
        sharing[layer.input].append(layer)
    for value, layers in sharing.items():
        if not all(_can_map(context, plan, layers[0], layer) for layer in layers):
            continue
        held = widths[units.of_tensor[value]]
        bits = min(held, *(widths[units.of_node[layer.node]] for layer in layers))
        seen = [(context.input_of(x), effects.of_layer(x).input) for x in layers]
        readers = [ReadingLayer.of(layer, effects) for layer in layers]
        model = NoiseModel([(x, effect) for x, effect in seen if x], readers, FORMATS[bits])
        norm = norm_before(context, plan, layers)
        if norm and norm.skips == () and _is_layer_norm(norm, units):
            may_shift = all(layer.takes_correction for layer in layers)
            best = min(model.best(), model.best(shift=may_shift), key=lambda found: found.noise)
            apply_map(plan, layers, _kept_by_gain(best, norm), norm)
        elif held == 16:
            best = model.best()
            if (
                decibels(model.unchanged.noise) - decibels(best.noise + worth(value))
                > LEAST_GAIN_DB
            ):
                factors = _on_grid(1 / best.channel_map.scale, 16)
                apply_map(plan, layers, ChannelMap(1 / factors, 0 * factors), None)


def _can_map(context: NpuContext, plan: Plan, first: Layer, layer: Layer) -> bool:
    is_free = plan[layer].formats.is_static and plan[layer].input_map is None
    is_own = context.readers_of[layer.value] == 1 and context.trained_codes(layer) is None
    is_alike = (layer.inputs, layer.channel_axis) == (first.inputs, first.channel_axis)
    return is_free and is_own and is_alike and context.input_of(layer) is not None


def _is_layer_norm(norm: Norm, units: Units) -> bool:
    return is_op(norm.gain[0], "LayerNormalization") and norm.gain[0] in units.of_node


def _kept_by_gain(best: Prediction, norm: Norm) -> ChannelMap:
    """The gain has only 8 bits. The map takes up its rounding, so that the weights undo that."""
    wanted = best.channel_map
    gain = channel_vector(input_at(*norm.gain), len(wanted.scale), -1, rank(norm.tensors[-1]) or 1)
    assert gain is not None
    coded = _on_grid(gain / wanted.scale, 8)
    scale = np.divide(gain, coded, out=wanted.scale.astype(float), where=coded != 0)
    return ChannelMap(scale.astype(np.float32), wanted.shift)


def _on_grid(factors: Array, bits: int) -> Array:
    """As their own quantizer holds them. None that is not zero becomes zero, if that can be had."""
    quantizer = quantizer_of_constant(factors, bits)
    return rounded(np.sign(factors) * np.maximum(np.abs(factors), quantizer.scale), quantizer)
