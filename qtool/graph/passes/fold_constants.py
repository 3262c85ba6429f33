"""Compute, once, the nodes whose inputs are all constants."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.graph import limits
from qtool.graph.edit import Editor, bodies_of, graph_of
from qtool.graph.query import attribute, is_constant, is_op, operand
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


def fold_constants(editor: Editor) -> bool:
    """Quantized constants stay quantized."""
    budget = limits.FoldingBudget(v.const_value for v in editor.model.graph.initializers.values())
    for node in list(editor.model.graph.all_nodes()):
        inputs = [value for value in node.inputs if value is not None]
        if node.domain or node.op_type in _NEVER_FOLDED or bodies_of(node) or not inputs:
            continue
        if not all(map(is_constant, inputs)) or any(v.is_graph_output() for v in node.outputs):
            continue
        results = _evaluate(node, editor.model)
        if results is None:
            continue
        budget.spend(sum(result.nbytes for result in results if isinstance(result, np.ndarray)))
        for old, result in zip([v for v in node.outputs if v.name], results, strict=True):
            name, new = old.name, editor.constant(f"{old.name}_folded", result)
            old.replace_all_uses_with(new)
            old.name, new.name = None, name
        graph_of(node).remove(node, safe=True)
    return True  # the first shapes are inferred now


def _evaluate(node: ir.Node, model: ir.Model) -> list[Array | ir.TensorProtocol] | None:
    tensors = {str(v.name): v.const_value for v in node.inputs if v and v.const_value is not None}
    if is_op(node, "Transpose"):
        return [_transposed(tensors[str(operand(node, 0).name)], attribute(node, "perm"))]
    if any(tensor.dtype.numpy().kind not in "fiub" for tensor in tensors.values()):
        return None
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    try:
        single = _single_node_model(node, arrays, model.opset_imports[""])
        sizes = [_known_size(output) for output in single.graph.output]
        if (
            sum(sizes)
            > sum(array.size for array in arrays.values()) + limits.MAX_FOLDING_GROWTH_ELEMENTS
        ):
            return None
        session = OrtSession(single.SerializeToString(), resources=ONE_THREAD)
        results = session.run({v.name: arrays[v.name] for v in single.graph.input})
    except (QtoolError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None  # left for run time, where a real fault is reported
    plain = all(isinstance(r, np.ndarray) and r.dtype.kind in "fiub" for r in results.values())
    return list(results.values()) if plain else None


def _transposed(tensor: ir.TensorProtocol, order: list[int] | None) -> ir.TensorProtocol:
    """Lazy, since a transposed weight is common and large."""
    rank = len(tensor.shape)
    axes = list(reversed(range(rank)) if order is None else order)
    if sorted(axes) != list(range(rank)):
        raise QtoolError(f"The model transposes {tensor.name!r} by {axes}. Export it again.")
    shape = ir.Shape([tensor.shape.numpy()[axis] for axis in axes])
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().transpose(axes)), tensor.dtype, shape)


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
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        return math.inf
    return math.prod(d.dim_value for d in tensor.shape.dim)
