"""Reading a model for the engine, with its large weights left where they are until needed.

An ordinary file is read here with neither a second copy of its weights nor onnx-ir, which together
would take more memory than the loaded model. Any other file, sound or not, goes to `load_model`.
"""

import math
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qtool.engine.graph import KEPT_BYTES, Graph, Stored
from qtool.engine.importer import bodies_of, dtype_of, import_graph
from qtool.engine.lower import MODEL_FAULTS
from qtool.engine.ops.elementwise import is_plain
from qtool.files import StrPath
from qtool.graph.limits import MAX_TENSOR_ELEMENTS
from qtool.signature import Array

if TYPE_CHECKING:
    import onnx_ir as ir

    from qtool.graph.load import ModelFile

# Field numbers in ModelProto, GraphProto and TensorProto.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_ORDINARY_DEPTH = 4
_SPARSE = onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS


@dataclass(frozen=True)
class Source:
    proto: onnx.ModelProto
    """Without local functions, and without the initializers that are in `stored`."""
    stored: dict[str, Stored]
    files: tuple[Path, ...] = ()

    @property
    def opsets(self) -> dict[str, int]:
        imports = self.proto.opset_import
        return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in imports}

    def graph(self) -> Graph:
        return import_graph(self.proto.graph, self.opsets.get("", 1), self.stored)


@contextmanager
def opened(model: "StrPath | ModelFile") -> Iterator[Source]:
    """The weights can be read until the block ends."""
    with ExitStack() as stack:
        if isinstance(model, str | os.PathLike):
            source = None
            with suppress(OSError, DecodeError, *MODEL_FAULTS):
                source = _read_ordinary(stack.enter_context(open(model, "rb")), Path(model))
            if source is not None:
                yield source
                return
            from qtool.graph.load import load_model

            model = load_model(model)
        yield source_of(model.model, model.files)


def source_of(model: "ir.Model", files: tuple[Path, ...] = ()) -> Source:
    import onnx_ir as ir

    bare, stored = inlined_copy(model), {}
    for name, value in list(bare.graph.initializers.items()):
        if (tensor := value.const_value) is not None:
            stored[name] = Stored(tuple(tensor.shape.numpy()), tensor.dtype.numpy(), tensor.numpy)
            del bare.graph.initializers[name]
    return Source(ir.serde.serialize_model(bare), stored, files)


def inlined_copy(model: "ir.Model") -> "ir.Model":
    """It shares the weights."""
    from onnx_ir.passes.common import InlinePass

    return InlinePass()(model.clone()).model if model.functions else model.clone()


def _read_ordinary(file: BinaryIO, path: Path) -> Source | None:
    proto, stored = onnx.ModelProto(), {}
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        rest, graphs = _without(content, 0, len(content), _GRAPH, 0)
        proto.MergeFromString(rest)
        for graph in graphs:
            rest, large = _without(content, *graph, _INITIALIZER, KEPT_BYTES)
            proto.graph.MergeFromString(rest)
            for span in large:
                header, data = _without(content, *span, _RAW_DATA, 0)
                tensor = onnx.TensorProto.FromString(header)
                shape, dtype = tuple(tensor.dims), dtype_of(tensor.data_type)
                if len(data) != 1 or not is_plain(dtype):
                    proto.graph.initializer.add().MergeFromString(content[slice(*span)])
                elif (
                    data[0][1] - data[0][0] == math.prod(shape) * dtype.itemsize and min(shape) > 0
                ):
                    read = partial(_read_array, file, data[0][0], shape, dtype)
                    stored[tensor.name] = Stored(shape, dtype, read)
                else:
                    return None
    complete = proto.graph.output and proto.opset_import and not proto.functions
    is_ordinary = complete and _is_ordinary(proto.graph, {"", *stored}, 0)
    return Source(proto, stored, (path,)) if is_ordinary else None


def _is_ordinary(graph: onnx.GraphProto, outer: set[str], depth: int) -> bool:
    """Whether each tensor is made once before it is read, and all data is in the file."""
    tensors = list(graph.initializer)
    known = {*outer, *(value.name for value in graph.input), *(t.name for t in tensors)}
    for node in graph.node:
        made = [name for name in node.output if name]
        if not known.issuperset(node.input) or not known.isdisjoint(made):
            return False
        if node.attribute:
            is_rare = any(a.tensors or a.graphs or a.type in _SPARSE for a in node.attribute)
            if is_rare or node.op_type == "Loop":  # whose count of turns has a limit
                return False
            tensors += [attribute.t for attribute in node.attribute if attribute.HasField("t")]
            for body in bodies_of(node).values():
                if depth == _ORDINARY_DEPTH or not _is_ordinary(body, known, depth + 1):
                    return False
        known.update(made)
    if graph.sparse_initializer or any(t.data_location or _is_odd(t.dims) for t in tensors):
        return False
    return all(value.name and value.name in known for value in graph.output)


def _is_odd(shape: Sequence[int]) -> bool:
    return min(shape, default=0) < 0 or math.prod(shape) > MAX_TENSOR_ELEMENTS


def _read_array(file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    file.seek(offset)
    return np.fromfile(file, dtype, math.prod(shape)).reshape(shape)


def _without(
    content: mmap.mmap, start: int, end: int, number: int, least: int
) -> tuple[bytes, list[tuple[int, int]]]:
    """A protobuf message minus its fields of this number and size; and where their data lies."""
    position = start

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte = content[position]
            position, value = position + 1, value | (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number has no end")

    kept, removed = [], []
    while position < end:
        field, (found, kind) = position, divmod(varint(), 8)
        length = varint() * (kind == 2) if kind in (0, 2) else {1: 8, 5: 4}[kind]
        position += length
        if position > end:
            raise ValueError("a field runs past its message")
        if (found, kind) == (number, 2) and length >= least:
            kept.append(content[start:field])
            removed.append((position - length, position))
            start = position
    return b"".join([*kept, content[start:end]]), removed
