"""Small questions about nodes and values, for pattern matching."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.derived import stored_bytes
from qtool.signature import Array

_FREE_GROWTH_BYTES = 4096


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is one of these standard operators, and not a custom one of the same name."""
    return node is not None and node.domain == "" and node.op_type in op_types


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator's schema requires."""
    value = input_at(node, index)
    if value is None:
        raise ValueError(f"{node.op_type} node {node.name!r} lacks input {index}")
    return value


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    """The operand of a binary operator that is not `value`."""
    return operand(node, node.inputs[0] is value)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def constant(value: ir.Value | None) -> Array | None:
    """An initializer's read-only data. This may copy, so ask `is_constant` when that is enough."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes this value, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only reader of a value that is no graph output, if it is one of these operators."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = uses[0].node
    maker = value.producer()
    same_graph = maker is None or maker.graph is node.graph
    return node if same_graph and (not op_types or is_op(node, *op_types)) else None


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def is_static(value: ir.Value | None) -> bool:
    """Whether all of its sizes are known."""
    shape = None if value is None else value.shape
    return shape is not None and all(isinstance(size, int) and size >= 0 for size in shape)


def sizes_of(value: ir.Value | None) -> tuple[int, ...]:
    """Of a value that `is_static`."""
    assert value is not None
    assert value.shape is not None
    return value.shape.numpy()


def size_of(value: ir.Value) -> int:
    return math.prod(sizes_of(value))


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(tensor.numpy().item())


def weight_of(node: ir.Node, index: int) -> ir.TensorProtocol | None:
    """A node's input, if it is a float32 constant with two or more axes and some elements.

    One that the model expands from a few numbers is no weight: its codes would enlarge the file.
    """
    value = input_at(node, index)
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT:
        return None
    is_worth_coding = 0 < tensor.size <= stored_bytes(tensor) + _FREE_GROWTH_BYTES
    return tensor if len(tensor.shape) >= 2 and is_worth_coding else None


def channel_vector(value: ir.Value | None, channels: int, axis: int, rank: int) -> Array | None:
    """A float constant's value for each channel, if it varies along the negative `axis` alone
    and does not enlarge a tensor of this rank that it is broadcast against."""
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) > rank:
        return None
    shape = tensor.shape.numpy()
    if tensor.size != 1 and not (len(shape) >= -axis and shape[axis] == tensor.size == channels):
        return None
    return np.broadcast_to(tensor.numpy().ravel(), channels).astype(np.float64)


def weight_bytes(model: ir.Model) -> int:
    values = model.graph.initializers.values()
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)
