"""Write an Einsum of a tensor and a constant as a MatMul, between Transposes and Reshapes."""

import math
import re
from collections.abc import Sequence

import onnx_ir as ir

from qtool.graph.derived import reshaped, transposed
from qtool.graph.edit import Editor
from qtool.graph.passes.respell import Respelling
from qtool.graph.query import attribute, is_op, operand, rank, weight_of

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
_EQUATION = re.compile(rf"{_TERM},{_TERM}(?:->{_TERM})?")

Axes = list[str]
"""A label for each axis: its letter, or a number for one that the ellipsis stands for."""


def einsums_to_matmuls(editor: Editor) -> bool:
    nodes = [node for node in editor.model.graph.all_nodes() if is_op(node, "Einsum")]
    return sum(_respell(editor, node) for node in nodes) > 0


def _respell(editor: Editor, node: ir.Node) -> bool:
    terms = _EQUATION.fullmatch(attribute(node, "equation").replace(" ", ""))
    side = 0 if weight_of(node, 1) is None else 1
    weight = weight_of(node, side)
    if terms is None or weight is None or len(node.inputs) != 2:
        return False
    x, x_term, weight_term = operand(node, 1 - side), terms[2 - side], terms[1 + side]
    # If the leading axes just pass through, their number may be unknown.
    is_open = rank(x) is None and "..." in x_term
    own = _axes(x_term, len(x_term) - 2 if is_open else rank(x))
    weights = _axes(weight_term, len(weight.shape))
    if own is None or weights is None:
        return False
    result = _result_axes(terms[3], own, weights)
    if result is None:
        return False
    rows = [axis for axis in own if axis not in weights]
    heads = [axis for axis in own if axis in weights and axis in result]
    summed = [axis for axis in own if axis in weights and axis not in result]
    columns = [axis for axis in result if axis not in own]
    sizes = dict(zip(weights, weight.shape.numpy(), strict=True))
    if not (summed and columns and set(result) == {*rows, *heads, *columns}):
        return False
    if len(weights) > len(heads + summed + columns) or _broadcasts(x, own, summed, sizes):
        return False
    leading = [*rows[:-1], *heads, *rows[-1:]]
    # Heads with no rows need an axis of one row.
    unit = [1] if heads and not rows else []
    is_plain = own == leading + summed and result == leading + columns
    if is_open and not (is_plain and not heads and len(summed) == len(columns) == 1):
        return False

    depth, width = (math.prod(sizes[axis] for axis in group) for group in (summed, columns))
    matrices = transposed(weight, [*map(weights.index, heads + summed + columns)])
    matrices = reshaped(matrices, [*map(sizes.__getitem__, heads), depth, width])
    new, same = Respelling(editor, node), [0] * len(leading)
    x = new.transposed(x, [*map(own.index, leading + summed)])
    if unit or len(summed) > 1:
        x = new.reshaped(x, *same, *unit, depth)
    y = new.layer("MatMul", x, operand(node, side) if matrices is weight else matrices)
    if unit or len(columns) > 1:
        y = new.reshaped(y, *same, *map(sizes.__getitem__, columns))
    new.finish(new.transposed(y, [*map((leading + columns).index, result)]))
    return True


def _axes(term: str, count: int | None) -> Axes | None:
    """None for a diagonal, and for a term that does not fit the rank."""
    before, dots, after = term.partition("...")
    hidden = (count or 0) - len(before + after) if dots else 0
    axes = [*before, *map(str, reversed(range(hidden))), *after]
    return axes if len(set(axes)) == len(axes) and count in (None, len(axes)) else None


def _result_axes(term: str | None, own: Axes, weights: Axes) -> Axes | None:
    hidden = {axis for axis in own + weights if axis.isdigit()}
    if term is None:  # the letters that appear once, in alphabetical order
        term = "..." + "".join(sorted(set(own).symmetric_difference(weights) - hidden))
    return _axes(term, len(term.replace("...", "")) + len(hidden))


def _broadcasts(x: ir.Value, own: Axes, summed: Sequence[str], sizes: dict[str, int]) -> bool:
    """Einsum stretches a summed axis of size 1 to match the other factor's, and MatMul does not."""
    known = dict(zip(own, x.shape or (), strict=False))
    return any(
        known[axis] != sizes[axis] if isinstance(known.get(axis), int) else sizes[axis] == 1
        for axis in summed
    )
