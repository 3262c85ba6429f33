"""Where a quantized file gives the right results, judged from its own content."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from qtool.engine.survey import integer_layers
from qtool.errors import some_of
from qtool.graph.load import ModelFile
from qtool.graph.passes.flatten import flatten
from qtool.graph.passes.reductions import drops_axes, fusable_before
from qtool.graph.query import constant, input_at, is_op
from qtool.graph.shapes import infer_shapes
from qtool.quantization import pairs

_WEIGHTS, _WEIGHT_SCALE = 3, 4  # the inputs of QLinearConv and QLinearMatMul


@dataclass(frozen=True)
class Finding:
    topic: Literal["saturation", "openvino", "batch"]
    is_safe: bool
    text: str
    """Whole sentences, with the fix if it is not safe."""


def portability(file: ModelFile, saturating: Sequence[str] | None = None) -> list[Finding]:
    """One finding for each topic. `saturating` names those layers, if they are known already."""
    model = file.model.clone()
    flatten(model)
    if saturating is None:
        saturating = [name for name, (risky, _) in saturating_channels(model).items() if risky]
    if any(map(drops_axes, model.graph.all_nodes())):
        infer_shapes(model)
    nodes = list(model.graph.all_nodes())
    return [_saturation(saturating), _openvino(nodes), _batch(nodes)]


def saturating_channels(model: ir.Model) -> dict[str, tuple[int, int]]:
    """For each integer layer, how many of how many output channels can overflow a 16-bit sum."""
    counts = {}
    for layer in integer_layers(model):
        risky = np.zeros(0, bool)
        if layer.filters is not None and layer.filters.dtype == np.int8:
            risky = pairs.largest_pair_sums(layer.filters) > pairs.PAIR_LIMIT
        counts[layer.name] = int(risky.sum()), risky.size
    return counts


def _saturation(names: Sequence[str]) -> Finding:
    if not names:
        return Finding("saturation", True, "No layer can saturate on x86 without VNNI.")
    text = (
        f"{len(names)} layer{'s' * (len(names) > 1)} can saturate on x86 without VNNI: "
        f"{some_of(names)}. There, ONNX Runtime and OpenVINO can give wrong results with no "
        "error, while qtool's engine is exact. For a file that is safe on any CPU, quantize the "
        "float model with --target cpu."
    )
    return Finding("saturation", False, text)


def _openvino(nodes: Sequence[ir.Node]) -> Finding:
    """OpenVINO 2026.5 lays a QLinearConv's scales along its weights' input channels, and takes
    only one scale for a QLinearMatMul."""
    misread, refused = [], []
    for node in (n for n in nodes if is_op(n, "QLinearConv", "QLinearMatMul")):
        scale, weights = constant(input_at(node, _WEIGHT_SCALE)), input_at(node, _WEIGHTS)
        if scale is None or not scale.ndim:
            continue
        is_conv = node.op_type == "QLinearConv"
        inputs = list(weights.shape or ())[1:2] if weights else []
        if is_conv and inputs == [scale.size]:
            misread += [str(node.name)] * bool(np.ptp(scale))
        elif is_conv or scale.size > 1:
            refused.append(str(node.name))
    fix = "For OpenVINO, quantize the float model with --format qdq."
    if refused:
        text = f"OpenVINO 2026.5 cannot load the per-channel scales of {some_of(refused)}. {fix}"
    elif misread:
        text = (
            "OpenVINO 2026.5 gives wrong results with no error: it reads the per-channel scales "
            f"of {some_of(misread)} on the wrong axis. {fix}"
        )
    elif misfused := [str(node.name) for node in _misfused_reductions(nodes)]:
        text = (
            "OpenVINO 2026.5 can give wrong results with no error: it misapplies the per-channel "
            f"constants after {some_of(misfused)}. Quantize the float model again with this qtool."
        )
    else:
        return Finding("openvino", True, "It holds nothing that OpenVINO is known to misread.")
    return Finding("openvino", False, text)


def _misfused_reductions(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    for quantizer in (node for node in nodes if is_op(node, "QuantizeLinear")):
        if (fused := list(fusable_before(quantizer))) and drops_axes(fused[-1]):
            constants = (constant(value) for node in fused[:-1] for value in node.inputs)
            if any(values is not None and values.size > 1 for values in constants):
                yield fused[-1]


def _batch(nodes: Sequence[ir.Node]) -> Finding:
    if not any(node.op_type.startswith("DynamicQuantize") for node in nodes):
        text = "No range spans a call, so none makes a sample's result depend on its batch."
        return Finding("batch", True, text)
    text = (
        "A sample's result depends on its batch, since some ranges are taken over the whole call. "
        "To avoid that, quantize the float model with --activations auto."
    )
    return Finding("batch", False, text)
