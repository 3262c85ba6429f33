"""The NPU's column of the operator table. An operator with no entry falls back to the CPU.

The entries hold for onnxruntime-qnn 2.7 on Qualcomm's simulator, and tests/npu checks them there.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    is_constant,
    is_op,
    is_static,
    rank,
    size_of,
    sizes_of,
)

MOST_AXES = 5
LEAST_MULTIPLIER = 2.0**-24
"""Of a layer's input step times a weight's step, over its result's. Below it, results are wrong."""
LARGEST_FLOAT = float(np.finfo(np.float16).max)
_EINSUMS = ("bhid,bhjd->bhij", "bhij,bhjd->bhid", "bij,bjk->bik", "ij,jk->ik")


@dataclass(frozen=True, kw_only=True)
class NpuRule:
    bits: tuple[int, ...] = (8, 16)
    """The widths of codes on which it is right. It runs in float16 too."""
    takes_integers: bool = False
    """It also works on plain integers and booleans."""
    operands: int | None = 1
    """How many of the first inputs are quantized, if they are floats. None stands for all."""
    keeps_codes: Callable[[ir.Node], bool] = lambda node: False
    """Whether its results must have its input's scale and zero point."""
    fixed_range: tuple[float, float] | None = None
    """Of its result. The codes stop one step short of the upper end."""
    fixed_at: tuple[int, ...] = (8, 16)
    """The widths at which that range is fixed."""
    narrow: int | None = None
    """The input that has 8 bits, whatever the others have."""
    bias: int | None = None
    """The input that is held in int32."""
    most_axes: int = MOST_AXES
    objection: Callable[[ir.Node], str] = lambda node: ""
    """Why a node with these attributes cannot run there."""


def crashes_at_16_bits(node: ir.Node) -> bool:
    """Qualcomm's compiler does, on a wide depthwise Conv of one tap with a scale for each."""
    if not is_op(node, "Conv") or set(attribute(node, "strides", ())) - {1}:
        return False
    groups, weights = attribute(node, "group", 1), node.inputs[1]
    return bool(groups > 256 and weights and is_static(weights) and size_of(weights) == groups)


def is_averaged_rightly(pool: ir.Node) -> bool:
    """Many other kinds of padding give wrong edges, or crash Qualcomm's compiler."""
    kernel, strides, pads = (
        set(attribute(pool, x, ())) for x in ("kernel_shape", "strides", "pads")
    )
    is_usual = kernel == {3} and pads == {1} and strides in (set(), {1}, {2})
    is_stated = attribute(pool, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    is_plain = is_stated and _is_undilated(pool) and not attribute(pool, "ceil_mode", 0)
    return is_plain and (is_usual or pads <= {0})


def is_resized_rightly(node: ir.Node) -> bool:
    """Whether its factors, if they matter, are the ratios of its sizes."""
    factors, mode = constant(input_at(node, 2)), attribute(node, "coordinate_transformation_mode")
    if factors is None or factors.size != rank(node.inputs[0]) or mode == "align_corners":
        return True
    return not is_static(node.inputs[0]) or np.allclose(
        sizes_of(node.inputs[0]) * factors, sizes_of(node.outputs[0]), 0, 1e-2
    )


def _unless(reason: str, holds: Callable[[ir.Node], object]) -> Callable[[ir.Node], str]:
    return lambda node: "" if holds(node) else reason


def _is_stored(value: ir.Value | None) -> bool:
    maker = None if value is None else value.producer()
    return is_constant(maker.inputs[0] if maker and maker.op_type == "DequantizeLinear" else value)


def _is_undilated(node: ir.Node) -> bool:
    return set(attribute(node, "dilations", ())) <= {1}


def _over_last_axis(node: ir.Node) -> bool:
    is_last = attribute(node, "axis", -1) in (-1, (rank(node.inputs[0]) or 0) - 1)
    return is_last and len(node.outputs) == 1 and all(map(_is_stored, node.inputs[1:]))


def _is_plain_gemm(node: ir.Node) -> bool:
    return bool(attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1)


def _has_float_exponent(node: ir.Node) -> bool:
    exponent = constant(node.inputs[1])
    return exponent is not None and exponent.dtype.kind == "f"


def _pads_with_zero(node: ir.Node) -> bool:
    value = input_at(node, 2)
    return value is None or (is_constant(value) and not np.any(constant(value)))


def _to_resize(node: ir.Node) -> str:
    places = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if not is_resized_rightly(node):
        return "the NPU resizes wrongly by factors that give no whole number of pixels"
    if (mode := attribute(node, "mode", "nearest")) != "nearest":
        is_known = places in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
        is_known &= not attribute(node, "antialias", 0) and (mode, places) != (
            "cubic",
            "align_corners",
        )
        return "" if is_known else "the NPU has no such way to interpolate"
    if (places, attribute(node, "nearest_mode")) == ("asymmetric", "floor"):
        return ""
    return "the NPU picks the right pixels only with the modes asymmetric and floor"


def _to_conv_transpose(node: ir.Node) -> str:
    if any(attribute(node, "output_padding", ())):
        return "the NPU may compute output_padding wrongly"
    return "" if _is_undilated(node) else "the NPU's ConvTranspose has no dilation"


def _to_cast(node: ir.Node) -> str:
    source, result = (value.dtype if value else None for value in (node.inputs[0], node.outputs[0]))
    is_lacking = result == ir.DataType.INT64 and source != ir.DataType.INT32
    return "the NPU casts only int32 to int64" if is_lacking else ""


_PLAIN = NpuRule()
_CURVE = NpuRule(most_axes=4)
_JOINING = NpuRule(operands=None, takes_integers=True)
_MOVING = NpuRule(keeps_codes=lambda node: True, takes_integers=True)
_PICKING = replace(_MOVING, takes_integers=False)
_PRODUCT = NpuRule(operands=None, narrow=1, bias=2)
_NORM = replace(_PRODUCT, most_axes=4)
_LAST_AXIS = _unless("the NPU normalises only the last axis, with constants", _over_last_axis)

NPU_RULES: dict[str, NpuRule] = {
    "Conv": _PRODUCT,
    "ConvTranspose": replace(_PRODUCT, objection=_to_conv_transpose),
    "Gemm": replace(_PRODUCT, objection=_unless("its alpha or beta is not 1", _is_plain_gemm)),
    "MatMul": _PRODUCT,
    "Einsum": replace(
        _PRODUCT,
        objection=_unless(
            "the NPU knows only a few equations", lambda n: attribute(n, "equation") in _EINSUMS
        ),
    ),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization"), replace(_NORM, objection=_LAST_AXIS)
    ),
    "InstanceNormalization": replace(_NORM, narrow=None),
    "BatchNormalization": replace(_NORM, bits=()),
    **dict.fromkeys(("GRU", "LSTM"), NpuRule(bits=())),
    **dict.fromkeys(("Add", "Concat", "Div", "Max", "Min", "Mul", "Sub", "Where"), _JOINING),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _JOINING),
    **dict.fromkeys(("And", "Mod", "Not", "Or", "Xor"), replace(_JOINING, bits=())),
    **dict.fromkeys(("GridSample", "Mean", "Sum"), NpuRule(operands=None)),
    "PRelu": replace(_CURVE, operands=None, bits=(8,)),
    "Pow": NpuRule(objection=_unless("its exponent is no float constant", _has_float_exponent)),
    **dict.fromkeys(("Clip", "Exp", "Relu"), _PLAIN),
    **dict.fromkeys(("Abs", "Atan", "Ceil", "Cos", "Floor", "Neg", "Round", "Sign", "Sin"), _CURVE),
    **dict.fromkeys(("Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish"), _CURVE),
    **dict.fromkeys(("Reciprocal", "Selu", "Softplus", "Sqrt", "com.microsoft:Gelu"), _CURVE),
    **dict.fromkeys(("LRN", "Log"), replace(_CURVE, bits=(8,))),
    "Tan": replace(_CURVE, bits=(16,)),
    "CumSum": NpuRule(bits=(16,), takes_integers=True),
    **dict.fromkeys(("Sigmoid", "Softmax"), NpuRule(fixed_range=(0, 1))),
    "HardSigmoid": replace(_CURVE, fixed_range=(0, 1), fixed_at=(16,)),
    "Tanh": replace(_CURVE, fixed_range=(-1, 1)),
    **dict.fromkeys(("ArgMax", "ArgMin", "LogSoftmax", "LpNormalization", "ReduceL2"), _CURVE),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _PLAIN),
    "ReduceSum": NpuRule(takes_integers=True),
    "AveragePool": NpuRule(
        objection=_unless("the NPU may average wrongly at padded edges", is_averaged_rightly)
    ),
    "Cast": NpuRule(takes_integers=True, objection=_to_cast),
    "IsNaN": NpuRule(bits=()),
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"), _MOVING),
    **dict.fromkeys(("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"), _MOVING),
    **dict.fromkeys(("DepthToSpace", "GatherElements", "GatherND", "SpaceToDepth"), _PICKING),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK"), _PICKING),
    "MaxPool": replace(
        _PICKING,
        most_axes=4,
        objection=_unless(
            "the NPU's MaxPool has no dilation and gives no indices",
            lambda node: _is_undilated(node) and len(node.outputs) == 1,
        ),
    ),
    "Pad": NpuRule(
        keeps_codes=_pads_with_zero,
        objection=_unless("the NPU cannot wrap", lambda node: attribute(node, "mode") != "wrap"),
    ),
    "Resize": replace(_PICKING, objection=_to_resize),
}
