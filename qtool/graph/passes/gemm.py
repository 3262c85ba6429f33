"""Give matrix products with a constant one form: the constant on the right, and plain Gemms."""

import numpy as np
import onnx_ir as ir

from qtool.graph.derived import scaled, transposed
from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant, input_at, is_op, operand, rank, weight_of


def normalise_matmuls(editor: Editor) -> bool:
    """`W @ x` becomes `(xᵀ @ Wᵀ)ᵀ`, and a MatMul of matrices a Gemm, which can hold a bias."""
    changed = False
    for node in list(editor.model.graph.all_nodes()):
        if not is_op(node, "MatMul"):
            continue
        if _is_matrix(node, 0) and weight_of(node, 1) is None and (rank(node.inputs[1]) or 0) >= 2:
            _swap_factors(editor, node)
            changed = True
        if _is_matrix(node, 1) and rank(node.inputs[0]) == 2:
            node.meta.setdefault("original_op_type", node.op_type)  # which --exclude goes by
            node.op_type, changed = "Gemm", True
    return changed


def normalise_gemms(editor: Editor) -> bool:
    """Afterwards a Gemm with constant weights has no alpha, beta or transA, and a vector bias."""
    changed = False
    for node in list(editor.model.graph.all_nodes()):
        if not is_op(node, "Gemm") or not (_is_matrix(node, 0) or _is_matrix(node, 1)):
            continue
        if not _is_matrix(node, 1):
            _split_off_addend(editor, node)
            flags = attribute(node, "transB", 0), attribute(node, "transA", 0)
            _swap_factors(editor, node, transpose_operands=False)
            for name, flag in zip(("transA", "transB"), flags, strict=True):
                node.attributes[name] = ir.AttrInt64(name, 1 - flag)
        _plain_gemm(editor, node)
        changed = True
    return changed


def _is_matrix(node: ir.Node, index: int) -> bool:
    weight = weight_of(node, index)
    return weight is not None and len(weight.shape) == 2


def _swap_factors(editor: Editor, node: ir.Node, *, transpose_operands: bool = True) -> None:
    left, right, result = operand(node, 0), operand(node, 1), node.outputs[0]
    axes = rank(right) or 2
    order = [*range(axes - 2), axes - 1, axes - 2]
    if transpose_operands:
        weight = weight_of(node, 0)
        assert weight is not None
        left = editor.constant(f"{left.name}_transposed", transposed(weight))
        right = editor.add(node, "Transpose", [right], f"{right.name}_transposed", perm=order)
        right.type, right.shape = ir.TensorType(weight.dtype), ir.Shape([None] * axes)
    node.replace_input_with(0, right)
    node.replace_input_with(1, left)
    back = editor.add(node, "Transpose", [result], f"{result.name}_transposed", perm=order)
    editor.move_readers(result, back, keep=[maker] if (maker := back.producer()) else [])
    result.shape = None


def _plain_gemm(editor: Editor, node: ir.Node) -> None:
    weight = weight_of(node, 1)
    assert weight is not None
    if attribute(node, "transA", 0):
        rows = editor.add(node, "Transpose", [node.inputs[0]], f"{node.name}_rows", perm=[1, 0])
        node.replace_input_with(0, rows)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        node.replace_input_with(1, editor.constant(f"{weight.name}_scaled", scaled(weight, alpha)))
    width = weight.shape.numpy()[0 if attribute(node, "transB", 0) else 1]
    bias, beta = constant(input_at(node, 2)), attribute(node, "beta", 1.0)
    if bias is None or bias.size not in (1, width) or bias.size != (1, *bias.shape)[-1]:
        _split_off_addend(editor, node)
    elif beta != 1 or bias.shape != (width,):
        vector = np.broadcast_to(bias.ravel() * np.float32(beta), width).copy()
        node.replace_input_with(2, editor.constant(f"{node.name}_bias", vector))
    for name in ("alpha", "beta", "transA"):
        node.attributes.pop(name, None)


def _split_off_addend(editor: Editor, node: ir.Node) -> None:
    addend, result = input_at(node, 2), node.outputs[0]
    if addend is None:
        return
    if (beta := attribute(node, "beta", 1.0)) != 1:
        factor = editor.constant(f"{node.name}_beta", np.float32(beta))
        addend = editor.add(node, "Mul", [addend, factor], f"{node.name}_addend")
    node.resize_inputs(2)
    total = editor.add(node, "Add", [result, addend], f"{result.name}_product")
    editor.move_readers(result, total, keep=[maker] if (maker := total.producer()) else [])
