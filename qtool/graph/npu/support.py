"""Whether the NPU can run a node at all, and which of the node's inputs it reads as codes."""

import onnx_ir as ir

from qtool.graph.edit import bodies_of
from qtool.graph.npu.rules import NpuRule
from qtool.graph.operators import operator_of
from qtool.graph.query import is_constant, is_op, is_static, size_of

_T = ir.DataType
_FLOATS = (_T.FLOAT, _T.FLOAT16)
_INTEGERS = (_T.BOOL, _T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.UINT16, _T.UINT32)


def why_not_on_npu(node: ir.Node) -> str:
    """Nothing, if it can run there. The model's shapes must have been inferred."""
    rule = operator_of(node).npu
    if bodies_of(node):
        return "the NPU has no branches and no loops"
    if rule is None:
        return f"the NPU is not known to run {node.op_type}"
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
    if not all(map(is_static, values)):
        return "its shapes are not fixed"
    if any(map(is_empty, (*operands_of(node).values(), *node.outputs))):
        return "the NPU has no empty tensors"
    if lacking := next((v.dtype for v in values if v.dtype not in (*_FLOATS, *_INTEGERS)), None):
        return f"the NPU has no {lacking.name.lower()} type"
    if max(len(value.shape or ()) for value in values) > rule.most_axes:
        return f"the NPU takes at most {rule.most_axes} axes here"
    source = node.inputs[0] and node.inputs[0].dtype
    is_lacking = not rule.takes_integers or (is_op(node, "Transpose") and source == _T.INT64)
    if source in _INTEGERS and is_lacking:
        return f"the NPU has no {node.op_type} of such integers"
    if not all(map(is_constant, _settings(node, rule))):
        return "the NPU needs its sizes and settings to be constants"
    return rule.objection(node)


def is_empty(value: ir.Value | None) -> bool:
    return value is not None and is_static(value) and not size_of(value)


def operands_of(node: ir.Node) -> dict[int, ir.Value]:
    """By position: the float inputs that become codes."""
    rule = operator_of(node).npu
    inputs = enumerate(node.inputs[: rule.operands] if rule else ())
    return {index: value for index, value in inputs if value and value.dtype in _FLOATS}


def results_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.name and value.dtype in _FLOATS]


def keeps_codes(node: ir.Node) -> bool:
    """Whether its results have the scale and zero point of another computed tensor."""
    rule = operator_of(node).npu
    return rule is not None and rule.keeps_codes(node) and not is_constant(node.inputs[0])


def _settings(node: ir.Node, rule: NpuRule) -> list[ir.Value]:
    is_fed = rule.operands is None or node.op_type.startswith("Gather") or not rule.bits
    return [] if is_fed else [value for value in node.inputs[rule.operands :] if value]
