"""What a model takes, what it is made of, and how it will run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qtool.api.quantize import preview
from qtool.api.shapes import usual_shape
from qtool.api.suggest import Suggestion, image_layout, suggest
from qtool.data.conform import is_attention_mask
from qtool.errors import QtoolError
from qtool.evaluation.metadata import target_of
from qtool.evaluation.npu import placement
from qtool.evaluation.portability import Finding, portability, saturating_channels
from qtool.evaluation.results import NpuPlacement
from qtool.generation.model import open_model
from qtool.graph import ort_fusion
from qtool.graph.load import ModelFile, tensors_of
from qtool.graph.normalise import normalise
from qtool.graph.npu.form import npu_form
from qtool.graph.operators import COUNTED_OPS, INTEGER_OPS
from qtool.graph.passes.flatten import inline_functions
from qtool.notices import warn
from qtool.resources import ALL_CORES, Resources
from qtool.signature import TensorSpec

_LAYER_OPS = {*COUNTED_OPS, *INTEGER_OPS, "MatMulNBits"}


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None
    text: str
    layout: str = ""


@dataclass(frozen=True)
class PreviewedLayer:
    name: str
    op_type: str
    weights: int
    quantized: bool
    reason: str
    """Why it would stay float."""


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    op_type: str
    int8_in_qtool: bool
    onnxruntime_kernel: str | None
    """None if ONNX Runtime cannot load the model, or merged the layer into another."""
    int8_in_onnxruntime: bool
    reason: str
    """Why ONNX Runtime runs it in float."""
    saturating_channels: int
    """Output channels whose weights can overflow a 16-bit sum on x86 without VNNI."""
    channels: int


@dataclass(frozen=True)
class Inspection:
    path: str
    size_bytes: int
    parameters: int
    opset: int | None
    is_quantized: bool
    inputs: list[Port]
    outputs: list[Port]
    needs_feeds: bool
    """The inputs share no batch axis, so each call needs a file of its own."""
    suggestion: Suggestion | None
    """For a float model."""
    operators: dict[str, int]
    planned: list[PreviewedLayer]
    """For a float model."""
    layers: list[QuantizedLayer]
    """For a quantized one."""
    portability: list[Finding]
    """Where a quantized one gives the right results."""
    npu: NpuPlacement | None = None
    """For the qnn target. A float model is judged in the form that `quantize` would give it."""


def inspect(path: Path, resources: Resources = ALL_CORES, target: str | None = None) -> Inspection:
    """Without a `target`, a quantized file is checked for the one that it was made for."""
    file = open_model(path)
    needs_feeds = _lacks_batch_axis(file.inputs)
    graphs = (inline_functions(part.model.clone()).graph for part in file.parts)
    operators = Counter(node.op_type for graph in graphs for node in graph.all_nodes())
    layers = [x for part in file.parts if part.is_quantized for x in _layers(part, resources)]
    saturating = [layer.name for layer in layers if layer.saturating_channels]
    ports = file if file.folder else file.parts[0]  # a file may also be given whole calls
    return Inspection(
        path=str(path),
        size_bytes=file.size_bytes,
        parameters=sum(x.size for part in file.parts for x in tensors_of(part.model)),
        opset=file.model.opset_imports.get(""),
        is_quantized=file.is_quantized,
        inputs=[_port(spec, _layout(spec, needs_feeds)) for spec in ports.inputs],
        outputs=[_port(spec) for spec in ports.outputs],
        needs_feeds=needs_feeds,
        suggestion=None if file.is_fully_quantized else suggest(file, needs_feeds),
        operators=dict(operators.most_common()),
        planned=[] if file.is_quantized else _planned(file),
        layers=layers,
        portability=portability(file, saturating) if file.is_quantized else [],
        npu=_on_npu(file) if (target or target_of(file)) == "qnn" else None,
    )


def _on_npu(file: ModelFile) -> NpuPlacement:
    if file.is_quantized:
        return placement(file.model)
    plain = file.parts[0]
    shapes = {spec.name: usual_shape(spec) for spec in plain.inputs if spec.shape is not None}
    found = placement(npu_form(normalise(plain), shapes).model)
    return found.model_copy(update={"in_float16": []})


def _port(spec: TensorSpec, layout: str = "") -> Port:
    dtype = None if spec.dtype is None else str(spec.dtype)
    return Port(spec.name, dtype, spec.shape, str(spec), layout)


def _lacks_batch_axis(inputs: Sequence[TensorSpec]) -> bool:
    shapes = [spec.shape for spec in inputs if spec.shape is not None]
    sizes = {shape[0] if isinstance(shape[0], int) else None for shape in shapes if shape}
    return () in shapes or len(sizes - {1}) > 1 or len(sizes - {None}) > 1


def _layout(spec: TensorSpec, needs_feeds: bool) -> str:
    """What an input seems to be, going by its shape, type and name."""
    shape = spec.shape
    if spec.dtype is None or shape is None:
        return "not a tensor" if spec.dtype is None else "any shape"
    if not shape:
        return "one value for each call; needs --feeds"
    kind = ""
    if images := image_layout(spec):
        kind = f"{images}; "
    elif is_attention_mask(spec.name):
        kind = "attention mask; "
    elif len(shape) == 2 and spec.dtype.kind == "i":
        kind = "token ids or other indices; "
    if needs_feeds:
        return kind.removesuffix("; ")
    batch = f", {shape[0]} at a time" if isinstance(shape[0], int) else ""
    return f"{kind}samples on axis 0{batch}"


def _planned(file: ModelFile) -> list[PreviewedLayer]:
    return [
        PreviewedLayer(
            layer.name,
            layer.op_type,
            layer.weight_count,
            layer.treatment != "float",
            layer.reason if layer.treatment == "float" else "",
        )
        for layer in preview(file).nodes()
    ]


def _layers(file: ModelFile, resources: Resources) -> list[QuantizedLayer]:
    model = inline_functions(file.model.clone())
    marked = ort_fusion.mark(model)
    try:
        kernels, unknown = ort_fusion.kernels_by_mark(model, resources), "merged or removed"
    except QtoolError as error:
        warn(f"{error}")
        kernels, unknown = {}, "ONNX Runtime cannot load the model"
    saturating = saturating_channels(model)
    layers = []
    for mark, (name, node) in marked.items():
        if node.op_type not in _LAYER_OPS:
            continue
        kernel = kernels.get(mark)
        fused = (kernel or (node.op_type if kernels else "")) in INTEGER_OPS
        fused |= kernel == "MatMulNBits" and ort_fusion.rounds_by_block(node)
        reason = "" if fused else ort_fusion.why_float(node, kernel) if kernel else unknown
        facts = mark in saturating, kernel, fused, reason, *saturating.get(mark, (0, 0))
        layers.append(QuantizedLayer(name, node.op_type, *facts))
    return layers
