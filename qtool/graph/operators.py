"""What qtool knows of each operator, in one table. An operator with no row is left as it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import onnx_ir as ir

from qtool.graph.npu.rules import NPU_RULES, NpuRule
from qtool.graph.query import attribute

Sizes = Sequence[int]


class Role(Enum):
    """How 8-bit codes pass through an operator between two layers."""

    MOVE = auto()
    """Selects or rearranges elements, so its results keep its input's scale and zero point."""
    CLAMP = auto()
    """Relu or Clip with zero in its range, which a quantizer's own clamp can stand in for."""
    COMPUTE = auto()
    """Makes new values, so its result gets a range of its own."""


class Channels(Enum):
    """Where an operator's result keeps its channels."""

    FIRST = auto()
    LAST = auto()
    KEPT = auto()
    """Where its input does."""


@dataclass(frozen=True, kw_only=True)
class Operator:
    weights: Mapping[int, str] = field(default_factory=dict)
    """By input: a letter for each axis. `o` runs along outputs, `i` along inputs and `t` along a
    kernel's taps. A letter before `*` repeats as often as the rank needs."""
    transposed_by: str | None = None
    """The attribute that reverses those axes."""
    is_layer: bool = False
    """It multiplies input 0 by its weights, so it may run in integers. Other operators' weights
    are only stored in fewer bits."""
    bias: int | None = None
    """The input that holds a layer's bias. With None, an Add after it does."""
    scatters: bool = False
    """Each result sees only some of the taps, so no one bias can correct the weights' error."""
    requantizes: bool = False
    """Its integer form gives codes and not floats, so its result needs a range."""
    looks_up: bool = False
    """It picks rows of its weights, and so can pick their codes before they are scaled."""
    macs: Callable[[ir.Node, Sizes, Sizes, Sizes], int] | None = None
    """The work of one call, from the shapes of its two factors and its result."""
    second_factor: int = 1
    is_integer: bool = False
    """It is a quantized operator already."""

    role: Role | None = None
    joins: bool = False
    """All of its inputs carry activations, and not the first alone."""
    applies: Callable[[ir.Node], bool] = lambda node: True
    """Whether `weights` and `role` hold for a node with these attributes."""
    rearranges: bool = False
    """Its result holds its first input's values, along other axes."""
    pools: bool = False
    """It joins neighbouring positions within each channel."""
    keeps_interval: bool = False
    """Its result lies between the extremes of its first input."""
    channels: Channels | None = None
    npu: NpuRule | None = None


def _window_macs(node: ir.Node, first: Sizes, second: Sizes, result: Sizes) -> int:
    return math.prod(first if operator_of(node).scatters else result) * math.prod(second[1:])


def _matrix_macs(node: ir.Node, first: Sizes, second: Sizes, result: Sizes) -> int:
    return math.prod(result) * int(first[0] if attribute(node, "transA", 0) else first[-1])


def _recurrent_macs(node: ir.Node, first: Sizes, second: Sizes, result: Sizes) -> int:
    directions, gates, width = second
    hidden: int = attribute(node, "hidden_size", 0)
    return math.prod(first[:-1]) * directions * gates * (width + hidden)


def _picks_rows(node: ir.Node) -> bool:
    table = node.inputs[0]
    rank = 0 if table is None or table.shape is None else len(table.shape)
    return rank >= 2 and attribute(node, "axis", 0) in (0, -rank)


def _picks_nearest(node: ir.Node) -> bool:
    extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(node, "mode", "nearest") == "nearest" and not extrapolates


def _averages_like_its_fusion(node: ir.Node) -> bool:
    """ONNX Runtime's integer form refuses dilations, and counts what overhangs the padding."""
    counts_overhang = attribute(node, "ceil_mode", 0) and attribute(node, "count_include_pad", 0)
    return "dilations" not in node.attributes and not counts_overhang


def _stored(*inputs: int, axes: str = "o*i") -> Operator:
    return Operator(weights=dict.fromkeys(inputs, axes))


_WINDOWS = Operator(macs=_window_macs, channels=Channels.FIRST)
_MATRICES = Operator(macs=_matrix_macs, channels=Channels.LAST)
_RECURRENT = replace(_stored(1, 2), macs=_recurrent_macs, channels=Channels.LAST)
_PICKING = Operator(keeps_interval=True)
_REARRANGING = Operator(role=Role.MOVE, rearranges=True, keeps_interval=True)
_POOLING = Operator(pools=True, keeps_interval=True, channels=Channels.KEPT)
_ELEMENTWISE = Operator(channels=Channels.KEPT)

OPERATORS: dict[str, Operator] = {
    # Layers.
    "Conv": replace(_WINDOWS, weights={1: "oit*"}, is_layer=True, bias=2, requantizes=True),
    "ConvTranspose": replace(_WINDOWS, weights={1: "iot*"}, is_layer=True, bias=2, scatters=True),
    "Gemm": replace(_MATRICES, weights={1: "io"}, transposed_by="transB", is_layer=True, bias=2),
    "MatMul": replace(_MATRICES, weights={1: "o*io"}, is_layer=True),
    # Operators whose weights are only stored in fewer bits.
    "Gather": replace(_PICKING, weights={0: "o*i"}, looks_up=True, applies=_picks_rows),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _RECURRENT),
    "DeformConv": _stored(1, axes="oit*"),
    "Einsum": _stored(0, 1, 2),
    "com.microsoft:Attention": _stored(1, axes="io"),
    "com.microsoft:AttnLSTM": _stored(1, 2, 8, 9, 13),
    "com.microsoft:DecoderAttention": _stored(2, 3, axes="io"),
    "com.microsoft:DecoderMaskedSelfAttention": _stored(1, axes="io"),
    "com.microsoft:EmbedLayerNormalization": _stored(2),
    "com.microsoft:LongformerAttention": _stored(1, 4, axes="io"),
    "com.microsoft:MoE": _stored(2, 4, 6),
    "com.microsoft:NhwcConv": _stored(1, axes="oit*"),
    "com.microsoft:NhwcFusedConv": _stored(1, axes="oit*"),
    "com.microsoft:PackedAttention": _stored(1, axes="io"),
    # Operators that can stay in 8 bits between layers.
    **dict.fromkeys(("DepthToSpace", "Flatten", "Reshape"), _REARRANGING),
    **dict.fromkeys(("Squeeze", "Transpose", "Unsqueeze"), _REARRANGING),
    **dict.fromkeys(("Slice", "Split"), replace(_PICKING, role=Role.MOVE, channels=Channels.KEPT)),
    "Resize": replace(_PICKING, role=Role.MOVE, applies=_picks_nearest, channels=Channels.KEPT),
    "MaxPool": replace(_POOLING, role=Role.MOVE, applies=lambda node: len(node.outputs) == 1),
    "AveragePool": replace(_POOLING, role=Role.COMPUTE, applies=_averages_like_its_fusion),
    "GlobalAveragePool": replace(_POOLING, role=Role.COMPUTE),
    **dict.fromkeys(("Clip", "Relu"), replace(_ELEMENTWISE, role=Role.CLAMP)),
    **dict.fromkeys(("Add", "Mul"), replace(_ELEMENTWISE, role=Role.COMPUTE, joins=True)),
    "Concat": Operator(role=Role.COMPUTE, joins=True),
    **dict.fromkeys(("HardSigmoid", "HardSwish"), replace(_ELEMENTWISE, role=Role.COMPUTE)),
    **dict.fromkeys(("LeakyRelu", "Sigmoid"), replace(_ELEMENTWISE, role=Role.COMPUTE)),
    # Operators that stay float, and that ranges and channels are traced through.
    "GlobalMaxPool": _POOLING,
    "SpaceToDepth": replace(_REARRANGING, role=None),
    **dict.fromkeys(("Cast", "Identity"), replace(_REARRANGING, role=None, channels=Channels.KEPT)),
    **dict.fromkeys(("Compress", "GatherElements", "GatherND", "TopK", "Expand", "Tile"), _PICKING),
    **dict.fromkeys(("GridSample", "Pad", "ReduceMax", "ReduceMean", "RoiAlign"), _PICKING),
    **dict.fromkeys(("Div", "Dropout", "Gelu", "Sub", "Tanh", "Where"), _ELEMENTWISE),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _ELEMENTWISE),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), replace(_WINDOWS, macs=None)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), replace(_MATRICES, macs=None)),
    # Operators of models that are quantized already.
    "ConvInteger": replace(_WINDOWS, is_integer=True),
    "MatMulInteger": replace(_MATRICES, is_integer=True),
    "QLinearConv": replace(_WINDOWS, is_integer=True, second_factor=3),
    "QLinearMatMul": replace(_MATRICES, is_integer=True, second_factor=3),
    **dict.fromkeys(
        (
            "com.microsoft:DynamicQuantizeLSTM",
            "com.microsoft:DynamicQuantizeMatMul",
            "com.microsoft:MatMulIntegerToFloat",
            "com.microsoft:QAttention",
            "com.microsoft:QGemm",
        ),
        Operator(is_integer=True),
    ),
}
_UNKNOWN = Operator()
OPERATORS |= {op: replace(OPERATORS.get(op, _UNKNOWN), npu=x) for op, x in NPU_RULES.items()}


def operator_of(node: ir.Node | None) -> Operator:
    if node is None:
        return _UNKNOWN
    return OPERATORS.get(f"{node.domain}:{node.op_type}".removeprefix(":"), _UNKNOWN)


def op_types(test: Callable[[Operator], object]) -> tuple[str, ...]:
    """The operators whose rows pass a test, without their domains."""
    return tuple(name.rpartition(":")[2] for name, row in OPERATORS.items() if test(row))


LAYER_OPS = op_types(lambda row: row.is_layer)
COUNTED_OPS = op_types(lambda row: row.macs)
INTEGER_OPS = op_types(lambda row: row.is_integer)
INTERVAL_KEEPING_OPS = op_types(lambda row: row.keeps_interval)
