"""Flatten and restore the input of a Resize or Pad that must keep its channels first.

ONNX Runtime 1.32 runs an integer Conv with its channels last, and carries that order on through the
nodes after it. A Resize or Pad with `axes` then fails, and a cubic or antialiased Resize may also
give wrong values. The order is carried through a Reshape alone, but not through a Flatten.
"""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, input_at, is_op, operand, rank


def keep_channels_first(editor: Editor) -> bool:
    nodes = list(filter(_needs_channels_first, editor.model.graph.all_nodes()))
    for node in nodes:
        x = operand(node, 0)
        flat = editor.add(node, "Flatten", [x], f"{x.name}_flat")
        shape = editor.add(node, "Shape", [x], f"{x.name}_shape")
        node.replace_input_with(0, editor.add(node, "Reshape", [flat, shape], f"{x.name}_same"))
    return bool(nodes)


def _needs_channels_first(node: ir.Node) -> bool:
    if is_op(node, "Pad"):
        return input_at(node, 3) is not None and rank(node.inputs[0]) not in (0, 1, 2)
    if not is_op(node, "Resize") or rank(node.inputs[0]) not in (4, None):
        return False
    is_cubic = attribute(node, "mode") == "cubic"
    return is_cubic or bool(attribute(node, "antialias", 0)) or "axes" in node.attributes
