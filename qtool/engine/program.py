"""From a graph to a list of stages, and running them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from qtool.engine.control import Control
from qtool.engine.graph import Graph, Node
from qtool.engine.importer import bodies_of, import_graph, spec_of
from qtool.engine.lengths.stage import AnyLengthRegion, takes_any_length
from qtool.engine.ops.float_layers import take_float_layers
from qtool.engine.ops.recurrent import take_recurrent_layers
from qtool.engine.partition import Kind, partition
from qtool.engine.region import Region
from qtool.engine.rewrites import codes, fold, low_bits, norms, products, rows, transformer
from qtool.engine.rewrites.blocks import BlockPacker, fuse_block_products
from qtool.engine.rewrites.dialects import DEQUANTIZE, QUANTIZE, is_quantized_op, standardise
from qtool.engine.rewrites.transposed import respell_transposed
from qtool.engine.stage import SessionContext, Stage, Timing
from qtool.graph.validate import all_nodes
from qtool.kernels import Backend


class Program:
    """It keeps nothing of the model but packed weights and the constants that it still reads."""

    def __init__(
        self, graph: Graph, context: SessionContext, packer: BlockPacker | None = None
    ) -> None:
        with np.errstate(all="ignore"):
            _rewrite(graph, context, packer or BlockPacker(context.backend))
        self._inputs, self._outputs = graph.inputs, graph.outputs
        made = {name for node in graph.nodes for name in node.outputs}
        self._borrowed = {name for name in graph.outputs if name not in made}
        reads = [name for node in graph.nodes for name in node.reads] + graph.outputs
        local = {*made, *graph.inputs, *graph.constants}
        self.captures = [name for name in dict.fromkeys(reads) if name not in local]
        parts = partition(graph)
        needed = set(graph.outputs)
        loose = set(needed)
        self._stages: list[tuple[Stage, list[str]]] = []
        for kind, nodes in reversed(parts):
            outputs = [name for node in nodes for name in node.outputs if name in needed]
            last_reads = {name for node in nodes for name in node.reads} - needed
            needed |= last_reads
            stage: Stage
            if kind == Kind.CONTROL:
                stage = Control(nodes)
                loose.update(name for node in nodes for name in node.reads)
                self._borrowed.update(outputs)
            elif kind == Kind.REGION:
                is_text = not context.backend.compiles and takes_any_length(graph, nodes)
                stage = (AnyLengthRegion if is_text else Region)(graph, nodes, outputs, context)
            else:
                from qtool.engine.island import Island  # most models never need ONNX Runtime

                stage = Island(graph, nodes, outputs, context)
            spent = [name for name in last_reads if name in made] if len(parts) > 1 else []
            self._stages.insert(0, (stage, spent))
        self._constants = {name: graph.array(name) for name in loose if name in graph.constants}

    def __call__(
        self, inputs: Sequence[Any], outer: Mapping[str, Any], timings: list[Timing] | None
    ) -> list[Any]:
        """The results share no memory with the inputs or the program."""
        values = {**self._constants, **dict(zip(self._inputs, inputs, strict=True))}
        for name in self.captures:
            values[name] = outer[name]
        for stage, spent in self._stages:
            stage.run(values, timings)
            for name in spent:
                values.pop(name, None)
        return [values[n].copy() if n in self._borrowed else values[n] for n in self._outputs]


def find_products(graph: Graph, backend: Backend, *, with_transposed: bool = True) -> None:
    """The first rewrites, after which every int8 layer is a "qtool:Conv" or a "qtool:MatMul"."""
    standardise(graph)
    fold.merge_duplicates(graph)
    if graph.has_own_nodes:
        fold.fold_constants(graph, backend, own=[QUANTIZE])
        codes.sink_dequantize(graph)
        fold.fold_constants(graph, backend)
        if with_transposed:
            respell_transposed(graph)
        products.fuse_products(graph)


def _rewrite(graph: Graph, context: SessionContext, packer: BlockPacker) -> None:
    backend = context.backend
    fold.fold_constants(graph, backend)
    for node in graph.having("If", "Loop", "Scan"):
        _open_bodies(graph, node, context, packer)
    graph.tidy()
    find_products(graph, backend)
    fuse_block_products(graph, packer)
    low_bits.take_conversions(graph)
    codes.fuse_embeddings(graph)
    codes.raise_quantize(graph)
    codes.tabulate(graph)
    codes.fuse_arithmetic(graph)
    fold.fold_constants(graph, backend, own=[QUANTIZE, DEQUANTIZE])
    if not graph.has_own_nodes:
        return
    transformer.fuse_gelu(graph)
    transformer.fuse_layer_norm(graph)
    norms.fuse_norms(graph)
    transformer.fuse_attention(graph)
    rows.fuse_row_quantizers(graph)
    transformer.absorb_smoothing(graph)
    products.pack_weights(graph, backend)
    take_recurrent_layers(graph)
    take_float_layers(graph)


def _open_bodies(graph: Graph, node: Node, context: SessionContext, packer: BlockPacker) -> None:
    """Take over a control-flow node whose bodies hold int8 layers, or work to be counted."""
    if node.origin is None or (node.op == "Scan" and graph.opset < 9):
        return
    from qtool.graph.operators import COUNTED_OPS

    sources = bodies_of(node.origin)
    inner = {n.op_type for body in sources.values() for n in all_nodes(body.node)}
    if inner.isdisjoint(COUNTED_OPS) and not any(map(is_quantized_op, inner)):
        return
    bodies, attrs = {}, dict(node.attrs)
    for name, source in sources.items():
        bodies[name] = Program(import_body(graph, node, source), context, packer)
        attrs["takes"] = [spec_of(value) for value in source.input]
        attrs["results"] = [spec_of(value) for value in source.output]
    captures = tuple(dict.fromkeys(name for body in bodies.values() for name in body.captures))
    attrs["bodies"] = bodies
    graph.define(
        Node(f"qtool:{node.op}", node.inputs, node.outputs, attrs, node.name, None, captures)
    )


def import_body(outer: Graph, node: Node, source: onnx.GraphProto) -> Graph:
    """An outer Dequantize is repeated inside, where it can join the layer that reads it."""
    body = import_graph(source, outer.opsets)
    pending = list(node.captures)
    while pending:
        name = pending.pop()
        if body.producer(name) or name in body.inputs or name in body.constants:
            continue
        if name in outer.constants:
            body.constants[name] = outer.constants[name]
        elif maker := outer.producer(name, "DequantizeLinear", "Identity", "Transpose"):
            body.define(replace(maker))
            pending += maker.reads
    return body
