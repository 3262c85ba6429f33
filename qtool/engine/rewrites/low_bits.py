"""Taking over conversions of 4-bit or blocked activations. Constant weights are not expanded."""

from typing import Any

import numpy as np
from onnx import TensorProto

from qtool.engine.graph import Graph, Node
from qtool.engine.importer import dtype_of
from qtool.engine.ops.elementwise import NIBBLES, cast_type, is_plain
from qtool.engine.ops.low_bits import CAST, FROM_CODES, TO_CODES
from qtool.engine.rewrites.dialects import code_type

_OWN = {"Cast": CAST, "CastLike": CAST, "DequantizeLinear": FROM_CODES, "QuantizeLinear": TO_CODES}


def take_conversions(graph: Graph) -> None:
    """No 4-bit tensor can enter or leave an island, so all of its nodes are taken, or none."""
    results: dict[Node, np.dtype[Any] | None] = {}
    types: dict[str, np.dtype[Any]] = {}

    def type_of(name: str) -> np.dtype[Any] | None:
        return types.get(name, graph.dtype(name))

    for node in graph.having(*_OWN):
        if node.inputs[0] in graph.constants:
            continue
        given = [type_of(name) for name in node.reads]
        result = _result_type(node, given)
        known = [dtype for dtype in (*given, result) if dtype is not None]
        if not all(is_plain(dtype) or dtype in NIBBLES for dtype in known):
            continue
        if not node.attrs.get("block_size") and not any(dtype in NIBBLES for dtype in known):
            continue
        if node.op == "DequantizeLinear":
            if given[0] is None and code_type(graph, node.inputs[0], node.input(2)) is None:
                continue
            if given[0] is None and any(dtype in NIBBLES for dtype in known):
                continue
        elif result is None:
            continue
        results[node] = result
        if result is not None:
            types[node.output] = result

    def is_cut_off(node: Node) -> bool:
        names = [n for n in (*node.reads, node.output) if n not in graph.constants]
        nibbles = [n for n in names if (dtype := type_of(n)) is not None and dtype in NIBBLES]
        users = [user for n in nibbles for user in (graph.producer(n), *graph.readers(n))]
        return any(user is not None and user not in results for user in users)

    while cut_off := list(filter(is_cut_off, results)):
        for node in cut_off:
            del results[node]
    for node, result in results.items():
        inputs = node.inputs[:1] if node.op == "CastLike" else node.inputs
        attrs = {**node.attrs, "result": result}
        graph.define(Node(_OWN[node.op], inputs, node.outputs, attrs, node.name))
    graph.tidy()


def _result_type(node: Node, given: list[np.dtype[Any] | None]) -> np.dtype[Any] | None:
    """None if it follows an input whose type is not known yet."""
    if node.op == "Cast":
        return cast_type(node.attrs)
    if code := node.attrs.get("output_dtype"):
        return dtype_of(code)
    if node.op == "QuantizeLinear":
        return given[2] if node.input(2) else dtype_of(TensorProto.UINT8)
    return given[1]
