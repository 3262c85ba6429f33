"""Each matrix's formats and rescalings, with their predicted noise and their cost."""

from collections.abc import Iterator, Mapping

import numpy as np

from qtool.quantization.blocks.inputs import Inputs, inputs_of, lookup_effect, row_effects
from qtool.quantization.blocks.matrices import Matrix
from qtool.quantization.blocks.rounding import full_steps, in_blocks
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.quantization.formats import FLOAT, Format, LayerFormats
from qtool.quantization.plan import ChannelMap
from qtool.quantization.search.choices import Choice, Cost, Group, Reading
from qtool.quantization.targets import by_block
from qtool.signature import Array

_SAMPLED_ROWS = 256
# The powers of an input's size, and of its weights' inverse size, that its scale follows.
_STRENGTHS = ((0.0, 0.5), (0.25, 0.5), (0.25, 0.75), (0.5, 0.5))
_MOST_RESCALING = 32.0
# A block's largest input has about this share of the block's power, or its loudest channel's.
_PEAK_SHARE = 0.2
_CLIPPING_GAIN = 0.85  # of a searched range at 4 bits
_MAP_BYTES, _MAP_TIME = 200, 5e4  # of one Mul, whose time is that of so many 4-bit weights
_LAST_LAYER_GUESS = 10.0  # nothing averages its error away
_ACTIVATION_STEPS = 127


def block_group(
    context: PlanningContext,
    effects: Effects,
    group: list[Matrix],
    times: Mapping[Format, float],
    copies: Mapping[Matrix, int],
) -> Group:
    """`times` has the formats to choose among. `copies` says how many files hold a matrix."""
    inputs = inputs_of(context, effects, group)
    models = [_NoiseModel(effects, matrix, inputs) for matrix in group]
    readings = []
    for channel_map in (None, *_maps(context, group, models, inputs)):
        scale = np.ones(len(inputs.power), np.float32) if channel_map is None else channel_map.scale
        choices = [
            [
                model.choice(stored, time, scale, copies[model.matrix])
                for stored, time in times.items()
            ]
            for model in models
        ]
        cost = Cost() if channel_map is None else Cost(_MAP_TIME, _MAP_BYTES + 4 * len(scale))
        readings.append(Reading(choices, channel_map, cost=cost))
    return Group([matrix.main for matrix in group], readings)


def _maps(
    context: PlanningContext, group: list[Matrix], models: list["_NoiseModel"], inputs: Inputs
) -> Iterator[ChannelMap]:
    """Loud inputs get larger weights, whose errors then count less, and so do small weights."""
    if not (context.options.rescale and group[0].layers and context.input_of(group[0].layers[0])):
        return
    weights = sum(model.column_power() for model in models)
    weights = np.sqrt(weights + 1e-4 * np.mean(weights) + 1e-30)
    for of_inputs, of_weights in _STRENGTHS:
        sizes = np.sqrt(inputs.power if of_inputs >= 0.5 else inputs.left)
        scale = sizes**of_inputs / weights**of_weights
        yield ChannelMap.near((scale / np.median(scale)).clip(1 / _MOST_RESCALING, _MOST_RESCALING))


class _NoiseModel:
    def __init__(self, effects: Effects, matrix: Matrix, inputs: Inputs) -> None:
        self.matrix, self._inputs, width = matrix, inputs, len(inputs.power)
        of_rows, of_layers = (
            row_effects(effects, matrix),
            list(map(effects.of_layer, matrix.layers)),
        )
        if not matrix.layers:
            of_rows = np.full(len(of_rows), lookup_effect(effects, matrix) / (len(of_rows) * width))
        # Tokens that matter may be louder or quieter than the rest.
        met = np.mean([x.variance for x in of_layers] or [inputs.variance], 0)
        loudness = met.sum() / (inputs.variance.sum() + 1e-30)
        is_last = any(layer.output.is_graph_output() for layer in matrix.layers)
        guess = _LAST_LAYER_GUESS if is_last and not effects.is_measured else 1.0
        self._weight_effect = float(of_rows.sum()) * guess * loudness
        self._input_effects = sum((x.input.sum(0) for x in of_layers), np.zeros(width)) * guess
        self._input_power = met + np.maximum(inputs.power - inputs.variance, 0)
        # Rows are drawn as often as they matter.
        shares = np.cumsum(of_rows + 1e-30)
        places = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * shares[-1]
        self._rows = matrix.rows()[shares.searchsorted(places).clip(0, len(shares) - 1)]

    def column_power(self) -> Array:
        return np.asarray(np.square(self._rows).mean(0) * self._weight_effect)

    def choice(self, stored: Format, time: float, scale: Array, copies: int) -> Choice:
        size, layers = self.matrix.main.tensor.size, len(self.matrix.layers)
        if stored.is_float:
            cost = Cost(time * size * layers, 4 * size * copies, size * layers)
            return Choice(LayerFormats(), np.zeros(1), np.zeros(1), cost)
        steps = np.square(full_steps(in_blocks(self._rows * scale, stored.block), stored)).mean(0)
        exposure = in_blocks(self._inputs.left / np.square(scale), stored.block).sum(1)
        of_weights = self._weight_effect * float(steps @ exposure) / 12
        of_weights *= 1 if stored.symmetric else _CLIPPING_GAIN
        powers = in_blocks(self._input_power / np.square(scale), stored.block)
        peaks = _PEAK_SHARE * powers.sum(1) + (1 - _PEAK_SHARE) * powers.max(1)
        reach = in_blocks(self._input_effects * np.square(scale), stored.block).sum(1)
        of_inputs = float(peaks @ reach) / (12 * _ACTIVATION_STEPS**2)
        formats = LayerFormats(stored, by_block(stored.block) if layers else FLOAT)
        cost = Cost(time * size * layers, size * stored.bits_per_weight / 8 * copies)
        return Choice(formats, np.array([of_inputs]), np.array([of_weights]), cost)
