"""Compute a float16, bfloat16 or float64 model in float32, keeping its interface.

Quantizer scales must be float32 before opset 19, and ONNX Runtime has few kernels of other types.
"""

from collections.abc import Collection

import onnx_ir as ir

from qtool.graph.derived import in_float32
from qtool.graph.edit import Editor, bodies_of
from qtool.graph.passes.fold_constants import fold_constants
from qtool.graph.query import attribute, is_constant, is_op

_SINGLE, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_HALVES = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_KNOWN_DOMAINS = ("", "com.microsoft", "ai.onnx.ml")
_PREPARING = ("Add", "Sub", "Mul", "Div", "Cast", "Concat", "Reshape", "ArrayFeatureExtractor")


def compute_in_float32(editor: Editor) -> bool:
    main = editor.model.graph
    types = _types_to_replace(main)
    custom = [node for node in main.all_nodes() if node.domain not in _KNOWN_DOMAINS]
    if not types or not all(_has_known_types(node, main) for node in custom):
        return False
    ports = (value for value in (*main.inputs, *main.outputs) if value.dtype in types)
    if not all(isinstance(value.type, ir.TensorType) for value in ports):
        return False  # Cast takes no sequence
    kept = dict.fromkeys([*custom, *_float64_preparation(main)])
    # These keep their type where they are made, and these where they are read.
    entering = [*main.inputs, *(value for node in kept for value in node.outputs)]
    read = [*main.outputs, *(value for node in kept for value in node.inputs if value)]
    entering += [value for value in read if is_constant(value)]
    entering = [value for value in dict.fromkeys(entering) if value.dtype in types]
    leaving = {v: v.dtype for v in read if v.dtype and v.dtype in types and v not in entering}
    _retype(main, types, kept, set(entering))
    for value in entering:
        readers = [use for use in value.uses() if use.node not in kept]
        single = editor.add(value, "Cast", [value], f"{value.name}_float32", to=_SINGLE)
        for node, index in readers:
            node.replace_input_with(index, single)
    for value, dtype in leaving.items():
        back = editor.add(value, "Cast", [value], f"{value.name}_float32", to=dtype)
        editor.move_readers(value, back, keep=[n for n in value.consumers() if n not in kept])
        back.type = ir.TensorType(dtype)
    return fold_constants(editor)  # ONNX Runtime could not compute in bfloat16


def _types_to_replace(main: ir.Graph) -> set[ir.DataType]:
    """A little float64 in a model of another type is there for its precision, and stays."""
    tensors = [v.const_value for v in main.initializers.values() if v.const_value is not None]
    casts = (node for node in main.all_nodes() if is_op(node, "Cast"))
    found = {attribute(node, "to") for node in casts if is_constant(node.inputs[0])}
    found.update(tensor.dtype for tensor in tensors)
    weights = [t for t in tensors if len(t.shape) >= 2 and t.dtype.is_floating_point()]
    is_double = sum(t.size if t.dtype == _DOUBLE else -t.size for t in weights) > 0
    return {dtype for dtype in _HALVES if dtype in found} | ({_DOUBLE} if is_double else set())


def _has_known_types(node: ir.Node, main: ir.Graph) -> bool:
    """Whether Casts around a custom operator can give it the types that it had."""
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
    return node.graph is main and not bodies_of(node) and all(value.type for value in values)


def _float64_preparation(main: ir.Graph) -> list[ir.Node]:
    """The nodes that scale the inputs. In float32, `timestamp - mean` would lose its digits."""
    prepared, nodes = {*main.inputs, *main.initializers.values()}, []
    for node in main:
        is_preparing = node.op_type in _PREPARING and prepared.issuperset(node.inputs)
        if is_preparing and node.outputs[0].dtype == _DOUBLE:
            prepared.update(node.outputs)
            nodes.append(node)
    return nodes


def _retype(
    main: ir.Graph, types: set[ir.DataType], kept: Collection[ir.Node], entering: set[ir.Value]
) -> None:
    nodes = [node for node in main.all_nodes() if node not in kept]
    values = [value for body in main.subgraphs() for value in body.inputs]
    values += [
        value for graph in (main, *main.subgraphs()) for value in graph.initializers.values()
    ]
    for value in (*values, *(value for node in nodes for value in node.outputs)):
        if value.dtype in types and value not in entering:
            is_sequence = isinstance(value.type, ir.SequenceType)
            single = ir.TensorType(_SINGLE)
            value.type = ir.SequenceType(single) if is_sequence else single
            if value.const_value is not None:
                value.const_value = in_float32(value.const_value)
    for node in nodes:
        for name in ("to", "dtype", "output_datatype"):
            if not node.domain and attribute(node, name) in types:
                node.attributes[name] = ir.AttrInt64(name, _SINGLE)
        filler = attribute(node, "value") if is_op(node, "Constant", "ConstantOfShape") else None
        if filler is not None and filler.dtype in types:
            node.attributes["value"] = ir.AttrTensor("value", in_float32(filler))
