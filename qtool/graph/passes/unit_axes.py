"""Drop the leading axes of size 1 from a matrix or a table, so that it is a plain one."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from qtool.graph.derived import reshaped
from qtool.graph.edit import Editor
from qtool.graph.query import attribute, is_op, operand, rank, weight_of


def drop_unit_axes(editor: Editor) -> bool:
    changed = False
    for node in list(editor.model.graph.all_nodes()):
        for index in (0, 1) if is_op(node, "MatMul") else (0,) if is_op(node, "Gather") else ():
            weight = weight_of(node, index)
            if weight is None or (lost := _axes_lost(node, index, weight.shape.numpy())) is None:
                continue
            matrix = reshaped(weight, weight.shape.numpy()[-2:])
            node.replace_input_with(index, editor.constant(f"{node.name}_matrix", matrix))
            node.attributes.pop("axis", None)
            if lost:
                _unsqueeze_result(editor, node, lost)
            changed = True
    return changed


def _axes_lost(node: ir.Node, index: int, shape: Sequence[int]) -> int | None:
    """How many leading axes the result loses with the weight's, or None if they must stay."""
    units = len(shape) - 2
    if not units or math.prod(shape[:units]) != 1:
        return None
    if node.op_type == "Gather":
        return units if attribute(node, "axis", 0) in (units, -2) else None
    other = rank(operand(node, 1 - index))
    return None if other is None else max(len(shape) - max(other, 2), 0)


def _unsqueeze_result(editor: Editor, node: ir.Node, count: int) -> None:
    result = node.outputs[0]
    axes = editor.ints(f"{node.name}_axes", *range(count))
    whole = editor.add(node, "Unsqueeze", [result, axes], f"{result.name}_squeezed")
    editor.move_readers(result, whole, keep=[maker] if (maker := whole.producer()) else [])
    result.shape = None
