"""Counting multiply-accumulates."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from qtool.graph.query import attribute

Sizes = Sequence[int]

# The position of the second factor among each operator's inputs; the first is input 0.
SECOND_FACTOR = {
    "Conv": 1,
    "ConvInteger": 1,
    "ConvTranspose": 1,
    "GRU": 1,
    "Gemm": 1,
    "LSTM": 1,
    "MatMul": 1,
    "MatMulInteger": 1,
    "QLinearConv": 3,
    "QLinearMatMul": 3,
    "RNN": 1,
}


def node_macs(node: ir.Node, first: Sizes, second: Sizes, result: Sizes) -> int:
    """The work of one call of a node in `SECOND_FACTOR`, given its factors' and result's shapes."""
    if node.op_type == "ConvTranspose":
        return math.prod(first) * math.prod(second[1:])
    if "Conv" in node.op_type:
        return math.prod(result) * math.prod(second[1:])
    if node.op_type in ("GRU", "LSTM", "RNN"):
        directions, gates, width = second
        hidden: int = attribute(node, "hidden_size", 0)
        return math.prod(first[:-1]) * directions * gates * (width + hidden)
    return math.prod(result) * int(first[0] if attribute(node, "transA", 0) else first[-1])
