"""Compute, once, the nodes whose inputs are all constants."""

import math
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.graph import limits
from qtool.graph.derived import Derivation, in_float32, transposed
from qtool.graph.edit import Editor, bodies_of, graph_of
from qtool.graph.query import attribute, is_constant, is_op
from qtool.resources import ONE_THREAD
from qtool.runtime import OrtSession
from qtool.signature import Array

_NEVER_FOLDED = {
    "Bernoulli",
    "DequantizeLinear",
    "Dropout",
    "Multinomial",
    "RandomNormalLike",
    "RandomUniformLike",
}


def fold_constants(editor: Editor, max_elements: float = math.inf) -> bool:
    """Quantized constants stay quantized, and results above `max_elements` stay computed."""
    budget = limits.FoldingBudget(v.const_value for v in editor.model.graph.initializers.values())
    for node in list(editor.model.graph.all_nodes()):
        inputs = [value for value in node.inputs if value is not None]
        if node.domain or node.op_type in _NEVER_FOLDED or bodies_of(node) or not inputs:
            continue
        if not all(map(is_constant, inputs)) or any(v.is_graph_output() for v in node.outputs):
            continue
        results = _lazy_result(node) or _evaluate(node, editor.model, budget, max_elements)
        if not results or any(result.size > max_elements for result in results):
            continue
        for old, result in zip([v for v in node.outputs if v.name], results, strict=True):
            name, new = old.name, editor.constant(f"{old.name}_folded", result)
            old.replace_all_uses_with(new)
            old.name, new.name = None, name
        graph_of(node).remove(node, safe=True)
    return True  # the first shapes are inferred now


def _lazy_result(node: ir.Node) -> list[ir.TensorProtocol]:
    """Transposed and widened weights are common and large, so they are computed at each use."""
    tensor = None if node.inputs[0] is None else node.inputs[0].const_value
    if tensor is None or tensor.dtype == ir.DataType.STRING:
        return []
    if is_op(node, "Transpose"):
        axes = list(attribute(node, "perm", reversed(range(len(tensor.shape)))))
        if sorted(axes) != list(range(len(tensor.shape))):
            raise QtoolError(f"The model transposes {tensor.name!r} by {axes}. Export it again.")
        return [] if axes == sorted(axes) else [transposed(tensor, axes)]
    is_to_float32 = is_op(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT
    return [in_float32(tensor)] if is_to_float32 and tensor.dtype.is_floating_point() else []


def _evaluate(
    node: ir.Node, model: ir.Model, budget: limits.FoldingBudget, max_elements: float
) -> list[ir.TensorProtocol]:
    """The node's named results, or none if it is left for run time."""
    tensors = {str(v.name): v.const_value for v in node.inputs if v and v.const_value is not None}
    if any(tensor.dtype.numpy().kind not in "fiub" for tensor in tensors.values()):
        return []
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    most = sum(array.size for array in arrays.values()) + limits.MAX_FOLDING_GROWTH_ELEMENTS
    try:
        single = _single_node_model(node, arrays, model.opset_imports[""])
        if sum(map(_known_size, single.graph.output)) > min(most, max_elements):
            return []
        session = OrtSession(single.SerializeToString(), resources=ONE_THREAD)
        results = session.run({v.name: arrays[v.name] for v in single.graph.input})
    except (QtoolError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []  # a real fault is reported at run time
    if not all(isinstance(r, np.ndarray) and r.dtype.kind in "fiub" for r in results.values()):
        return []
    budget.spend(sum(result.nbytes for result in results.values()))
    inputs = [None if value is None else value.const_value for value in node.inputs]
    step = Derivation(node.op_type, inputs, [*node.attributes.values()], len(node.outputs))
    return [
        step.result(partial(np.asarray, x), ir.DataType.from_numpy(x.dtype), x.shape, index)
        for index, value in enumerate(node.outputs)
        if (x := results.get(str(value.name))) is not None
    ]


def _single_node_model(node: ir.Node, arrays: dict[str, Array], opset: int) -> onnx.ModelProto:
    """Small inputs are embedded, so that inference can tell the results' sizes beforehand."""
    graph = onnx.GraphProto(name="fold", node=[ir.serde.serialize_node(node)])
    for name, array in arrays.items():
        if array.size <= 64:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    graph.output.extend(onnx.ValueInfoProto(name=v.name) for v in node.outputs if v.name)
    imports = [onnx.helper.make_opsetid("", opset)]
    single = onnx.helper.make_model(graph, opset_imports=imports, ir_version=8)
    return onnx.shape_inference.infer_shapes(single)


def _known_size(info: onnx.ValueInfoProto) -> float:
    tensor = info.type.tensor_type
    if tensor.elem_type == ir.DataType.BFLOAT16:
        return math.inf  # never folded, since ONNX Runtime hands it over as float32
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        return math.inf
    return math.prod(d.dim_value for d in tensor.shape.dim)
