"""Turning a model in memory into a file, or into an ONNX Runtime session."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.runtime import OrtSession
from qtool.signature import Array

_INLINE_BYTES = 4096
_NUMPY_KINDS = "fiu"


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
        if tensor.nbytes <= _INLINE_BYTES or tensor.dtype.numpy().kind not in _NUMPY_KINDS:
            if isinstance(tensor, ir.ExternalTensor):
                value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=name)
        elif isinstance(tensor, ir.ExternalTensor):
            settings["session.model_external_initializers_file_folder_path"] = str(tensor.base_dir)
        else:
            # Handed over beside the graph, which saves a copy and avoids protobuf's 2 GB limit.
            weights[name] = np.ascontiguousarray(tensor.numpy())
            value.const_value = ir.ExternalTensor(
                "memory", 0, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape), name=name
            )
    content = ir.serde.serialize_model(bare).SerializeToString()
    return OrtSession(content, config=settings, weights=weights, **options)
