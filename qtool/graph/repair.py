"""Reading the irregular files that ONNX Runtime accepts in the way that it reads them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from qtool.graph.limits import FoldingBudget, check_size
from qtool.graph.validate import STANDARD, Unreadable, check_tensor, graphs_and_nodes

_TENSOR_TEXTS = ("name", "doc_string", "external_data", "metadata_props")
_HIDDEN_TYPE = "qtool.type"
HAD_SPARSE_TENSORS = "qtool.sparse"
"""A key in the metadata of a loaded model, which `save_model` acts on and removes."""


def repair_proto(model: onnx.ModelProto) -> bool:
    """Returns whether any text changed, so that the file's names may differ from the model's."""
    is_renamed = _escape_text(model)
    for entry in list(model.opset_import):
        if entry.domain not in STANDARD and not 0 < entry.version < 1 << 31:
            model.opset_import.remove(entry)
    graphs, nodes = graphs_and_nodes(model)
    budget = FoldingBudget(())
    is_sparse = (a.HasField("sparse_tensor") for node in nodes for a in node.attribute)
    if any(graph.sparse_initializer for graph in graphs) or any(is_sparse):
        model.metadata_props.add(key=HAD_SPARSE_TENSORS)
    for graph in graphs:
        graph.initializer.extend(_dense(sparse, budget) for sparse in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
        _drop_repeated_weights(graph)
        hide_map_types(graph)
    for node in nodes:
        for attribute in node.attribute if node.op_type == "Constant" else ():
            if attribute.HasField("sparse_tensor") and node.domain in STANDARD:
                dense = _dense(attribute.sparse_tensor, budget)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    return is_renamed


def restore_map_types(graph: onnx.GraphProto) -> None:
    for port in graph.output:
        for entry in [entry for entry in port.metadata_props if entry.key == _HIDDEN_TYPE]:
            port.type.ParseFromString(bytes.fromhex(entry.value))
            port.metadata_props.remove(entry)


def hide_map_types(graph: onnx.GraphProto) -> None:
    """onnx-ir has no type for a map, which scikit-learn's classifiers give. Runtimes infer it."""
    for port in (*graph.output, *graph.value_info):
        if is_map(port.type):
            # scikit-learn's exporter may declare float64 scores, which ZipMap cannot give.
            scores = port.type.sequence_type.elem_type.map_type.value_type.tensor_type
            if scores.elem_type == onnx.TensorProto.DOUBLE:
                scores.elem_type = onnx.TensorProto.FLOAT
            port.metadata_props.add(key=_HIDDEN_TYPE, value=port.type.SerializeToString().hex())
            port.ClearField("type")


def is_map(kind: onnx.TypeProto) -> bool:
    """Or a sequence of maps."""
    return kind.HasField("map_type") or kind.sequence_type.elem_type.HasField("map_type")


def _drop_repeated_weights(graph: onnx.GraphProto) -> None:
    kept: dict[str, onnx.TensorProto] = {}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name and tensor.name not in kept:
            kept[tensor.name] = tensor
        elif tensor.name and tensor != kept[tensor.name]:
            # ONNX Runtime takes the first of them in some files, and the last in others.
            raise Unreadable(f"it has different weights named {tensor.name!r}")
        else:
            del graph.initializer[index]


def _dense(sparse: onnx.SparseTensorProto, budget: FoldingBudget) -> onnx.TensorProto:
    name = sparse.values.name
    check_size(name, sparse.dims)
    for part in (sparse.values, sparse.indices):
        check_tensor(part, may_be_external=False)
    if onnx.TensorProto.STRING in (sparse.values.data_type, sparse.indices.data_type):
        raise Unreadable(f"the sparse tensor {name!r} holds strings")
    values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
    try:
        dense = np.zeros(sparse.dims, values.dtype)
        budget.spend(dense.nbytes)
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), dense.shape))
        dense.flat[indices] = values
    except (IndexError, TypeError, ValueError) as error:
        raise Unreadable(
            f"the indices of the sparse tensor {name!r} do not fit its shape"
        ) from error
    return numpy_helper.from_array(dense, name)


def _escape_text(message: Message) -> bool:
    """Protobuf hands over as bytes a string that is not UTF-8."""
    fields: Iterable[tuple[Any, Any]]
    if isinstance(message, onnx.TensorProto):  # listing all of its fields would copy its data
        known = message.DESCRIPTOR.fields_by_name
        fields = ((known[name], getattr(message, name)) for name in _TENSOR_TEXTS)
    else:
        fields = message.ListFields()
    changed = False
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if isinstance(value, Message) else value:
                changed |= _escape_text(part)
        elif field.type == field.TYPE_STRING and not isinstance(value, str):
            if isinstance(value, bytes):
                setattr(message, field.name, _escaped(value))
                changed = True
            elif bytes in map(type, value):
                value[:] = map(_escaped, value)
                changed = True
    return changed


def _escaped(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")
