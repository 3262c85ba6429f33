"""Counting the multiply-accumulates inside an island, from the shapes that it really sees."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Node
from qtool.graph.operators import COUNTED_OPS, OPERATORS
from qtool.runtime import OrtSession


class Counted(NamedTuple):
    name: str
    op_type: str
    sizes: dict[str, int]
    tensors: tuple[str, str, str]
    """The two factors and the result."""


def counted_nodes(nodes: Sequence[Node]) -> list[Counted]:
    counted = []
    for node in nodes:
        if node.op in COUNTED_OPS or node.op_type in _CONTRIB:
            second = OPERATORS[node.op].second_factor if node.op in OPERATORS else 1
            sizes: dict[str, int] = {
                key: node.attrs[key] for key in ("transA", "hidden_size") if key in node.attrs
            }
            tensors = node.inputs[0], node.inputs[second], next(filter(None, node.outputs))
            counted.append(Counted(node.name, node.op_type, sizes, tensors))
    return counted


def measure_work(
    model: onnx.ModelProto,
    counted: Sequence[Counted],
    feeds: Mapping[str, Any],
    open_session: Callable[..., OrtSession],
) -> list[LayerWork]:
    """Run a copy of the island with zeros for weights, and ask it for shapes only.

    Shape inference would not do: it gives up on the arithmetic that exporters write.
    """
    graph = model.graph
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            zero = numpy_helper.from_array(
                np.zeros(1, helper.tensor_dtype_to_np_dtype(tensor.data_type))
            )
            name, dims = tensor.name, np.array(tensor.dims, np.int64)
            graph.initializer[index].CopyFrom(numpy_helper.from_array(dims, f"{name}~dims"))
            graph.node.add().CopyFrom(
                helper.make_node("ConstantOfShape", [f"{name}~dims"], [name], value=zero)
            )
    del graph.output[:]
    for name in dict.fromkeys(name for node in counted for name in node.tensors):
        graph.node.append(helper.make_node("Shape", [name], [f"{name}~shape"]))
        graph.output.add(name=f"{name}~shape")
    # Folding would make all the zero weights at once.
    shapes = open_session(model, optimise=False).run(feeds)
    return [
        LayerWork(
            node.name,
            node.op_type,
            _macs(node, *(shapes[f"{name}~shape"].tolist() for name in node.tensors)),
            "onnxruntime",
        )
        for node in counted
    ]


def _attention(queries: list[int], keys: list[int], result: list[int]) -> int:
    return (prod(queries) + prod(result)) * keys[-2]


def _projected_attention(x: list[int], weights: list[int], result: list[int]) -> int:
    return prod(x) * weights[-1] + 2 * prod(result) * x[-2]


def _plain(first: list[int], second: list[int], result: list[int]) -> int:
    return prod(result) * first[-1]


_CONTRIB: dict[str, Callable[[list[int], list[int], list[int]], int]] = {
    "Attention": lambda x, y, out: (_projected_attention if len(y) == 2 else _attention)(x, y, out),
    "DynamicQuantizeLSTM": lambda x, w, out: prod(x[:-1]) * w[0] * w[2] * (w[1] + w[2] // 4),
    "FusedGemm": _plain,
    "FusedMatMul": _plain,
    "MatMulNBits": _plain,
    "MultiHeadAttention": _attention,
    "QAttention": _projected_attention,
}


def _macs(node: Counted, first: list[int], second: list[int], result: list[int]) -> int:
    if node.op_type in _CONTRIB:
        return _CONTRIB[node.op_type](first, second, result)
    macs = OPERATORS[node.op_type].macs
    assert macs is not None
    return macs(ir.node(node.op_type, [], node.sizes), first, second, result)
