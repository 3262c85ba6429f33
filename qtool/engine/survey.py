"""Reading a model's int8 layers without running them, in whatever way the file spells them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.engine.blame import blame
from qtool.engine.graph import Graph, Stored
from qtool.engine.importer import bodies_of, import_model
from qtool.engine.ops.blocks import BLOCK_MATMUL
from qtool.engine.ops.products import PRODUCTS, Operands
from qtool.engine.program import find_products, import_body
from qtool.engine.rewrites.blocks import block_products
from qtool.engine.rewrites.codes import fuse_embeddings
from qtool.engine.rewrites.dialects import DEQUANTIZE, standardise
from qtool.engine.rewrites.fold import fold_constants
from qtool.kernels import get_backend
from qtool.kernels.reference.blocks import dequantized
from qtool.signature import Array


class IntegerLayer(NamedTuple):
    name: str
    filters: Array | None
    """Constant weights with the axes (group, output, input, tap). A block layer gives none."""


def integer_layers(model: ir.Model) -> Iterator[IntegerLayer]:
    """The layers that the engine would run on int8 kernels."""
    try:
        yield from _layers(import_model(model))
    except Exception as error:
        blame(error, model)


def decoded_graph(model: ir.Model) -> Graph:
    """The main graph, with each int8 layer as a "qtool:Conv", "qtool:MatMul" or "qtool:Embedding".

    A layer of the block kernel is a "qtool:BlockMatMul" of its input, the float [K, N] matrix
    that its weights stand for, and any bias. Its attribute `weights` holds the codes.
    Other quantized weights and biases become float constants.
    """
    backend = get_backend("reference")
    try:
        graph = import_model(model)
        fold_constants(graph, backend)
        standardise(graph)
        fuse_embeddings(graph)  # before a Dequantize moves away from its Gather
        find_products(graph, backend, with_transposed=False)  # keeps the weights' own layout
        _decode_blocks(graph)
        fuse_embeddings(graph)
        fold_constants(graph, backend, own=[DEQUANTIZE])
    except Exception as error:
        blame(error, model)
    return graph


def _decode_blocks(graph: Graph) -> None:
    for node, _, weights, bias in block_products(graph):
        real, shape = graph.mint(), (weights.depth, weights.values.shape[1])
        graph.constants[real] = Stored(shape, np.dtype(np.float32), partial(dequantized, weights))
        inputs = [node.inputs[0], real, bias]
        graph.define(replace(node, op=BLOCK_MATMUL, inputs=inputs, attrs={"weights": weights}))
    graph.tidy()


def _layers(graph: Graph) -> Iterator[IntegerLayer]:
    backend = get_backend("reference")
    fold_constants(graph, backend)
    for node in graph.nodes:
        for body in bodies_of(node.origin).values() if node.origin else ():
            yield from _layers(import_body(graph, node, body))
    find_products(graph, backend)
    fold_constants(graph, backend)
    for product in block_products(graph):
        yield IntegerLayer(product.node.name, None)
    for node in graph.having(*PRODUCTS):
        weights = graph.constant(Operands(*node.inputs).w)
        if weights is not None and node.op == "qtool:Conv":
            groups, shape = node.attrs.get("group", 1), weights.shape
            fits = len(shape) > 2 and weights.size and groups > 0 and shape[0] % groups == 0
            weights = weights.reshape(groups, shape[0] // groups, shape[1], -1) if fits else None
        elif weights is not None:
            columns = np.atleast_2d(weights.swapaxes(-1, -min(weights.ndim, 2)))
            weights = columns.reshape(1, -1, columns.shape[-1], 1)
        yield IntegerLayer(node.name, weights)
