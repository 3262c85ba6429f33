"""Rewrites that keep a model's meaning, one a file. Each edits a model in place."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.passes.flatten import flatten
from qtool.graph.passes.fold_constants import fold_constants
from qtool.graph.passes.identities import remove_identities


def simplify(model: ir.Model) -> None:
    """Leave no local function, Identity or constant expression, and no name used twice.

    Every constant becomes an initializer of the main graph. Quantized constants stay quantized.
    """
    flatten(model)
    editor = Editor(model)
    remove_identities(editor)
    fold_constants(editor)
    editor.tidy()
