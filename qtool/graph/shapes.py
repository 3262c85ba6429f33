"""Type and shape inference that never copies the weights."""

import onnx
import onnx_ir as ir

from qtool.graph.limits import check_size
from qtool.graph.query import input_at, is_op, rank
from qtool.graph.repair import is_map

_MAX_RANK = 64
_SMALL_ELEMENTS = 256  # inference reads the values of shapes, axes and pads


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model with its weights declared as inputs, for ONNX's own tools."""
    bare = model.clone()
    for name, value in list(bare.graph.initializers.items()):
        tensor = value.const_value
        if tensor is None:
            continue
        if tensor.size > _SMALL_ELEMENTS:
            del bare.graph.initializers[name]
            value.const_value, value.shape, value.dtype = (
                None,
                ir.Shape(tensor.shape.numpy()),
                tensor.dtype,
            )
            if not value.is_graph_input():
                bare.graph.inputs.append(value)
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(tensor.numpy(), name=name)
    return ir.serde.serialize_model(bare)


def infer_shapes(model: ir.Model) -> None:
    """Fill in the types and shapes that can be known. Value names must be unique."""
    _infer_once(model)
    if _rank_reshapes(model):
        _infer_once(model)


def _rank_reshapes(model: ir.Model) -> bool:
    """Before opset 14, ONNX does not take a Reshape's rank from the length of a computed shape."""
    found = False
    for node in model.graph.all_nodes():
        sizes = input_at(node, 1) if is_op(node, "Reshape") else None
        if rank(sizes) != 1 or node.outputs[0].shape is not None or not node.outputs[0].type:
            continue
        length = sizes and sizes.shape and sizes.shape[0]
        if isinstance(length, int) and length <= _MAX_RANK:
            node.outputs[0].shape, found = ir.Shape([None] * length), True
    return found


def _infer_once(model: ir.Model) -> None:
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton(model), data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return  # ONNX Runtime gives the verdict on a doubtful model
    known = {info.name: info.type for info in _value_infos(inferred.graph) if not is_map(info.type)}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.name in known and value not in model.graph.outputs:
                proto = known[value.name]
                value.type = ir.serde.deserialize_type_proto_for_type(proto) or value.type
                shape = ir.serde.deserialize_type_proto_for_shape(proto)
                value.shape = value.shape if shape is None else shape
                check_size(value.name, [size for size in shape or () if isinstance(size, int)])


def forget_shapes(model: ir.Model) -> None:
    """Drop the annotations of inner tensors: runtimes infer their own, and refuse stale ones."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.type, value.shape = None, None


def _value_infos(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    bodies = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return [*graph.value_info, *graph.output, *(i for body in bodies for i in _value_infos(body))]
