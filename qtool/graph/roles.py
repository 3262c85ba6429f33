"""The operators that can work on quantized tensors between weighted layers, and how."""

from enum import Enum, auto

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, scalar


class Role(Enum):
    MOVE = auto()
    """Selects or rearranges elements, so its results keep its input's scale and zero point."""
    CLAMP = auto()
    """Relu or Clip with zero in its range, which a quantizer's own clamp can stand in for."""
    COMPUTE = auto()
    """Makes new values, so its result gets a range of its own."""


_RESHAPING = ("DepthToSpace", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_SELECTING = ("MaxPool", "Resize", "Slice", "Split")
_JOINING = ("Add", "Concat", "Mul")
_AVERAGING = ("AveragePool", "GlobalAveragePool")
_CURVES = ("HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid")
_ROLES = {
    **dict.fromkeys(_RESHAPING + _SELECTING, Role.MOVE),
    **dict.fromkeys(("Clip", "Relu"), Role.CLAMP),
    **dict.fromkeys(_JOINING + _AVERAGING + _CURVES, Role.COMPUTE),
}


def role_of(node: ir.Node) -> Role | None:
    role = None if node.domain else _ROLES.get(node.op_type)
    if role is None or any(map(is_constant, data_inputs(node))):
        return None
    if node.op_type == "Resize":
        extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return (
            role if attribute(node, "mode", "nearest") == "nearest" and not extrapolates else None
        )
    if node.op_type == "MaxPool" and len(node.outputs) > 1:
        return None
    if node.op_type == "AveragePool" and "dilations" in node.attributes:
        return None  # ONNX Runtime fuses it into an operator that refuses this attribute
    if role is Role.CLAMP:
        bounds = clamp_bounds(node)
        return role if bounds is not None and bounds[0] <= 0 < bounds[1] else None
    return role


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that carry activations, as opposed to shapes, axes and bounds."""
    inputs = node.inputs if node.op_type in _JOINING else node.inputs[:1]
    return [value for value in inputs if value is not None]


def keeps_axes(node: ir.Node) -> bool:
    return node.op_type not in _RESHAPING


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """A Relu's or Clip's bounds, unless they are computed."""
    if node.op_type == "Relu":
        return 0.0, float("inf")
    low, high = (
        default if (value := input_at(node, index)) is None else scalar(value)
        for index, default in ((1, float("-inf")), (2, float("inf")))
    )
    return None if low is None or high is None else (low, high)
