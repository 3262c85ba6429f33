"""Recognising a quantizer that gives each row its own step, and the product that reads it."""

from dataclasses import replace

import numpy as np

from qtool.engine.graph import Graph, Node
from qtool.engine.ops.products import Operands
from qtool.engine.ops.registry import integers
from qtool.engine.rewrites.dialects import QUANTIZE, fixed_quant
from qtool.kernels import RowSteps

QUANTIZE_ROWS = "qtool:QuantizeRows"


def fuse_row_quantizers(graph: Graph) -> None:
    """`Quantize(x / Max(ReduceMin(x) * a, ReduceMax(x) * b, c))`, with a scale of one."""
    for node in graph.having(QUANTIZE):
        quant, divide = fixed_quant(node), graph.producer(node.inputs[0], "Div")
        largest = graph.producer(divide.inputs[1], "Max") if divide else None
        if not (quant and divide and largest and len(largest.inputs) == 3):
            continue
        if (quant.scale, quant.limits) != (1, (0, 255)) or not graph.sole_reader(divide.output):
            continue
        x, (lowest, highest, least) = divide.inputs[0], largest.inputs
        low = _factor_of_end(graph, lowest, "ReduceMin", x)
        high = _factor_of_end(graph, highest, "ReduceMax", x)
        floor = _float(graph, least)
        if low < 0 < min(high, floor):
            spec = RowSteps(int(quant.zero_point), low, high, floor)
            attrs = {"spec": spec, "dtype": np.dtype(np.uint8)}
            graph.define(Node(QUANTIZE_ROWS, [x], [node.output, largest.output], attrs, node.name))
    graph.tidy()


def absorb_row_steps(graph: Graph, product: Node) -> None:
    """The Mul that gives each row of a product its step back becomes part of the product."""
    given, restore = Operands(*product.inputs), graph.sole_reader(product.output, "Mul")
    rows = graph.producer(given.x, QUANTIZE_ROWS)
    if rows and restore and restore.other(product.output) == rows.outputs[1]:
        inputs = list(given._replace(row_steps=rows.outputs[1]))
        graph.define(replace(product, inputs=inputs, outputs=restore.outputs))


def _float(graph: Graph, name: str) -> float:
    """Zero for anything but a float32 scalar."""
    is_scalar = graph.shape(name) == () and graph.dtype(name) == np.float32
    return float(graph.array(name)) if is_scalar else 0


def _factor_of_end(graph: Graph, name: str, op: str, x: str) -> float:
    """The constant by which `name` multiplies this reduction of each row of `x`, or zero."""
    product = graph.producer(name, "Mul")
    end, factor = graph.split_constant(product) if product else ("", "")
    reduce = graph.producer(end, op)
    if reduce is None or reduce.inputs[0] != x or not reduce.attrs.get("keepdims", 1):
        return 0
    is_by_row = integers(reduce, "axes", graph.constant(reduce.input(1))) == [-1]
    return _float(graph, factor) if is_by_row else 0
