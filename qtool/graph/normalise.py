"""The one form of a float model that calibration observes and quantization rewrites."""

import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.graph.edit import Editor
from qtool.graph.load import ModelFile
from qtool.graph.passes import simplify
from qtool.graph.passes.affine import fold_affine
from qtool.graph.passes.float16 import widen_float16
from qtool.graph.passes.gemm import normalise_gemms, normalise_matmuls
from qtool.graph.passes.hard_swish import fuse_hard_swish
from qtool.graph.passes.opset import upgrade_opset
from qtool.graph.passes.pad import fold_pads
from qtool.graph.passes.reductions import keep_reduced_axes
from qtool.graph.shapes import infer_shapes

VERSION = 1
"""Raise this when a pass changes which tensors exist or what they hold: calibrations record it."""


def normalise(file: ModelFile) -> ir.Model:
    """A rewritten copy with float32 arithmetic, and with types and shapes filled in."""
    if file.is_quantized:
        raise QtoolError(
            f"{file.path} is already quantized. Give the float model that it was made from."
        )
    model = file.model.clone()
    simplify(model)
    infer_shapes(model)
    model = upgrade_opset(model)
    for rewrite in (
        widen_float16,
        fold_pads,
        normalise_matmuls,
        normalise_gemms,
        fold_affine,
        fuse_hard_swish,
        keep_reduced_axes,
    ):
        editor = Editor(model)
        if rewrite(editor):
            editor.tidy()
            infer_shapes(model)
    return model
