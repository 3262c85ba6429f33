"""Adding and removing nodes and constants, under names that nothing else uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.signature import Array


class Editor:
    """Edits one model. New nodes go at the end of their graph; `tidy` puts them in order."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken: set[str | None] = set()
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update((node.name,), (value.name for value in node.outputs))

    def fresh(self, hint: str) -> str:
        name, serial = hint, 1
        while name in self._taken:
            serial += 1
            name = f"{hint}_{serial}"
        self._taken.add(name)
        return name

    def constant(self, hint: str, data: Array | np.generic | ir.TensorProtocol) -> ir.Value:
        """A new initializer of the main graph, which every subgraph can read."""
        tensor = ir.Tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
        tensor.name = self.fresh(hint)
        value = ir.Value(
            name=tensor.name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self.model.graph.register_initializer(value)
        return value

    def ints(self, hint: str, *values: int) -> ir.Value:
        return self.constant(hint, np.array(values, np.int64))

    def add(
        self,
        near: ir.Node | ir.Value,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        hint: str,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node with one output to the graph that holds `near`."""
        return self.add_many(near, op_type, inputs, [hint], **attributes)[0]

    def add_many(
        self,
        near: ir.Node | ir.Value,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        hints: Sequence[str],
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=self.fresh(hint)) for hint in hints]
        name = self.fresh(f"{outputs[0].name}/{op_type}")
        graph_of(near).append(ir.node(op_type, inputs, attributes, outputs=outputs, name=name))
        return outputs

    def move_readers(self, old: ir.Value, new: ir.Value, *, keep: Sequence[ir.Node] = ()) -> None:
        """Make `new` stand for `old`, name included, everywhere but at the nodes in `keep`."""
        for node, index in list(old.uses()):
            if node not in keep:
                node.replace_input_with(index, new)
        new.type, new.shape = old.type, old.shape
        old.name, new.name = new.name, old.name
        if old.is_graph_output():
            outputs = graph_of(old).outputs
            for index in [i for i, output in enumerate(outputs) if output is old]:
                outputs[index] = new

    def replace(self, node: ir.Node, result: ir.Value, *, heir: ir.Value | None = None) -> None:
        """Remove a node in favour of `result`; the maker of `heir` inherits its name."""
        self.move_readers(node.outputs[0], result)
        graph_of(node).remove(node, safe=True)
        maker = None if heir is None else heir.producer()
        if maker is not None:
            maker.name = node.name

    def tidy(self) -> None:
        """Sort the nodes, and drop the nodes and constants that no output depends on."""
        main = self.model.graph
        main.sort()
        _drop_unused_nodes(main)
        for name, value in list(main.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del main.initializers[name]


def graph_of(item: ir.Node | ir.Value) -> ir.Graph:
    graph = item.graph
    assert isinstance(graph, ir.Graph), f"{item.name} belongs to no graph"
    return graph


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    bodies: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            bodies.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            bodies.extend(attribute.as_graphs())
    return bodies


def _drop_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies_of(node):
                _drop_unused_nodes(body)
            continue
        for inner in (inner for body in bodies_of(node) for inner in body.all_nodes()):
            inner.resize_inputs(0)
        graph.remove(node, safe=True)
