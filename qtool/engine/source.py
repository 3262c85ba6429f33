"""A loaded model as the engine reads it, with its weights left where they are until needed."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qtool.engine.graph import Graph, Stored
from qtool.engine.importer import import_graph
from qtool.errors import brief
from qtool.graph.limits import OverLimit


@dataclass(frozen=True)
class Source:
    proto: onnx.GraphProto
    """Without calls of local functions, and without the initializers that are in `stored`."""
    stored: dict[str, Stored]
    opsets: dict[str, int]

    def graph(self) -> Graph:
        return import_graph(self.proto, self.opsets.get("", 1), self.stored)


def source_of(model: ir.Model) -> Source:
    graph = (inlined_copy(model) if model.functions else model).graph
    proto = onnx.GraphProto(
        node=map(ir.serde.serialize_node, graph),
        input=map(ir.serde.serialize_value, graph.inputs),
        output=map(ir.serde.serialize_value, graph.outputs),
    )
    stored = {
        name: Stored(tuple(tensor.shape.numpy()), tensor.dtype.numpy(), tensor.numpy)
        for name, value in graph.initializers.items()
        if (tensor := value.const_value) is not None
    }
    opsets = {"" if name == "ai.onnx" else name: n for name, n in graph.opset_imports.items()}
    return Source(proto, stored, opsets)


def inlined_copy(model: ir.Model) -> ir.Model:
    """It shares the weights."""
    copy = model.clone()
    try:
        return InlinePass()(copy).model if copy.functions else copy
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        raise OverLimit(
            f"qtool cannot inline the model's local functions: {brief(error)}. "
            "Export it without them."
        ) from error
