"""The plan: every decision about one model, as plain data under the normalised graph's names."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from qtool.signature import Array

MAP_STEPS_PER_OCTAVE = 32


class Treatment(StrEnum):
    """From the fastest to the safest."""

    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight_only"
    FLOAT = "float"

    @property
    def is_integer(self) -> bool:
        return self in (Treatment.STATIC, Treatment.DYNAMIC)


@dataclass(frozen=True)
class Quantizer:
    """An activation's quantization: `real = (code - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: str

    def retyped(self, dtype: str) -> "Quantizer":
        """The same grid of real values, in the codes of another 8-bit type."""
        offset = int(np.iinfo(dtype).min) - int(np.iinfo(self.dtype).min)
        return Quantizer(self.scale, self.zero_point + offset, dtype)

    @property
    def bounds(self) -> tuple[float, float]:
        limits = np.iinfo(self.dtype)
        return (limits.min - self.zero_point) * self.scale, (
            limits.max - self.zero_point
        ) * self.scale


@dataclass(frozen=True, eq=False)
class ChannelMap:
    """How the output model holds a tensor: `original = held * scale + shift`, per channel."""

    scale: Array
    shift: Array

    @classmethod
    def identity(cls, channels: int) -> "ChannelMap":
        return cls(np.ones(channels, np.float32), np.zeros(channels, np.float32))

    @classmethod
    def near(cls, scale: Array, shift: Array | None = None) -> "ChannelMap":
        """Rounded to values that two bytes a channel can record in the model's metadata."""
        steps = np.ceil(np.log2(scale) * MAP_STEPS_PER_OCTAVE - 1e-3)
        offsets = np.zeros(len(scale)) if shift is None else np.clip(shift, -65504, 65504)
        return cls(
            np.exp2(steps / MAP_STEPS_PER_OCTAVE).astype(np.float32),
            offsets.astype(np.float16).astype(np.float32),
        )

    def hold(self, original: Array) -> Array:
        """For values with channels on the last axis."""
        held: Array = (original - self.shift) / self.scale
        return held


@dataclass(frozen=True)
class Weights:
    codes: Array
    """int8 filters with the axes (group, output, input, tap)."""
    scale: Array
    """float32: one for each output channel, or a scalar."""

    def dequantized(self) -> Array:
        steps = self.scale.reshape(*self.codes.shape[:2], 1, 1) if self.scale.ndim else self.scale
        filters: Array = self.codes * steps
        return filters


@dataclass
class LayerPlan:
    name: str
    op_type: str
    treatment: Treatment
    reason: str
    weight_count: int
    macs: int = 0
    """For one sample; 0 when that is not known."""
    input_map: ChannelMap | None = None
    output_map: ChannelMap | None = None
    maps_own_input: bool = False
    """Nothing before the layer could absorb `input_map`, so operators in front of it apply it."""
    row_zero_point: int | None = None
    """Of a dynamic layer that finds a range for each row. Without it, one range spans the call."""
    input: Quantizer | None = None
    weights: Weights | None = None
    bias: Array | None = None


@dataclass(frozen=True)
class TensorPlan:
    quantizer: Quantizer
    is_result: bool = False
    """An int8 operator makes it, so it exists only in quantized form, for float readers too."""


@dataclass(frozen=True)
class TablePlan:
    """An embedding table with a scale for each row. A tied one shares a layer's weights."""

    weights: Weights
    column_map: ChannelMap | None = None


@dataclass(frozen=True)
class ByteInput:
    """A float tensor that is a uint8 model input, scaled and perhaps rearranged."""

    source: str
    moves: tuple[str, ...]
    """The nodes that rearrange it, in order."""
    pad_codes: tuple[int, ...] = ()
    """Each channel's code for zero, where a padded Conv needs them and they differ."""


@dataclass
class Plan:
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    """By node name: layers, embedding lookups, and weighted operators that cannot be quantized."""
    tables: dict[str, TablePlan] = field(default_factory=dict)
    """By the name of the Gather node."""
    tensors: dict[str, TensorPlan] = field(default_factory=dict)
    int8_nodes: set[str] = field(default_factory=set)
    """The nodes between layers that read quantized tensors."""
    maps: dict[str, ChannelMap] = field(default_factory=dict)
    """Tensors that the output model holds rescaled."""
    restored: set[str] = field(default_factory=set)
    """Those of `maps` whose float readers get the original back after dequantization."""
    constants: dict[tuple[str, int], Array] = field(default_factory=dict)
    """New constant inputs of nodes that absorb a map, by node name and input position."""
    byte_inputs: dict[str, ByteInput] = field(default_factory=dict)
    """By the name of the layer that reads one."""
    inputs: dict[str, Quantizer] = field(default_factory=dict)
    outputs: dict[str, Quantizer] = field(default_factory=dict)
    """With `inputs`: the quantized interface, if one was asked for."""

    def drop_weights(self) -> None:
        """Once they are written out. The decisions stay."""
        self.tables.clear()
        for layer in self.layers.values():
            layer.weights = None
