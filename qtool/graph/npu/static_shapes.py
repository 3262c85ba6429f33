"""Give a model's inputs fixed sizes, and work out all that follows from those."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.passes.fold_constants import fold_constants
from qtool.graph.query import attribute, is_op, is_static, scalar, sizes_of
from qtool.graph.shapes import infer_shapes

Shapes = Mapping[str, Sequence[int]]


def fix_shapes(model: ir.Model, shapes: Shapes) -> None:
    """In place. A size that depends on the data stays open."""
    graph, editor = model.graph, Editor(model)
    for value in graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[str(value.name)])
    declared = {value: value.shape for value in graph.outputs}
    for value in (value for node in graph for value in node.outputs):
        value.shape = None
    while True:
        infer_all_shapes(model)
        before = set(graph)
        for node in list(graph):
            _settle(editor, node)
        editor.tidy()
        fold_constants(editor)
        if set(graph) == before:
            break
    for value, shape in declared.items():
        if value.shape is None:
            value.shape = shape


def infer_all_shapes(model: ir.Model) -> None:
    """Also those of the outputs, which `infer_shapes` leaves as they were declared."""
    outputs = list(model.graph.outputs)
    model.graph.outputs.clear()
    infer_shapes(model)
    model.graph.outputs.extend(outputs)


def _settle(editor: Editor, node: ir.Node) -> None:
    """Readers get a constant in place of a known shape, and the branch in place of a known If."""
    results: Sequence[ir.Value] = ()
    if is_op(node, "Shape", "Size") and is_static(node.inputs[0]):
        sizes = sizes_of(node.inputs[0])[attribute(node, "start") : attribute(node, "end")]
        found = np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)
        results = [editor.constant(f"{node.outputs[0].name}_fixed", found)]
    elif is_op(node, "If") and (holds := scalar(node.inputs[0])) is not None:
        branch: ir.Graph = attribute(node, "then_branch" if holds else "else_branch")
        results, nodes = list(branch.outputs), list(branch)
        branch.outputs.clear()
        branch.remove(nodes)
        editor.model.graph.extend(nodes)
    for old, new in zip(node.outputs, results, strict=False):
        editor.move_readers(old, editor.add(node, "Identity", [new], f"{old.name}_settled"))
