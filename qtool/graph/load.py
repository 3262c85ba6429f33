"""Reading a model file, and refusing one that is not a sound ONNX model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from qtool.errors import QtoolError, brief
from qtool.files import StrPath, sha256_of
from qtool.signature import TensorSpec

MAX_TENSOR_ELEMENTS = 1 << 34
MAX_SUBGRAPH_DEPTH = 16

_QUANTIZED_OPS = {
    "ConvInteger",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "DynamicQuantizeMatMul",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinearConv",
    "QLinearMatMul",
    "QuantizeLinear",
}


@dataclass(frozen=True)
class ModelFile:
    """A model and where it came from. Rewrite `model.clone()`, which shares the weights."""

    path: Path
    model: ir.Model
    files: tuple[Path, ...]
    """The model file, then its external data files."""

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs that need data: a weight that is also listed as an input is left out."""
        return tuple(spec_of(v) for v in self.model.graph.inputs if not v.is_initializer())

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(spec_of, self.model.graph.outputs))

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
        return not _QUANTIZED_OPS.isdisjoint(self.op_types)


def load_model(path: StrPath) -> ModelFile:
    """Read a model. External weights stay on disk until they are used."""
    path = Path(path)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise QtoolError(
            f"Cannot read the model {path}: {error.strerror}. Check the path."
        ) from None
    if content.startswith(b"version https://git-lfs"):
        raise QtoolError(f"{path} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    try:
        proto = onnx.ModelProto.FromString(content)
        del content
        if not proto.HasField("graph") or not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no graph, no outputs or no operator set")
        _check_graph(proto.graph, depth=0)
        model = ir.serde.deserialize_model(proto)
        _check_wiring(model)
    except QtoolError:
        raise
    except Exception as error:  # protobuf and onnx-ir raise many kinds for a damaged file
        raise QtoolError(
            f"{path} is not a valid ONNX model ({brief(error, 200)}). "
            "It may be truncated or in another format: export or copy it again."
        ) from error
    return ModelFile(path, model, (path, *_attach_external_data(model, path)))


def spec_of(value: ir.Value) -> TensorSpec:
    is_tensor = isinstance(value.type, ir.TensorType)
    dtype = value.dtype.numpy() if is_tensor and value.dtype else None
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


def _bodies(model: ir.Model) -> Iterator[ir.Graph]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


def _check_graph(graph: onnx.GraphProto, depth: int) -> None:
    if depth > MAX_SUBGRAPH_DEPTH:
        raise QtoolError(
            f"The model nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep, which qtool refuses. "
            "Flatten its If and Loop nodes."
        )
    attributes = [a for node in graph.node for a in node.attribute]
    for tensor in (*graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
        if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > MAX_TENSOR_ELEMENTS:
            raise ValueError(f"tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    for attribute in attributes:
        for body in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
            _check_graph(body, depth + 1)


def _check_wiring(model: ir.Model) -> None:
    for graph in _bodies(model):
        for value in (*(v for node in graph for v in node.inputs), *graph.outputs):
            if (
                value is None
                or value.producer()
                or value.is_graph_input()
                or value.is_initializer()
            ):
                continue
            raise ValueError(f"nothing produces the tensor {value.name!r}")
    model.graph.sort()


def _attach_external_data(model: ir.Model, path: Path) -> list[Path]:
    folder = path.absolute().parent
    # Model caches link a folder's files into one store, so the model's real folder counts too.
    homes = (folder.resolve(), path.resolve().parent)
    files: dict[Path, None] = {}
    for tensor in tensors_of(model):
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        tensor.base_dir = folder
        file = path.parent / tensor.location
        try:
            if not any(file.resolve().is_relative_to(home) for home in homes):
                raise QtoolError(
                    f"{path} keeps weights in {tensor.location!r}, outside its own folder, which "
                    "qtool refuses. Save the model again with its data file beside it."
                )
            size = file.stat().st_size if file.is_file() else -1
        except (OSError, ValueError):
            size = -1
        if not 0 <= (tensor.offset or 0) <= size - tensor.nbytes:
            raise QtoolError(
                f"{path} keeps weights in {tensor.location!r}, which is missing or truncated. "
                "Copy that file beside the model."
            )
        files[file] = None
    return list(files)
