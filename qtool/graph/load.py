"""Reading a model file, and refusing one that is not a sound ONNX model."""

import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from qtool.errors import QtoolError, brief, raise_if_out_of_memory
from qtool.files import StrPath, sha256_of
from qtool.graph.edit import Editor
from qtool.graph.external import by_value, in_model_file, mapped
from qtool.graph.folder import model_in
from qtool.graph.operators import INTEGER_OPS, operator_of
from qtool.graph.outline import IN_THE_MODEL_FILE, outline
from qtool.graph.query import input_at, producer
from qtool.graph.repair import repair_proto
from qtool.graph.validate import Unreadable, check_loops, check_proto, check_wiring
from qtool.signature import TensorSpec

PROTOBUF_BYTES = 1 << 31
_Parser = Callable[[memoryview, Path], onnx.ModelProto]
_QUANTIZED_OPS = {
    *INTEGER_OPS,
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "MatMulNBits",
    "QuantizeLinear",
}


@dataclass(frozen=True)
class ModelFile:
    """A model and where it came from. Rewrite `model.clone()`, which shares the weights."""

    path: Path
    model: ir.Model
    files: tuple[Path, ...]
    """The model file, then its external data files."""
    differs_from_file: bool = False
    """The model was edited after loading, so a runtime must be given the model, not the file."""
    folder: Path | None = None
    """The folder that was given in place of the file."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that need data: a weight that is also listed as an input is left out."""
        return tuple(spec_of(v) for v in self.model.graph.inputs if not v.is_initializer())

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec_of, self.results))

    @property
    def results(self) -> tuple[ir.Value, ...]:
        """The outputs that are judged."""
        return tuple(self.model.graph.outputs)

    @property
    def generates(self) -> Literal["continuation", "answer"] | None:
        """A decoder continues its input. An encoder-decoder writes a text of its own for it."""
        return None

    @property
    def parts(self) -> tuple["ModelFile", ...]:
        """One for each .onnx file. Only a generative model has several."""
        return (self,)

    @property
    def opener(self) -> Callable[[Path], "ModelFile"]:
        """Opens a copy of this model, or a quantized version, from its first file."""
        return load_model

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self.files)

    @cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.op_type for graph in _bodies(self.model) for node in graph)

    @property
    def is_quantized(self) -> bool:
        is_ours = "qtool.plan" in self.model.metadata_props
        return is_ours or not _QUANTIZED_OPS.isdisjoint(self.op_types)

    @property
    def is_fully_quantized(self) -> bool:
        """False if a layer still has float weights, as after training with quantizers."""
        if not self.is_quantized or "qtool.plan" in self.model.metadata_props:
            return self.is_quantized
        nodes = (node for graph in _bodies(self.model) for node in graph)
        return not any(
            _is_stored_float(input_at(n, i)) for n in nodes for i in operator_of(n).weights
        )


def load_model(path: StrPath) -> ModelFile:
    """Read a model, or the one in a folder. External weights stay on disk until they are used."""
    return _load(path, _parsed)


def load_outline(path: StrPath) -> ModelFile:
    """As `load_model`, but all large weights stay on disk. Read them soon, and do not save it."""
    return _load(path, lambda content, path: _parsed(content, path, outline))


def _load(path: StrPath, parse: _Parser) -> ModelFile:
    folder = Path(path) if os.path.isdir(path) else None
    path = model_in(folder) if folder else Path(path)
    proto = _read(path, parse)
    try:
        is_renamed = repair_proto(proto)
        check_proto(proto)
        model = _deserialized(proto)
        for graph in _bodies(model):
            check_wiring(graph)
    except Unreadable as error:
        raise QtoolError(f"qtool cannot read {path} ({error}). Export the model again.") from error
    files = (path, *_attach_external_data(model, path))
    for graph in _bodies(model):
        check_loops(graph)
    return ModelFile(path, model, files, _avoid_ort_failures(model) or is_renamed, folder)


def _read(path: Path, parse: _Parser) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            if not path.is_file() or not os.fstat(file.fileno()).st_size:
                return parse(memoryview(b""), path)
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise QtoolError(
            f"Cannot read the model {path}: {error.strerror}. Check the path."
        ) from None
    with pages, memoryview(pages) as content:
        return parse(content, path)


def _parsed(
    content: memoryview,
    path: Path,
    part: Callable[[memoryview], bytes | memoryview] = lambda whole: whole,
) -> onnx.ModelProto:
    if len(content) >= PROTOBUF_BYTES:
        raise QtoolError(
            f"{path} is over 2 GiB, which no ONNX file can be. Give the small .onnx file that "
            "goes with it, or export the model again with external data."
        )
    if bytes(content[:32]).startswith(b"version https://git-lfs"):
        raise QtoolError(f"{path} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    if bytes(content[4:8]) == b"ORTM":
        raise QtoolError(f"{path} is in ONNX Runtime's own format. Give the .onnx file instead.")
    try:
        proto = onnx.ModelProto.FromString(part(content))  # type: ignore[arg-type]
        if not proto.HasField("graph"):
            raise DecodeError("it has no graph")
    except DecodeError as error:
        raise_if_out_of_memory(error)
        raise QtoolError(
            f"{path} is not a valid ONNX model ({brief(error, 200)}). "
            "It may be truncated or in another format: export or copy it again."
        ) from error
    return proto


def _deserialized(proto: onnx.ModelProto) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(proto)
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise_if_out_of_memory(cause)
        raise Unreadable(brief(cause, 200)) from error
    return model


def spec_of(value: ir.Value) -> TensorSpec:
    is_tensor = isinstance(value.type, ir.TensorType)
    # NumPy has no bfloat16, so data for it is float32.
    kind = ir.DataType.FLOAT if value.dtype == ir.DataType.BFLOAT16 else value.dtype
    dtype = kind.numpy() if is_tensor and kind else None
    if value.shape is None:
        return TensorSpec(str(value.name), dtype, None)
    # Some exporters write -1 for an open size.
    shape = tuple((d if d >= 0 else None) if isinstance(d, int) else d.value for d in value.shape)
    return TensorSpec(str(value.name), dtype, shape)


def tensors_of(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Every stored tensor: initializers and attributes, at any depth."""
    for graph in _bodies(model):
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        for attribute in (a for node in graph for a in node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield attribute.as_tensor()


def _is_stored_float(value: ir.Value | None) -> bool:
    while node := producer(value, "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose"):
        value = node.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor is not None and len(tensor.shape) > 1 and tensor.dtype.is_floating_point()


def _bodies(model: ir.Model) -> Iterator[ir.Graph]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


def _avoid_ort_failures(model: ir.Model) -> bool:
    """Rewrite what ONNX allows and ONNX Runtime does not survive."""
    repeats = [node for graph in _bodies(model) for node in _name_repeats(graph)]
    if repeats:
        editor = Editor(model)
        for node in repeats:
            node.name = editor.fresh(str(node.name))
    # An absent bias that is written as "" crashes its optimiser.
    norms = [n for graph in _bodies(model) for n in graph if n.op_type == "LayerNormalization"]
    blank = [node for node in norms if len(node.inputs) == 3 and node.inputs[2] is None]
    for node in blank:
        node.resize_inputs(2)
    return bool(blank or repeats)


def _name_repeats(graph: ir.Graph) -> list[ir.Node]:
    first: dict[str, ir.Node] = {}
    return [node for node in graph if node.name and first.setdefault(node.name, node) is not node]


def _attach_external_data(model: ir.Model, path: Path) -> list[Path]:
    """Only the main graph's weights keep their paths. Nodes and subgraphs are also handed to ONNX
    Runtime on their own, and it would look for their files in the working directory."""
    files: dict[Path, None] = {}

    def attached(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        if tensor.location == IN_THE_MODEL_FILE:
            return in_model_file(tensor, path)
        found = mapped(tensor, path)
        files[path.parent / found.location] = None
        return found

    for graph in _bodies(model):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                tensor = attached(value.const_value)
                value.const_value = tensor if graph is model.graph else by_value(tensor)
    holders = [node.attributes for graph in _bodies(model) for node in graph]
    for attributes in (*holders, *(function.attributes for function in model.functions.values())):
        for name, attribute in list(attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                attributes[name] = ir.AttrTensor(name, by_value(attached(attribute.value)))
    return list(files)
