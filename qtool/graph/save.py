"""Turning a model in memory into a file, or into an ONNX Runtime session."""

import hashlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.graph.edit import Editor
from qtool.graph.external import by_value
from qtool.graph.load import ModelFile
from qtool.graph.normalise import normalise
from qtool.graph.passes.unshare import unshare_codes
from qtool.graph.query import weight_bytes
from qtool.graph.repair import HAD_SPARSE_TENSORS, restore_map_types
from qtool.notices import warn
from qtool.runtime import OrtSession

MAX_SINGLE_FILE_BYTES = 1 << 29
"""What a float model at protobuf's limit of 2 GB comes to. One file costs copies of its weights."""
_INLINE_BYTES = 4096
_ALIGNMENT = 4096
_INDEX_BYTES, _NODE_BYTES = 8, 256
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_NUMPY_KINDS = "fiu"
_LACKS_TYPE_OR_KERNEL = re.compile("NOT_IMPLEMENTED|Type Error")


def save_model(
    model: ir.Model, path: Path, data_name: str | None = None, *, is_large: bool = False
) -> None:
    """Write into a scratch folder. A large model's data file is by default named by its content."""
    copy = model.clone()
    may_be_sparse = copy.metadata_props.pop(HAD_SPARSE_TENSORS, None) is not None
    sparse = _take_sparse_constants(copy.graph) if may_be_sparse else []
    stored = {
        v: v.const_value for v in copy.graph.initializers.values() if v.const_value is not None
    }
    is_large |= weight_bytes(copy) > MAX_SINGLE_FILE_BYTES
    outside = {v: t for v, t in stored.items() if is_large and (_is_bulky(t) or _is_packed(t))}
    for value, tensor in stored.items():
        if value not in outside and isinstance(tensor, ir.ExternalTensor):
            value.const_value = by_value(tensor)
    if outside:
        _write_data_file(outside, path, data_name)
    proto = ir.serde.serialize_model(copy)
    for node in reversed(sparse):
        proto.graph.node.insert(0, node)
    restore_map_types(proto.graph)
    path.write_bytes(proto.SerializeToString(deterministic=True))


def _take_sparse_constants(graph: ir.Graph) -> list[onnx.NodeProto]:
    """Replace the initializers of two or more axes that are smaller without their zeros.

    These become Constant nodes, since ONNX's checker lets no operator read a sparse initializer.
    """
    nodes = []
    for name, value in list(graph.initializers.items()):
        tensor = None if value.is_graph_input() else value.const_value
        if tensor is None or len(tensor.shape) < 2 or not _is_number(tensor):
            continue
        dense = tensor.numpy()
        if np.count_nonzero(dense) * (dense.itemsize + _INDEX_BYTES) + _NODE_BYTES < dense.nbytes:
            places = np.flatnonzero(dense).astype(np.int64)
            values, indices = map(onnx.numpy_helper.from_array, (dense.flat[places], places))
            sparse = onnx.helper.make_sparse_tensor(values, indices, dense.shape)
            nodes.append(onnx.helper.make_node("Constant", [], [name], sparse_value=sparse))
            del graph.initializers[name]
    return nodes


def is_data_file(path: Path, model: Path) -> bool:
    return re.fullmatch(re.escape(model.name) + r"\.[0-9a-f]{16}\.data", path.name) is not None


def _is_bulky(tensor: ir.TensorProtocol) -> bool:
    return tensor.nbytes > _INLINE_BYTES and tensor.dtype.numpy().kind in _NUMPY_KINDS


def _is_packed(tensor: ir.TensorProtocol) -> bool:
    """Bulky, with two values in each byte."""
    return tensor.dtype in (ir.DataType.UINT4, ir.DataType.INT4) and tensor.nbytes > _INLINE_BYTES


def _is_number(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype.numpy().kind in _NUMPY_KINDS or tensor.dtype == ir.DataType.BFLOAT16


def _write_data_file(
    tensors: Mapping[ir.Value, ir.TensorProtocol], model: Path, name: str | None
) -> None:
    unnamed, digest, offsets = model.with_name(f"{model.name}.data"), hashlib.sha256(), []
    with unnamed.open("wb") as file:
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            data = (
                tensor.tobytes()
                if _is_packed(tensor)
                else np.ascontiguousarray(tensor.numpy()).data
            )
            digest.update(data)
            file.write(data)
            del data
    name = name or f"{model.name}.{digest.hexdigest()[:16]}.data"
    unnamed.rename(model.with_name(name))
    for (value, tensor), offset in zip(tensors.items(), offsets, strict=True):
        value.const_value = _reference(value, tensor, name, offset)


def _reference(
    value: ir.Value, tensor: ir.TensorProtocol, file: str, offset: int
) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        file, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
    )


def open_file_in_ort(file: ModelFile, **options: Any) -> OrtSession:
    if file.differs_from_file or (len(file.files) > 1 and any(map(Path.is_symlink, file.files))):
        return open_in_ort(file.model, **options)
    return OrtSession(file.path, **options)


def open_reference(file: ModelFile, **options: Any) -> OrtSession:
    """A float model as it is, or normalised if only that runs, as with a float64 Conv."""
    try:
        return open_file_in_ort(file, **options)
    except QtoolError as refusal:
        if not _LACKS_TYPE_OR_KERNEL.search(str(refusal)):
            raise
        try:
            session = open_in_ort(normalise(file), **options)
        except QtoolError:
            raise refusal from None
    warn(
        f"ONNX Runtime cannot run {file.path} as it is, "
        "so the reference is the same model in float32 and with plain operators."
    )
    return session


def open_unsaturated(
    model: ir.Model, *, config: Mapping[str, str] | None = None, **options: Any
) -> OrtSession:
    """Load a quantized model with kernels that are exact for any weights, on any CPU."""
    copy = model.clone()
    unshare_codes(Editor(copy))
    return open_in_ort(copy, config={"session.x64quantprecision": "1", **(config or {})}, **options)


def open_in_ort(
    model: ir.Model, *, config: Mapping[str, str] | None = None, **options: Any
) -> OrtSession:
    """Load a model that has no file. `options` are those of `OrtSession`."""
    bare = model.clone()
    settings = dict(config or {})
    computed: dict[ir.Value, ir.TensorProtocol] = {}
    on_disk: dict[ir.Value, ir.ExternalTensor] = {}
    for value in list(bare.graph.initializers.values()):
        tensor = value.const_value
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del bare.graph.initializers[str(value.name)]
        elif isinstance(tensor, ir.ExternalTensor):
            if _is_bulky(tensor):
                on_disk[value] = tensor
            else:
                value.const_value = by_value(tensor)
        elif tensor is not None and _is_bulky(tensor) and value.uses():
            computed[value] = tensor
    if sum(tensor.nbytes for tensor in computed.values()) > 2 * MAX_SINGLE_FILE_BYTES:
        return _open_from_disk(model, config=config, **options)
    if on_disk:
        settings[_DATA_FOLDER] = _follow_links(on_disk)
    # Handed over beside the graph, which saves a copy.
    weights = {str(v.name): np.ascontiguousarray(tensor.numpy()) for v, tensor in computed.items()}
    for value, tensor in computed.items():
        value.const_value = _reference(value, tensor, "memory", 0)
    content = ir.serde.serialize_model(bare).SerializeToString()
    return OrtSession(content, config=settings, weights=weights, **options)


def _follow_links(tensors: Mapping[ir.Value, ir.ExternalTensor]) -> str:
    """ONNX Runtime refuses links out of a folder. Name the real files, and give their folder."""
    files = {value: Path(tensor.path).resolve() for value, tensor in tensors.items()}
    folder = os.path.commonpath([file.parent for file in files.values()])
    for value, tensor in tensors.items():
        location = files[value].relative_to(folder).as_posix()
        value.const_value = _reference(value, tensor, location, tensor.offset or 0)
    return folder


def _open_from_disk(model: ir.Model, **options: Any) -> OrtSession:
    """ONNX Runtime maps a file, but copies what it is handed in memory."""
    path = Path(tempfile.mkdtemp(prefix="qtool-"), "model.onnx")
    try:
        save_model(model, path)
        session = OrtSession(path, **options)
    except OSError as error:
        raise QtoolError(
            f"Cannot write the model's weights to {path.parent}: {error.strerror}. "
            "Point TMPDIR at a disk with room for a copy of the model."
        ) from error
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)
    weakref.finalize(session, shutil.rmtree, path.parent, True)  # Windows keeps a mapped file
    return session
