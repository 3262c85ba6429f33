"""The one form of a float model that calibration observes and quantization rewrites."""

from collections.abc import Callable

import onnx_ir as ir

from qtool.errors import QtoolError, brief
from qtool.graph.edit import Editor
from qtool.graph.load import ModelFile, spec_of
from qtool.graph.passes.affine import fold_affine
from qtool.graph.passes.branch_weights import share_branch_weights
from qtool.graph.passes.channel_order import keep_channels_first
from qtool.graph.passes.compact import share_equal_constants
from qtool.graph.passes.einsum import einsums_to_matmuls
from qtool.graph.passes.flatten import flatten_graph
from qtool.graph.passes.float32 import compute_in_float32
from qtool.graph.passes.fold_constants import fold_constants
from qtool.graph.passes.fused import split_fused_layers
from qtool.graph.passes.gemm import normalise_gemms, normalise_matmuls
from qtool.graph.passes.hard_swish import fuse_hard_swish
from qtool.graph.passes.identities import remove_identities
from qtool.graph.passes.linear_models import linear_models_to_gemms
from qtool.graph.passes.opset import upgrade_opset
from qtool.graph.passes.pad import fold_pads
from qtool.graph.passes.reductions import keep_reduced_axes
from qtool.graph.passes.trained_scales import take_in_trained_scales
from qtool.graph.passes.unit_axes import drop_unit_axes
from qtool.graph.shapes import infer_shapes, skeleton
from qtool.graph.validate import check_wiring
from qtool.resources import ONE_THREAD
from qtool.runtime import OrtSession

PASSES: tuple[Callable[[Editor], bool | None], ...] = (
    flatten_graph,
    remove_identities,
    upgrade_opset,
    fold_constants,
    take_in_trained_scales,
    compute_in_float32,
    share_branch_weights,
    split_fused_layers,
    linear_models_to_gemms,
    einsums_to_matmuls,
    drop_unit_axes,
    fold_pads,
    normalise_matmuls,
    normalise_gemms,
    share_equal_constants,
    fold_affine,
    fuse_hard_swish,
    keep_reduced_axes,
    keep_channels_first,
)


def normalise(file: ModelFile) -> ir.Model:
    """A rewritten copy with float32 arithmetic, and with types and shapes filled in."""
    if file.is_fully_quantized:
        raise QtoolError(
            f"{file.path} is already quantized. Give the float model that it was made from."
        )
    model = _run_passes(file, load_after_each=False)
    # With its optimiser on, ONNX Runtime also finds the faults that folding brings to light.
    if _refusal(model) and not _refusal(file.model, optimise=True):
        _run_passes(file, load_after_each=True)
    return model


def _run_passes(file: ModelFile, *, load_after_each: bool) -> ir.Model:
    model = file.model.clone()
    for rewrite in PASSES:
        try:
            editor = Editor(model)
            if rewrite(editor):
                editor.tidy()
                infer_shapes(model)
            _check(model, file)
            if load_after_each and (refusal := _refusal(model)):
                raise ir.passes.PostconditionError(refusal)
        except (QtoolError, OSError):  # the model is past a limit, or its weights cannot be read
            raise
        except Exception as error:
            message = f"The pass {rewrite.__name__} failed: {brief(error)}"
            raise ir.passes.PassError(message) from error
    return model


def _check(model: ir.Model, file: ModelFile) -> None:
    for graph in model.graphs():
        check_wiring(graph)
    ports = [*map(spec_of, (*model.graph.inputs, *model.graph.outputs))]
    for old, new in zip((*file.inputs, *file.outputs), ports, strict=True):
        # A type or a shape that the file leaves open may be filled in.
        is_retyped = old.dtype is not None and old.dtype != new.dtype
        if old.name != new.name or is_retyped or old.shape not in (None, new.shape):
            raise ir.passes.PostconditionError(f"it changed the interface from {old} to {new}")


def _refusal(model: ir.Model, *, optimise: bool = False) -> str | None:
    """Why ONNX Runtime does not load the graph. This is quick, as the weights are left out."""
    content = skeleton(model).SerializeToString()
    try:
        OrtSession(content, what="its result", resources=ONE_THREAD, optimise=optimise)
    except QtoolError as error:
        return str(error)
    return None
