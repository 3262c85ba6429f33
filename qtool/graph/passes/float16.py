"""Compute a float16 model in float32, keeping its interface."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, is_op

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen_float16(editor: Editor) -> bool:
    """Quantizer scales must be float32 before opset 19, and CPUs compute in float32 anyway."""
    main = editor.model.graph
    halves = [value for value in main.initializers.values() if value.dtype == _HALF]
    if not halves or any(node.domain not in ("", "com.microsoft") for node in main.all_nodes()):
        return False
    outputs = [value for value in main.outputs if value.dtype == _HALF and value.producer()]
    for value in halves:
        if value.const_value is not None and not value.is_graph_output():
            value.const_value, value.type = _widened(value.const_value), ir.TensorType(_SINGLE)
    for graph in main.subgraphs():
        for value in graph.inputs:
            _retype(value)
    for node in main.all_nodes():
        _widen_attributes(node)
        for value in node.outputs:
            _retype(value)
    for value in [value for value in main.inputs if value.dtype == _HALF]:
        readers = list(value.uses())
        wide = editor.add(value, "Cast", [value], f"{value.name}_float32", to=_SINGLE)
        for node, index in readers:
            node.replace_input_with(index, wide)
    for value in outputs:
        narrow = editor.add(value, "Cast", [value], f"{value.name}_float32", to=_HALF)
        editor.move_readers(value, narrow, keep=value.consumers())
        narrow.type = ir.TensorType(_HALF)
    return True


def _retype(value: ir.Value) -> None:
    if isinstance(value.type, ir.TensorType) and value.dtype == _HALF:
        value.type = ir.TensorType(_SINGLE)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().astype(np.float32)),
        _SINGLE,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )


def _widen_attributes(node: ir.Node) -> None:
    for name in ("to", "dtype"):
        if attribute(node, name) == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _SINGLE)
    filler = attribute(node, "value") if is_op(node, "Constant", "ConstantOfShape") else None
    if filler is not None and filler.dtype == _HALF:
        node.attributes["value"] = ir.AttrTensor("value", _widened(filler))
