"""Turning a model in memory into a file, or into an ONNX Runtime session."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.runtime import OrtSession
from qtool.signature import Array

MAX_SINGLE_FILE_BYTES = 1 << 30  # protobuf stops at 2 GB, and is slow and greedy well before
_INLINE_BYTES = 4096
_ALIGNMENT = 4096
_NUMPY_KINDS = "fiu"


def save_model(model: ir.Model, path: Path) -> None:
    """Write into a scratch folder. Large models get a data file named after its content."""
    copy = model.clone()
    stored = {
        v: v.const_value for v in copy.graph.initializers.values() if v.const_value is not None
    }
    is_large = sum(tensor.nbytes for tensor in stored.values()) > MAX_SINGLE_FILE_BYTES
    outside = {v: t for v, t in stored.items() if is_large and _is_bulky(t)}
    for value, tensor in stored.items():
        if value not in outside and isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=value.name)
    if outside:
        _write_data_file(outside, path)
    path.write_bytes(ir.serde.serialize_model(copy).SerializeToString(deterministic=True))


def is_data_file(path: Path, model: Path) -> bool:
    return re.fullmatch(re.escape(model.name) + r"\.[0-9a-f]{16}\.data", path.name) is not None


def _is_bulky(tensor: ir.TensorProtocol) -> bool:
    return tensor.nbytes > _INLINE_BYTES and tensor.dtype.numpy().kind in _NUMPY_KINDS


def _write_data_file(tensors: Mapping[ir.Value, ir.TensorProtocol], model: Path) -> None:
    unnamed, digest, offsets = model.with_name(f"{model.name}.data"), hashlib.sha256(), []
    with unnamed.open("wb") as file:
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            data = np.ascontiguousarray(tensor.numpy()).data
            digest.update(data)
            file.write(data)
    name = unnamed.rename(model.with_name(f"{model.name}.{digest.hexdigest()[:16]}.data")).name
    for (value, tensor), offset in zip(tensors.items(), offsets, strict=True):
        value.const_value = _reference(value, tensor, name, offset)


def _reference(
    value: ir.Value, tensor: ir.TensorProtocol, file: str, offset: int
) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape)
    return ir.ExternalTensor(
        file, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
    )


def open_in_ort(
    model: ir.Model, *, config: Mapping[str, str] | None = None, **options: Any
) -> OrtSession:
    """Load a model without writing a file. `options` are those of `OrtSession`."""
    bare = model.clone()
    settings = dict(config or {})
    weights: dict[str, Array] = {}
    for name, value in bare.graph.initializers.items():
        tensor = value.const_value
        if tensor is None or not (value.uses() or value.is_graph_output()):
            continue
        if not _is_bulky(tensor):
            if isinstance(tensor, ir.ExternalTensor):
                value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=name)
        elif isinstance(tensor, ir.ExternalTensor):
            settings["session.model_external_initializers_file_folder_path"] = str(tensor.base_dir)
        else:
            # Handed over beside the graph, which saves a copy and avoids protobuf's 2 GB limit.
            weights[name] = np.ascontiguousarray(tensor.numpy())
            value.const_value = _reference(value, tensor, "memory", 0)
    content = ir.serde.serialize_model(bare).SerializeToString()
    return OrtSession(content, config=settings, weights=weights, **options)
