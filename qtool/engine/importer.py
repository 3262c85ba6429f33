"""From ONNX's messages to the engine's graph."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from qtool.engine.graph import Graph, Node, Stored
from qtool.graph.passes.flatten import inline_functions
from qtool.signature import Array, TensorSpec

_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def import_model(model: ir.Model) -> Graph:
    """Its weights are left where they are until they are needed."""
    graph = (inline_functions(model.clone()) if model.functions else model).graph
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
    return import_graph(proto, opsets, stored)


def import_graph(
    source: onnx.GraphProto, opsets: Mapping[str, int], stored: Mapping[str, Stored] | None = None
) -> Graph:
    constants: dict[str, Array | Stored] = {t.name: _stored(t) for t in source.initializer}
    constants.update(stored or {})
    fed = [value.name for value in source.input if value.name not in constants]
    graph = Graph(fed, [value.name for value in source.output], opsets)
    graph.constants = constants
    for value in (*source.output, *source.input):
        if value.HasField("type"):
            graph.declared[value.name] = spec_of(value)
    for index, node in enumerate(source.node):
        if (constant := _constant_of(node)) is not None:
            constants[node.output[0]] = constant
        else:
            graph.define(_import_node(node, index))
    graph.tidy()
    return graph


def dtype_of(code: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return TensorSpec(value.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)


def bodies_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {a.name: a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH}


def _captured_by(body: onnx.GraphProto) -> list[str]:
    """The tensors of enclosing graphs that a subgraph reads, at any depth."""
    own = {"", *(value.name for value in body.input), *(t.name for t in body.initializer)}
    reads = [value.name for value in body.output]
    for node in body.node:
        own.update(node.output)
        reads += node.input
        reads += [name for inner in bodies_of(node).values() for name in _captured_by(inner)]
    return [name for name in reads if name not in own]


def _import_node(node: onnx.NodeProto, index: int) -> Node:
    attrs: dict[str, Any] = {}
    captures: list[str] = []
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            captures += _captured_by(value)
        elif isinstance(value, onnx.TensorProto):
            attrs[attribute.name] = numpy_helper.to_array(value)
        else:
            attrs[attribute.name] = (
                value.decode(errors="replace") if type(value) is bytes else value
            )
    op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}:{node.op_type}"
    name, outer = node.name or f"{node.op_type}_{index}", tuple(dict.fromkeys(captures))
    return Node(op, list(node.input), list(node.output), attrs, name, node, outer)


def _stored(tensor: onnx.TensorProto) -> Stored:
    read = partial(numpy_helper.to_array, tensor)
    return Stored(tuple(tensor.dims), dtype_of(tensor.data_type), read)


def _constant_of(node: onnx.NodeProto) -> Array | Stored | None:
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
        return None
    (attribute,) = node.attribute
    if attribute.name == "value":
        return _stored(attribute.t)
    dtype = _CONSTANT_TYPES.get(attribute.name.removesuffix("s"))
    return None if dtype is None else np.array(helper.get_attribute_value(attribute), dtype)
