"""What the search chooses among."""

from typing import Literal, NamedTuple

import numpy as np

from qtool.graph.layers import Layer, Weight
from qtool.quantization.algorithms.norms import Norm
from qtool.quantization.formats import LayerFormats
from qtool.quantization.plan import ChannelMap, Quantizer
from qtool.signature import Array


class Cost(NamedTuple):
    time: float = 0.0
    """In int8 multiply-accumulates."""
    bytes: float = 0.0
    float_macs: float = 0.0
    """Work that could have been done in integers."""

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*np.add(self, other).tolist())


class ResultChoice(NamedTuple):
    """How a layer whose integer form gives codes hands on its result."""

    kind: Literal["tensor", "channel", "float"] | None
    """None for a layer that has no such choice."""
    noise: Array | float = 0.0
    cost: Cost = Cost()
    channel_map: ChannelMap | None = None


class Choice(NamedTuple):
    """For one weight. Noise is the error power at each group of outputs, over their own."""

    formats: LayerFormats
    rounding_noise: Array
    weight_noise: Array
    cost: Cost = Cost()
    result: ResultChoice = ResultChoice(None)

    @property
    def noise(self) -> Array:
        total: Array = self.rounding_noise + self.weight_noise
        return total


class Reading(NamedTuple):
    """One way for a group of layers to read its input, and what each can do with that."""

    choices: list[list[Choice]]
    channel_map: ChannelMap | None = None
    row_quantizer: Quantizer | None = None
    cost: Cost = Cost()
    needs_float: bool = False
    """What makes the input must not round it."""


class Group(NamedTuple):
    """Layers that share an input or a weight, or one weight that belongs to no layer."""

    weights: list[Weight]
    readings: list[Reading]
    norm: Norm | None = None
    maker: Layer | None = None
    """The layer whose rounded result is the input. Its rounding is counted here."""
