"""The plan: every decision about one model, as plain data under the normalised graph's names."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qtool.graph.layers import Slot, Weight
from qtool.quantization.formats import LayerFormats, Treatment
from qtool.signature import Array

MAP_STEPS_PER_OCTAVE = 32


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
    def bits(self) -> int:
        return np.iinfo(self.dtype).bits

    @property
    def bounds(self) -> tuple[float, float]:
        limits = np.iinfo(self.dtype)
        return (limits.min - self.zero_point) * self.scale, (
            limits.max - self.zero_point
        ) * self.scale

    def clamps_to(self, low: float, high: float) -> bool:
        """Whether it does the work of such a Clip, to within a step."""
        least, most = self.bounds
        return least > low - self.scale and most < high + self.scale


@dataclass(frozen=True, eq=False)
class ChannelMap:
    """How the output model holds a tensor: `original = rescaled * scale + shift`, per channel."""

    scale: Array
    shift: Array

    @classmethod
    def identity(cls, channels: int) -> "ChannelMap":
        return cls(np.ones(channels, np.float32), np.zeros(channels, np.float32))

    @classmethod
    def near(cls, scale: Array, shift: Array | None = None) -> "ChannelMap":
        """Rounded to values that two bytes a channel can record in the model's metadata."""
        steps = np.ceil(np.log2(scale, dtype=np.float64) * MAP_STEPS_PER_OCTAVE - 1e-3)
        offsets = np.zeros(len(scale)) if shift is None else np.clip(shift, -65504, 65504)
        return cls(
            np.exp2(steps / MAP_STEPS_PER_OCTAVE).astype(np.float32),
            offsets.astype(np.float16).astype(np.float32),
        )

    def apply(self, original: Array) -> Array:
        """For values with channels on the last axis."""
        rescaled: Array = (original - self.shift) / self.scale
        return rescaled


@dataclass(frozen=True)
class QuantizedWeights:
    codes: Array
    """int8 filters with the axes (group, output, input, tap)."""
    scale: Array
    """float32: one for each output channel, or a scalar. For blocks, [output, block]."""
    zero_points: Array | None = None
    """Of blocks that are not symmetric."""

    def dequantized(self) -> Array:
        steps = self.scale.reshape(*self.codes.shape[:2], 1, 1) if self.scale.ndim else self.scale
        filters: Array = self.codes * steps
        return filters


@dataclass
class WeightPlan:
    """For one weight of a node and, in a layer, for the input that it multiplies."""

    op_type: str
    formats: LayerFormats
    reason: str
    weight_count: int
    macs: int = 0
    """For one sample; 0 when that is not known."""
    input_map: ChannelMap | None = None
    """For an embedding table, this scales its columns."""
    output_map: ChannelMap | None = None
    maps_own_input: bool = False
    """Nothing before the layer could absorb `input_map`, so operators in front of it apply it."""
    mapped: Quantizer | None = None
    """Of the result of those operators, on a target that rounds it."""
    rounds_result: bool = True
    """Where the target would have it do so."""
    input: Quantizer | None = None
    """With a range for each row, this rounds the rows once they are divided by their steps."""
    least_scale: float = 0.0
    """Of its weights, if the target has such a limit."""
    weights: QuantizedWeights | None = None
    bias: Array | None = None


@dataclass(frozen=True)
class NodeSummary:
    """A node's weights together, as reports and plan files list them."""

    name: str
    op_type: str
    treatment: Treatment
    reason: str
    weight_count: int
    macs: int


@dataclass(frozen=True)
class TensorPlan:
    quantizer: Quantizer
    is_result: bool = False
    """An int8 operator makes it, so it exists only in quantized form, for float readers too."""


@dataclass(frozen=True)
class ByteInput:
    """A float tensor that is a uint8 model input, scaled and perhaps rearranged."""

    source: str
    moves: tuple[str, ...]
    """The nodes that rearrange it, in order."""
    pad_codes: tuple[int, ...] = ()
    """Each channel's code for zero, where a padded Conv needs them and they differ."""


@dataclass(frozen=True)
class Gate:
    """A Sigmoid or its kin amid rescaled tensors. A Mul in front gives it the original values."""

    channel_map: ChannelMap
    axis: int
    restored: Quantizer | None = None
    """Of that Mul's result."""


class Prices(NamedTuple):
    """What as much time, size and integer work as the whole model has is worth, in noise."""

    time: float
    bytes: float
    float_macs: float


@dataclass
class Plan:
    weights: dict[Slot, WeightPlan] = field(default_factory=dict)
    """In the order of the nodes. Weighted operators that cannot be quantized are listed too."""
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
    operands: dict[Slot, Quantizer] = field(default_factory=dict)
    """For the NPU: how each node reads each float, constant or not, other than a layer's own."""
    gates: dict[str, Gate] = field(default_factory=dict)
    """By node."""
    output_noise: dict[Slot, float] = field(default_factory=dict)
    """What each weight's node alone is predicted to cost the output that it harms most."""
    prices: Prices | None = None
    """At which the search made its choices."""

    def __getitem__(self, weight: Weight) -> WeightPlan:
        return self.weights[weight.slot]

    def nodes(self) -> list[NodeSummary]:
        by_node: dict[str, list[WeightPlan]] = {}
        for slot, planned in self.weights.items():
            by_node.setdefault(slot.node, []).append(planned)
        summaries = []
        for name, plans in by_node.items():
            main = max(plans, key=lambda planned: planned.weight_count)
            count, macs = sum(p.weight_count for p in plans), sum(p.macs for p in plans)
            treatment = main.formats.treatment
            summaries.append(NodeSummary(name, main.op_type, treatment, main.reason, count, macs))
        return summaries

    def drop_weights(self) -> None:
        """Once they are written out. The decisions stay."""
        for planned in self.weights.values():
            planned.weights = None
