"""Lowering a run of nodes for concrete shapes. Shape arithmetic and fixed masks fold away here."""

from collections.abc import Iterable

import numpy as np

from qtool.engine.graph import Graph, Node
from qtool.engine.ops import (  # noqa: F401
    blocks,
    cached,
    codes,
    copies,
    float_layers,
    glue,
    low_bits,
    pooling,
    products,
    transformer,
    views,
)
from qtool.engine.ops.registry import OPERATORS
from qtool.engine.steps import Builder
from qtool.engine.view import Value


def can_lower(graph: Graph, node: Node) -> bool:
    operator = OPERATORS.get(node.op)
    return operator is not None and (operator.accepts is None or operator.accepts(graph, node))


def must_be_known(node: Node) -> list[str]:
    return [name for index in OPERATORS[node.op].known if (name := node.input(index))]


def lower_nodes(builder: Builder, nodes: Iterable[Node], values: dict[str, Value]) -> None:
    """Add every node's results to `values`."""
    with np.errstate(all="ignore"):
        for node in nodes:
            builder.node_name = node.name
            operands = [values[name] if name else None for name in node.inputs]
            results = OPERATORS[node.op].lower(builder, node, *operands)
            if isinstance(results, list):
                values.update(zip(node.outputs, results, strict=False))
            else:
                values[node.outputs[0]] = results
