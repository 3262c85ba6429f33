"""Reading a model's int8 layers without running them, in whatever way the file spells them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.engine.blame import blame
from qtool.engine.graph import Graph
from qtool.engine.importer import bodies_of, import_model
from qtool.engine.ops.products import PRODUCTS, Operands
from qtool.engine.program import find_products, import_body
from qtool.engine.rewrites.codes import fuse_embeddings
from qtool.engine.rewrites.dialects import DEQUANTIZE, standardise
from qtool.engine.rewrites.fold import fold_constants
from qtool.kernels import get_backend
from qtool.signature import Array


class IntegerLayer(NamedTuple):
    name: str
    filters: Array | None
    """Constant weights with the axes (group, output, input, tap)."""


def integer_layers(model: ir.Model) -> Iterator[IntegerLayer]:
    """The layers that the engine would run on int8 kernels."""
    try:
        yield from _layers(import_model(model))
    except Exception as error:
        blame(error, model)


def decoded_graph(model: ir.Model) -> Graph:
    """The main graph, with each int8 layer as a "qtool:Conv", "qtool:MatMul" or "qtool:Embedding".

    Other quantized weights and biases become float constants.
    """
    backend = get_backend("reference")
    try:
        graph = import_model(model)
        fold_constants(graph, backend)
        standardise(graph)
        fuse_embeddings(graph)  # before a Dequantize moves away from its Gather
        find_products(graph, backend)
        fuse_embeddings(graph)
        fold_constants(graph, backend, own=[DEQUANTIZE])
    except Exception as error:
        blame(error, model)
    return graph


def _layers(graph: Graph) -> Iterator[IntegerLayer]:
    backend = get_backend("reference")
    fold_constants(graph, backend)
    for node in graph.nodes:
        for body in bodies_of(node.origin).values() if node.origin else ():
            yield from _layers(import_body(graph, node, body))
    find_products(graph, backend)
    fold_constants(graph, backend)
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
