"""A normalised model in the form that is quantized for the NPU. It computes the same floats."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.npu.composites import fuse_curves, fuse_norms
from qtool.graph.npu.detours import Twins, take_detours
from qtool.graph.npu.respellings import matmuls_to_gemms, respell_operators
from qtool.graph.npu.scalings import Scaling, fold_scalings
from qtool.graph.npu.static_shapes import Shapes, fix_shapes, infer_all_shapes
from qtool.graph.passes.identities import remove_identities
from qtool.graph.passes.opset import allow_16_bits
from qtool.graph.passes.trained_scales import trained_scales
from qtool.graph.query import attribute

_TRUE_POOL_SIZES_OPSET = 22  # before it, ONNX infers one window too many for some pools


class NpuForm(NamedTuple):
    model: ir.Model
    twins: Twins
    scalings: dict[str, Scaling]
    """By layer."""


def npu_form(
    normalised: ir.Model,
    shapes: Shapes,
    has_channels: Callable[[ir.Value], bool] = lambda value: True,
) -> NpuForm:
    """A tensor that keeps its name keeps its values, so a calibration still describes it."""
    model = normalised.clone()
    allow_16_bits(model)
    if any(attribute(node, "ceil_mode", 0) for node in model.graph):
        model.opset_imports[""] = max(model.opset_imports[""], _TRUE_POOL_SIZES_OPSET)
    fix_shapes(model, shapes)
    model.meta["trained_scales"] = trained_scales(normalised)
    notes = {node.name: node.meta for node in normalised.graph}
    for node in model.graph:
        node.meta.update(notes.get(node.name, {}))
    editor = Editor(model)
    for rewrite in (respell_operators, remove_identities, fuse_norms, fuse_curves):
        infer_all_shapes(model)
        rewrite(editor)
        editor.tidy()
    scalings = fold_scalings(editor, has_channels)
    twins = take_detours(editor)
    infer_all_shapes(model)
    twins |= matmuls_to_gemms(editor)
    editor.tidy()
    infer_all_shapes(model)
    return NpuForm(model, twins, scalings)
