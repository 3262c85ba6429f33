"""What the passes share that write one operator as several plain ones."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from qtool.graph.edit import Editor, graph_of

Operand = ir.Value | ir.TensorProtocol | None


class Respelling:
    """Builds the nodes that stand for one node. Their tensors get new names, but for the last."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node = editor, node

    def op(self, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        editor, name = self._editor, self._node.name
        values = [
            x if x is None or isinstance(x, ir.Value) else editor.constant(f"{name}_constant", x)
            for x in inputs
        ]
        result = editor.add(self._node, op_type, values, f"{name}_{op_type.lower()}", **attributes)
        _maker(result).domain = domain
        return result

    def layer(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """The node that does the arithmetic, which users know by the old name and operator."""
        result = self.op(op_type, *inputs, **attributes)
        _maker(result).name = self._node.name
        _maker(result).meta["original_op_type"] = self._node.op_type
        return result

    def transposed(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        is_kept = list(order) == sorted(order)
        return value if is_kept else self.op("Transpose", value, perm=list(order))

    def reshaped(self, value: ir.Value, *sizes: int) -> ir.Value:
        return self.op("Reshape", value, ir.tensor(sizes, ir.DataType.INT64))

    def finish(self, *results: ir.Value) -> None:
        for old, new in zip(self._node.outputs, results, strict=False):
            if old.name:
                self._editor.move_readers(old, new)
        graph_of(self._node).remove(self._node, safe=True)


def _maker(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node
