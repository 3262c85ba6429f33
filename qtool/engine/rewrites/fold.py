"""Doing at load time what does not depend on the inputs, and doing nothing twice."""

from collections.abc import Container, Hashable

import numpy as np

from qtool.engine.graph import Graph
from qtool.engine.lower import can_lower, lower_nodes
from qtool.engine.ops.products import PRODUCTS
from qtool.engine.steps import Builder
from qtool.engine.view import Value
from qtool.graph.limits import FoldingBudget
from qtool.kernels import Backend

_COMPARED_ELEMENTS = 8


def fold_constants(graph: Graph, backend: Backend, own: Container[str] = ()) -> None:
    """Of the engine's own operators, only those in `own` are folded."""
    graph.tidy()
    builder, constants = Builder(backend, graph.opset), graph.constants
    budget = FoldingBudget(constants.values())
    for node in graph.nodes:
        if not all(name in constants for name in node.inputs if name):
            continue
        if (node.is_own and node.op not in own) or not can_lower(graph, node):
            continue
        values: dict[str, Value] = {name: graph.array(name) for name in node.reads}
        try:
            lower_nodes(builder, [node], values)
        except (IndexError, ValueError):
            continue  # it fails again if it is ever run, when `blame` has inputs to judge by
        for name in node.outputs:
            if isinstance(result := values.get(name), np.ndarray | np.generic):
                budget.spend(result.nbytes if result.base is None else 0)
                graph.set_constant(name, np.asarray(result))
    graph.tidy()


def merge_duplicates(graph: Graph) -> None:
    """Exporters repeat shape arithmetic, and quantizers repeat Q and DQ for each reader."""
    first: dict[Hashable, str] = {}
    identities: dict[str, Hashable] = {}

    def identity(name: str) -> Hashable:
        if name not in identities:
            shape = graph.shape(name)
            small = shape is not None and len(shape) < 2 and sum(shape) <= _COMPARED_ELEMENTS
            value = graph.array(name) if small else None
            identities[name] = name if value is None else (value.dtype, shape, value.tobytes())
        return identities[name]

    for node in list(graph.nodes):
        if node.op == "Identity":
            graph.alias(node.output, node.inputs[0])
        elif len(node.outputs) == 1 and node.op not in PRODUCTS and can_lower(graph, node):
            if any(isinstance(value, np.ndarray) for value in node.attrs.values()):
                continue
            inputs = [identity(graph.resolve(name)) for name in node.inputs]
            attrs = [(k, tuple(v) if type(v) is list else v) for k, v in node.attrs.items()]
            key = (node.op, *inputs, *(pair for pair in attrs if pair[0] != "quant"))
            original = first.setdefault(key, node.output)
            if original != node.output:
                graph.alias(node.output, original)
    graph.tidy()
