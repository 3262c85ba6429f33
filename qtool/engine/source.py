"""A loaded model as the engine reads it, with its weights left where they are until needed."""

from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qtool.engine.graph import Graph, Stored
from qtool.engine.importer import import_graph
from qtool.graph.shapes import forget_shapes


@dataclass(frozen=True)
class Source:
    proto: onnx.ModelProto
    """Without local functions, and without the initializers that are in `stored`."""
    stored: dict[str, Stored]

    @property
    def opsets(self) -> dict[str, int]:
        imports = self.proto.opset_import
        return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in imports}

    def graph(self) -> Graph:
        return import_graph(self.proto.graph, self.opsets.get("", 1), self.stored)


def source_of(model: ir.Model) -> Source:
    bare, stored = inlined_copy(model), {}
    forget_shapes(bare)
    for name, value in list(bare.graph.initializers.items()):
        if (tensor := value.const_value) is not None:
            stored[name] = Stored(tuple(tensor.shape.numpy()), tensor.dtype.numpy(), tensor.numpy)
            del bare.graph.initializers[name]
    return Source(ir.serde.serialize_model(bare), stored)


def inlined_copy(model: ir.Model) -> ir.Model:
    """It shares the weights."""
    return InlinePass()(model.clone()).model if model.functions else model.clone()
