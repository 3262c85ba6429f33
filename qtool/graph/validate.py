"""What must hold in any model before its parts are read. `load_model` words its faults."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache

import onnx
import onnx_ir as ir

from qtool.errors import brief
from qtool.graph import limits
from qtool.graph.query import input_at, is_op, operand, producer

STANDARD = ("", "ai.onnx")
_DATA_TYPES = frozenset(ir.DataType) - {ir.DataType.UNDEFINED}
_FunctionKey = tuple[str, str, str]


class Unreadable(Exception):
    """Why qtool cannot read a model. This is no verdict on it: ONNX Runtime overlooks much."""


def check_proto(model: onnx.ModelProto) -> None:
    """On the file as it is, since ONNX Runtime also reads parts that onnx-ir drops."""
    if not model.opset_import:
        raise Unreadable("it has no operator set")
    if not model.graph.output:
        raise Unreadable("it has no outputs")
    for entry in model.opset_import:
        if not 0 < entry.version < 1 << 31:
            raise Unreadable(f"it names the operator set {entry.version}")
    if not 0 < model.ir_version < 1 << 31:
        raise Unreadable(f"it names the IR version {model.ir_version}")
    _Extent(model.functions).of(model.graph.node)
    graphs, nodes = graphs_and_nodes(model)
    for graph in graphs:
        _check_graph(graph)
    for node in nodes:
        _check_node(node)
    for function in model.functions:
        _check_attributes(function.attribute_proto)
        _check_schemas(function.node, function.opset_import)
    _check_schemas(model.graph.node, model.opset_import)
    for attribute in (a for node in all_nodes(model.graph.node) for a in node.attribute):
        if attribute.ref_attr_name:
            raise Unreadable(f"the attribute {attribute.name!r} refers to no function's")


def graphs_and_nodes(model: onnx.ModelProto) -> tuple[list[onnx.GraphProto], list[onnx.NodeProto]]:
    """At any depth, and in local functions too."""
    graphs = [model.graph, *(g for f in model.functions for g in _bodies(f.attribute_proto))]
    owners: list[onnx.GraphProto | onnx.FunctionProto] = [*graphs, *model.functions]
    nodes = [node for owner in owners for node in all_nodes(owner.node)]
    return [*graphs, *(body for node in nodes for body in _bodies(node.attribute))], nodes


def check_wiring(graph: ir.Graph) -> None:
    for value in (*(v for node in graph for v in node.inputs), *graph.outputs):
        if value is None or value.producer() or value.is_graph_input() or value.is_initializer():
            continue
        raise Unreadable(f"nothing produces the tensor {value.name!r}")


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
            raise limits.OverLimit(
                f"The model's Loop {node.name!r} cannot stop within {limits.MAX_LOOP_TURNS:,} "
                "turns, which qtool refuses. Export it again."
            )


def _number(value: ir.Value) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype.numpy().kind not in "biuf":
        return None
    return float(tensor.numpy().item())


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
            raise limits.OverLimit(
                f"The model has over {limits.MAX_NODES:,} nodes, counting those of its functions, "
                "which qtool refuses. Split it."
            )
        if depth > limits.MAX_SUBGRAPH_DEPTH:
            raise limits.OverLimit(
                f"The model nests subgraphs more than {limits.MAX_SUBGRAPH_DEPTH} deep, which "
                "qtool refuses. Flatten its If and Loop nodes."
            )
        return count, depth

    def _called(self, key: _FunctionKey, calls: int) -> tuple[int, int]:
        if key not in self._bodies:
            return 1, 0
        if key not in self._known:
            if calls > limits.MAX_FUNCTION_DEPTH:
                raise limits.OverLimit(
                    f"The model's function {key[1]!r} calls itself, or lies more than "
                    f"{limits.MAX_FUNCTION_DEPTH} calls deep, which qtool refuses. Inline it."
                )
            count, depth = self.of(self._bodies[key], calls + 1)
            self._known[key] = max(count, 1), depth
        return self._known[key]


def _bodies(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        yield from attribute.graphs
        if attribute.HasField("g"):
            yield attribute.g


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These, and the nodes of their bodies at any depth."""
    for node in nodes:
        yield node
        for body in _bodies(node.attribute):
            yield from all_nodes(body.node)


def _check_graph(graph: onnx.GraphProto) -> None:
    names = [port.name for port in graph.input]
    if "" in names or len(set(names)) < len(names):
        raise Unreadable("a graph has an unnamed input, or two of one name")
    for port in (*graph.input, *graph.output, *graph.value_info):
        sizes = port.type.tensor_type.shape.dim
        limits.check_size(port.name, [size.dim_value for size in sizes])
    for tensor in graph.initializer:
        check_tensor(tensor, may_be_external=True)


def _check_node(node: onnx.NodeProto) -> None:
    if node.domain.partition(":")[0] == "qtool" or ":" in node.op_type:
        raise Unreadable(f"the operator {node.domain}:{node.op_type} has a reserved name")
    if not any(node.output):
        raise Unreadable(f"its {node.op_type} node {node.name!r} has no output")
    if node.attribute:
        if len({attribute.name for attribute in node.attribute}) < len(node.attribute):
            raise Unreadable(f"its {node.op_type} node {node.name!r} repeats an attribute")
        _check_attributes(node.attribute)


def _check_attributes(attributes: Sequence[onnx.AttributeProto]) -> None:
    for attribute in attributes:
        if not attribute.type:
            raise Unreadable(f"the attribute {attribute.name!r} has no type")
        for tensor in attribute.tensors:
            check_tensor(tensor, may_be_external=False)
        is_tensor = attribute.type == attribute.TENSOR and not attribute.ref_attr_name
        if is_tensor or attribute.HasField("t"):
            check_tensor(attribute.t, may_be_external=is_tensor)
        if attribute.sparse_tensors or attribute.HasField("sparse_tensor"):
            raise Unreadable(f"the attribute {attribute.name!r} is a sparse tensor")
        has_graph = attribute.graphs or attribute.HasField("g")
        if has_graph and attribute.type not in (attribute.GRAPH, attribute.GRAPHS):
            raise Unreadable(f"the attribute {attribute.name!r} is not of its stated type")


def check_tensor(tensor: onnx.TensorProto, *, may_be_external: bool) -> None:
    name, shape = tensor.name, list(tensor.dims)
    if min(shape, default=0) < 0 or tensor.data_type not in _DATA_TYPES:
        raise Unreadable(f"the tensor {name!r} has the type {tensor.data_type} and shape {shape}")
    if len(shape) > limits.MAX_RANK:
        raise limits.OverLimit(
            f"The model's tensor {name!r} has {len(shape)} axes, over qtool's limit of "
            f"{limits.MAX_RANK}. Export it again."
        )
    size, dtype = math.prod(shape), ir.DataType(tensor.data_type)
    limits.check_size(name, tensor.dims)
    if tensor.data_location == tensor.EXTERNAL:
        keys = [entry.key for entry in tensor.external_data]
        if not may_be_external or dtype == ir.DataType.STRING or len(set(keys)) < len(keys):
            raise Unreadable(f"the tensor {name!r} names an external file in a way qtool refuses")
        return
    if tensor.HasField("raw_data") and dtype != ir.DataType.STRING:
        held, needed = len(tensor.raw_data), math.ceil(size * dtype.itemsize)
    else:
        held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        needed = size * (2 if dtype.numpy().kind == "c" else 1)
        if dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4):
            needed = math.ceil(size * dtype.itemsize)
    if held != needed:
        raise Unreadable(f"the data of the tensor {name!r} do not fit {dtype}{shape}")


def _check_schemas(
    nodes: Iterable[onnx.NodeProto], opsets: Iterable[onnx.OperatorSetIdProto]
) -> None:
    """Later code relies on standard operators having the inputs and attributes that they must."""
    version = next((entry.version for entry in opsets if entry.domain in STANDARD), None)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": version or 1}
    passed: set[Hashable] = set()
    for node in all_nodes(nodes):
        if node.domain not in STANDARD:
            continue
        if version is None:
            raise Unreadable("it names no version of the standard operators")
        if node.op_type == "Constant" and len(node.attribute) != 1:
            raise Unreadable(f"its Constant node {node.name!r} does not hold one value")
        attributes = [
            (a.name, a.type) if a.HasField("t") else a.SerializeToString() for a in node.attribute
        ]
        form = node.op_type, *map(bool, node.input), None, *map(bool, node.output), *attributes
        if form in passed or not _is_current(node.op_type, version):
            continue
        passed.add(form)
        # ONNX Runtime would keep the low 32 bits of such an axis, and go on.
        if any(a.name == "axis" and not -(1 << 31) <= a.i < 1 << 31 for a in node.attribute):
            raise Unreadable(f"the axis of its {node.op_type} node {node.name!r} is too large")
        try:
            onnx.checker.check_node(_outline(node), context)
        except onnx.checker.ValidationError as error:
            raise Unreadable(brief(error, 200)) from error


@cache
def _is_current(op_type: str, version: int) -> bool:
    """ONNX Runtime has operators that ONNX lacks, and still runs some that it has withdrawn."""
    return onnx.defs.has(op_type, version) and not onnx.defs.get_schema(op_type, version).deprecated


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
