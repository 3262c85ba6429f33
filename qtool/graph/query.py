"""Small questions about nodes and values, for pattern matching."""

from typing import Any

import onnx_ir as ir

from qtool.signature import Array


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
