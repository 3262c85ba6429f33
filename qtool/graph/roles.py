"""What the nodes between layers do to a quantized tensor, and to the range that it needs."""

import math

import onnx_ir as ir

from qtool.graph.operators import Role, operator_of
from qtool.graph.query import attribute, input_at, is_constant, is_op, scalar, sole_consumer

UNBOUNDED = (-math.inf, math.inf)

_GELU_REACH = 5.0  # below minus this, GELU is within 2e-6 of zero
_SIGMOID_REACH = 9.0  # beyond it, sigmoid is flat and SiLU zero, to well within one code


def role_of(node: ir.Node) -> Role | None:
    """None for a node that cannot work on codes."""
    operator = operator_of(node)
    role = operator.role
    if role is None or not operator.applies(node) or any(map(is_constant, data_inputs(node))):
        return None
    if role is Role.CLAMP:
        bounds = clamp_bounds(node)
        return role if bounds is not None and bounds[0] <= 0 < bounds[1] else None
    return role


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that carry activations, as opposed to shapes, axes and bounds."""
    inputs = node.inputs if operator_of(node).joins else node.inputs[:1]
    return [value for value in inputs if value is not None]


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """A Relu's or Clip's bounds, unless they are computed."""
    if node.op_type == "Relu":
        return 0.0, math.inf
    low, high = (
        default if (value := input_at(node, index)) is None else scalar(value)
        for index, default in ((1, -math.inf), (2, math.inf))
    )
    return None if low is None or high is None else (low, high)


def gate_bounds(gate: ir.Node) -> tuple[float, float]:
    """The interval outside which a Sigmoid, a HardSigmoid or a HardSwish's own gate is flat."""
    if gate.op_type != "HardSigmoid":
        reach = 3.0 if gate.op_type == "HardSwish" else _SIGMOID_REACH
        return -reach, reach
    slope, offset = attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)
    return (-offset / slope, (1 - offset) / slope) if slope > 0 else UNBOUNDED


def visible_bounds(value: ir.Value) -> tuple[float, float]:
    """The interval outside which a tensor's readers cannot tell values apart."""
    readers = list(value.consumers())
    if sole_consumer(value, "Gelu", "HardSwish"):
        return -_GELU_REACH if readers[0].op_type == "Gelu" else -3.0, math.inf
    gate = next((n for n in readers if is_op(n, "Sigmoid", "HardSigmoid", "HardSwish")), None)
    if gate is None or value.is_graph_output():
        return UNBOUNDED
    low, high = gate_bounds(gate)
    if not -math.inf < low <= 0 <= high < math.inf:
        return UNBOUNDED
    high = math.inf if gate.op_type == "HardSwish" else high
    product = sole_consumer(gate.outputs[0], "Mul")
    if product is not None and set(readers) == {gate, product}:
        return low, math.inf
    # A score that leaves the model keeps its small values: they may be ranked.
    return (low, high) if readers == [gate] and product is not None else UNBOUNDED
