"""What must hold in any model before its parts are read. `load_model` words its faults."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from qtool.errors import QtoolError
from qtool.graph import limits
from qtool.graph.query import input_at, is_op, operand, producer

_STANDARD = ("", "ai.onnx")
_TENSOR_TEXTS = ("name", "doc_string", "external_data", "metadata_props")
_FunctionKey = tuple[str, str, str]


def check_proto(model: onnx.ModelProto) -> None:
    """On the file as it is, since ONNX Runtime also reads parts that onnx-ir drops."""
    if not model.HasField("graph") or not model.graph.output or not model.opset_import:
        raise ValueError("it has no graph, no outputs or no operator set")
    for entry in model.opset_import:
        if not 0 < entry.version < 1 << 31:
            raise ValueError(f"it names the operator set {entry.version}")
    if not 0 < model.ir_version < 1 << 31:
        raise ValueError(f"it names the IR version {model.ir_version}")
    _check_text(model)
    _Extent(model.functions).of(model.graph.node)
    _check_graph(model.graph)
    for function in model.functions:
        _check_nodes(function.node)
        _check_attributes(function.attribute_proto)
        _check_schemas(function.node, function.opset_import)
    _check_schemas(model.graph.node, model.opset_import)
    for attribute in (a for node in _all_nodes(model.graph.node) for a in node.attribute):
        if attribute.ref_attr_name:
            raise ValueError(f"the attribute {attribute.name!r} refers to no function's")


def check_wiring(graph: ir.Graph) -> None:
    for value in (*(v for node in graph for v in node.inputs), *graph.outputs):
        if value is None or value.producer() or value.is_graph_input() or value.is_initializer():
            continue
        raise ValueError(f"nothing produces the tensor {value.name!r}")


def check_loops(graph: ir.Graph) -> None:
    for node in graph:
        body = node.attributes.get_graph("body") if is_op(node, "Loop") else None
        if body is None or len(body.inputs) < 2 or not body.outputs:
            continue
        going, count = body.outputs[0], input_at(node, 0)
        while (copy := producer(going, "Identity")) is not None:
            going = operand(copy, 0)
        if going is not body.inputs[1] and _number(going) in (None, 0):
            continue
        if count is None or (_number(count) or 0) > limits.MAX_LOOP_TURNS:
            raise QtoolError(
                f"The model's Loop {node.name!r} cannot stop within {limits.MAX_LOOP_TURNS:,} "
                "turns, which qtool refuses. Export it again."
            )


def _number(value: ir.Value) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


class _Extent:
    """How many nodes a graph has and how deep it nests, were its functions inlined."""

    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._bodies = {(f.domain, f.name, f.overload): f.node for f in functions}
        self._known: dict[_FunctionKey, tuple[int, int]] = {}
        for key in self._bodies:
            self._called(key, 0)

    def of(self, nodes: Iterable[onnx.NodeProto], calls: int = 0) -> tuple[int, int]:
        count, depth = 0, 0
        for node in nodes:
            called, deepest = self._called((node.domain, node.op_type, node.overload), calls)
            count, depth = count + called, max(depth, deepest)
            for body in _bodies(node.attribute):
                inner, nested = self.of(body.node, calls + 1)
                # A function may put a graph that it is given into each of its nodes.
                count, depth = count + inner * called, max(depth, deepest + nested + 1)
        if count > limits.MAX_NODES:
            raise QtoolError(
                f"The model has over {limits.MAX_NODES:,} nodes, counting those of its functions, "
                "which qtool refuses. Split it."
            )
        if depth > limits.MAX_SUBGRAPH_DEPTH:
            raise QtoolError(
                f"The model nests subgraphs more than {limits.MAX_SUBGRAPH_DEPTH} deep, which "
                "qtool refuses. Flatten its If and Loop nodes."
            )
        return count, depth

    def _called(self, key: _FunctionKey, calls: int) -> tuple[int, int]:
        if key not in self._bodies:
            return 1, 0
        if key not in self._known:
            if calls > limits.MAX_FUNCTION_DEPTH:
                raise ValueError(f"its function {key[1]!r} calls itself, or lies too deep")
            count, depth = self.of(self._bodies[key], calls + 1)
            self._known[key] = max(count, 1), depth
        return self._known[key]


def _bodies(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        yield from attribute.graphs
        if attribute.HasField("g"):
            yield attribute.g


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in _bodies(node.attribute):
            yield from _all_nodes(body.node)


def _check_graph(graph: onnx.GraphProto) -> None:
    for what, listed in (("input", graph.input), ("weight", graph.initializer)):
        names = [item.name for item in listed]
        if "" in names or len(set(names)) < len(names):
            raise ValueError(f"a graph has an unnamed {what}, or two of one name")
    for port in (*graph.input, *graph.output, *graph.value_info):
        sizes = port.type.tensor_type.shape.dim
        limits.check_size(port.name, [size.dim_value for size in sizes])
    for tensor in graph.initializer:
        _check_tensor(tensor, may_be_external=True)
    _check_sparse(graph.sparse_initializer)
    _check_nodes(graph.node)


def _check_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        if node.domain == "qtool":
            raise ValueError("it uses the domain 'qtool', which is the engine's own")
        if not any(node.output):
            raise ValueError(f"its {node.op_type} node {node.name!r} has no output")
        if len({attribute.name for attribute in node.attribute}) < len(node.attribute):
            raise ValueError(f"its {node.op_type} node {node.name!r} repeats an attribute")
        _check_attributes(node.attribute)


def _check_attributes(attributes: Sequence[onnx.AttributeProto]) -> None:
    for attribute in attributes:
        if not attribute.type:
            raise ValueError(f"the attribute {attribute.name!r} has no type")
        for tensor in attribute.tensors:
            _check_tensor(tensor, may_be_external=False)
        is_tensor = attribute.type == attribute.TENSOR and not attribute.ref_attr_name
        if is_tensor or attribute.HasField("t"):
            _check_tensor(attribute.t, may_be_external=is_tensor)
        _check_sparse(attribute.sparse_tensors)
        if attribute.HasField("sparse_tensor"):
            _check_sparse([attribute.sparse_tensor])
        has_graph = attribute.graphs or attribute.HasField("g")
        if has_graph and attribute.type not in (attribute.GRAPH, attribute.GRAPHS):
            raise ValueError(f"the attribute {attribute.name!r} is not of its stated type")
    for body in _bodies(attributes):
        _check_graph(body)


def _check_sparse(tensors: Iterable[onnx.SparseTensorProto]) -> None:
    for sparse in tensors:
        limits.check_size(sparse.values.name, sparse.dims)
        _check_tensor(sparse.values, may_be_external=False)
        _check_tensor(sparse.indices, may_be_external=False)


def _check_tensor(tensor: onnx.TensorProto, *, may_be_external: bool) -> None:
    name, size, dtype = tensor.name, math.prod(tensor.dims), ir.DataType(tensor.data_type)
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > limits.MAX_RANK or not dtype:
        raise ValueError(f"the tensor {name!r} has the type {dtype} and shape {list(tensor.dims)}")
    limits.check_size(name, tensor.dims)
    if tensor.data_location == tensor.EXTERNAL:
        keys = [entry.key for entry in tensor.external_data]
        if not may_be_external or dtype == ir.DataType.STRING or len(set(keys)) < len(keys):
            raise ValueError(f"the tensor {name!r} names an external file in a way qtool refuses")
        return
    if tensor.HasField("raw_data") and dtype != ir.DataType.STRING:
        held, needed = len(tensor.raw_data), math.ceil(size * dtype.itemsize)
    else:
        held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        needed = size * (2 if dtype.numpy().kind == "c" else 1)
        if dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4):
            needed = math.ceil(size * dtype.itemsize)
    if held != needed:
        raise ValueError(f"the data of the tensor {name!r} do not fit {dtype}{list(tensor.dims)}")


def _check_schemas(
    nodes: Iterable[onnx.NodeProto], opsets: Iterable[onnx.OperatorSetIdProto]
) -> None:
    """Later code relies on standard operators having the inputs and attributes that they must."""
    version = next((entry.version for entry in opsets if entry.domain in _STANDARD), None)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version or 1}
    for node in _all_nodes(nodes):
        if node.domain not in _STANDARD:
            continue
        if version is None:
            raise ValueError("it names no version of the standard operators")
        if node.op_type == "Constant" and len(node.attribute) != 1:
            raise ValueError(f"its Constant node {node.name!r} does not hold one value")
        if onnx.defs.has(node.op_type, version):
            onnx.checker.check_node(_outline(node), context)


def _outline(node: onnx.NodeProto) -> onnx.NodeProto:
    """Without its tensors and bodies, which may be large and are checked by themselves."""
    outline = onnx.helper.make_node(node.op_type, node.input, node.output, node.name)
    for attribute in node.attribute:
        if attribute.HasField("t"):
            empty = onnx.TensorProto(dims=[0], data_type=onnx.TensorProto.FLOAT)
            outline.attribute.add(name=attribute.name, type=attribute.type, t=empty)
        elif attribute.HasField("g"):
            body = onnx.GraphProto(name="body")
            outline.attribute.add(name=attribute.name, type=attribute.type, g=body)
        else:
            outline.attribute.append(attribute)
    return outline


def _check_text(message: Message) -> None:
    """Protobuf hands over as bytes a string that is not UTF-8."""
    fields: Iterable[tuple[Any, Any]]
    if isinstance(message, onnx.TensorProto):  # listing all of its fields would copy its data
        known = message.DESCRIPTOR.fields_by_name
        fields = ((known[name], getattr(message, name)) for name in _TENSOR_TEXTS)
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if isinstance(value, Message) else value:
                _check_text(part)
        elif field.type == field.TYPE_STRING and not isinstance(value, str):
            if field.name == "doc_string":
                message.ClearField("doc_string")
            elif isinstance(value, bytes) or not all(isinstance(text, str) for text in value):
                raise ValueError(f"the {field.name} of a {message.DESCRIPTOR.name} is not text")
