"""Float operators between a Dequantize and a Quantize become operators on the codes."""

from dataclasses import replace

import numpy as np

from qtool.engine.graph import Graph, Node
from qtool.engine.lower import can_lower
from qtool.engine.ops import elementwise
from qtool.engine.ops.codes import dequantized, quant_from, quantized
from qtool.engine.ops.registry import has_one_result
from qtool.engine.rewrites.dialects import BYTES, DEQUANTIZE, QUANTIZE, fixed_quant
from qtool.signature import Array

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
MOVES = (*RESHAPES, "DepthToSpace", "Gather", "Pad", "Resize", "Slice", "Split", "Transpose")
_ALL_BYTES = np.arange(256, dtype=np.uint8)


def sink_dequantize(graph: Graph) -> None:
    """Move the codes, and dequantize afterwards."""
    for node in graph.having(*MOVES, "MaxPool", "Shape"):
        source = graph.producer(node.inputs[0], DEQUANTIZE)
        if source is None:
            continue
        inputs, op, attrs = [source.inputs[0], *node.inputs[1:]], node.op, source.attrs
        if op == "Shape":
            graph.define(replace(node, inputs=inputs))
            continue
        if (quant := fixed_quant(source)) is None:
            rank = len(graph.shape(inputs[0]) or ())
            if op != "Transpose" or not rank:
                continue
            order = list(node.attrs.get("perm") or range(rank)[::-1])
            attrs = {**attrs, "axis": order.index(attrs.get("axis", 1) % rank)}
        elif op == "MaxPool":
            if not has_one_result(graph, node) or len(node.attrs["kernel_shape"]) > 3:
                continue
            op = "qtool:MaxPool"
        elif not can_lower(graph, node):
            continue
        elif op == "Pad":
            if graph.opset < 11 or (node.input(2) and graph.scalar(node.input(2)) != 0):
                continue
            zero = graph.add_constant(np.array(quant.zero_point, quant.dtype))
            inputs = [*inputs[:2], zero, *inputs[3:]]
        moved = [graph.mint() for _ in node.outputs]
        graph.define(replace(node, op=op, inputs=inputs, outputs=moved))
        for codes, name in zip(moved, node.outputs, strict=True):
            graph.emit(DEQUANTIZE, codes, *source.inputs[1:], to=name, name=source.name, **attrs)
    graph.tidy()


def raise_quantize(graph: Graph) -> None:
    """Move each Quantize up: over reshapes and joins, and over clips, which narrow its codes."""
    for node in graph.having(QUANTIZE):
        if not fixed_quant(node) and (clip := graph.producer(node.inputs[0], "Clip", "Relu")):
            _drop_redundant_clip(graph, node, clip)
    pending = [node for node in graph.having(QUANTIZE) if fixed_quant(node)]
    while pending:
        node = pending.pop()
        source = graph.producer(node.inputs[0], "Clip", "Concat", "Relu", *RESHAPES)
        if source is None:
            continue
        if source.op in ("Clip", "Relu"):
            if _absorb_clip(graph, node, source):
                pending.append(node)
            continue
        count = len(source.inputs) if source.op == "Concat" else 1
        if not graph.sole_reader(source.output):
            continue
        raised = [
            replace(node, inputs=[name, *node.inputs[1:]], outputs=[graph.mint()])
            for name in source.inputs[:count]
        ]
        inputs = [*map(graph.define, raised), *source.inputs[count:]]
        graph.define(replace(source, inputs=inputs, outputs=node.outputs))
        pending += raised
    graph.tidy()


def _bounds(graph: Graph, clip: Node) -> Array | None:
    bounds: list[float | None] = [0.0, np.inf]
    if clip.op == "Clip":
        for side, (name, default) in enumerate((("min", -np.inf), ("max", np.inf))):
            given = clip.input(side + 1)
            bounds[side] = graph.scalar(given) if given else clip.attrs.get(name, default)
    return None if None in bounds else np.array(bounds)


def _drop_redundant_clip(graph: Graph, node: Node, clip: Node) -> None:
    """For scales per channel, where the range of every channel already enforces the clip."""
    scale, zero = map(graph.constant, node.inputs[1:])
    if scale is None or zero is None or (bounds := _bounds(graph, clip)) is None:
        return
    quant = quant_from(scale, zero, zero.dtype)
    if np.all(np.array(quant.limits) == quantized(bounds[:, None], quant).T):
        graph.define(replace(node, inputs=[clip.inputs[0], *node.inputs[1:]]))


def _absorb_clip(graph: Graph, node: Node, clip: Node) -> bool:
    if (bounds := _bounds(graph, clip)) is None:
        return False
    quant = node.attrs["quant"]
    low, high = quantized(bounds, quant).tolist()
    node.attrs = {**node.attrs, "quant": replace(quant, low=low, high=high)}
    node.inputs = [clip.inputs[0], *node.inputs[1:]]
    graph.define(node)
    return True


def tabulate(graph: Graph) -> None:
    """Any chain of elementwise operators on one quantized tensor is a table of 256 entries."""
    tables: dict[str, tuple[str, Array]] = {}
    for node in list(graph.nodes):
        quant, x = fixed_quant(node), node.input(0)
        if node.op == DEQUANTIZE and quant:
            chained = x in tables and not _is_needed_itself(graph, x)
            source, codes = tables[x] if chained else (x, _ALL_BYTES.view(quant.dtype))
            tables[node.output] = source, dequantized(codes, quant)
        elif node.op == QUANTIZE and quant and x in tables:
            source, table = tables[x][0], quantized(tables[x][1], quant)
            tables[node.output] = source, table
            if _is_identity(graph, source, table):
                graph.alias(node.output, source)
            else:
                attrs = {"table": table, "dtype": table.dtype}
                graph.define(Node("qtool:Lookup", [source], node.outputs, attrs, node.name))
        elif node.op in elementwise.ELEMENTWISE and (found := evaluated(graph, node, tables)):
            tables[node.output] = found
    graph.tidy()


def _is_needed_itself(graph: Graph, codes: str) -> bool:
    """Then later tables start from it, so that its own can join the layer before."""
    return any(reader.op not in (DEQUANTIZE, "Shape") for reader in graph.readers(codes))


def _is_identity(graph: Graph, source: str, table: Array) -> bool:
    types = [quant.dtype for reader in graph.readers(source) if (quant := fixed_quant(reader))]
    return table.dtype in types and np.array_equal(table.view(np.uint8), _ALL_BYTES)


def evaluated(
    graph: Graph, node: Node, samples: dict[str, tuple[str, Array]]
) -> tuple[str, Array] | None:
    """The node's values where its inputs are scalars, or sampled functions of one source."""
    sources = {samples[name][0] for name in node.inputs if name in samples}
    others = [name for name in node.reads if name not in samples]
    if len(sources) != 1 or any(graph.scalar(name) is None for name in others):
        return None
    operands = [samples[n][1] if n in samples else graph.constant(n) for n in node.inputs]
    return sources.pop(), elementwise.evaluate(node.op, node.attrs, *operands)


def fuse_arithmetic(graph: Graph) -> None:
    for node in graph.having(QUANTIZE):
        ops = ("Add", "Mul", "AveragePool", "GlobalAveragePool", "ReduceMean")
        source, quant = graph.producer(node.inputs[0], *ops), fixed_quant(node)
        if source is None or quant is None or len(source.attrs.get("kernel_shape", ())) > 3:
            continue
        sides = ("a_quant", "b_quant") if source.op in ("Add", "Mul") else ("x_quant",)
        makers = [graph.producer(name, DEQUANTIZE) for name in source.inputs[: len(sides)]]
        if not all(map(fixed_quant, makers)):
            continue
        inputs = [maker.inputs[0] for maker in makers if maker] + source.inputs[len(sides) :]
        attrs = {**source.attrs, **dict(zip(sides, map(fixed_quant, makers), strict=True))}
        attrs["out_quant"] = quant
        op = "Mean" if source.op in ("GlobalAveragePool", "ReduceMean") else source.op
        if source.op == "GlobalAveragePool":
            attrs["spatial"] = True
        graph.define(Node(f"qtool:{op}", inputs, node.outputs, attrs, source.name))
    graph.tidy()


def fuse_embeddings(graph: Graph) -> None:
    def rows_of(name: str) -> tuple[str, str]:
        gather = graph.producer(name, "Gather")
        if gather is None or gather.attrs.get("axis", 0) or gather.inputs[1] in graph.constants:
            return "", ""
        return gather.inputs[0], gather.inputs[1]

    def emit(node: Node, table: str, indices: str, scale: str, zero: str) -> None:
        shape, dtype = graph.shape(table) or (), graph.dtype(table)
        if len(shape) != 2 or dtype is None or dtype not in BYTES or graph.dtype(scale) != "f4":
            return
        if all(name in graph.constants for name in (scale, zero) if name):
            quant = quant_from(graph.array(scale), graph.constant(zero), dtype)
            graph.emit(
                "qtool:Embedding", indices, table, to=node.output, name=node.name, quant=quant
            )

    for node in graph.having(DEQUANTIZE, "Gather", "Mul"):
        if node.op == DEQUANTIZE and fixed_quant(node):
            emit(node, *rows_of(node.inputs[0]), *node.inputs[1:])
        elif node.op == "Gather":
            table, indices = rows_of(node.output)
            source = graph.producer(table, DEQUANTIZE)
            if source and source.attrs.get("axis") in (0, -2):
                emit(node, source.inputs[0], indices, *source.inputs[1:])
        elif node.op == "Mul":
            for name in node.inputs:
                cast, (scales, same) = graph.producer(name, "Cast"), rows_of(node.other(name))
                table, indices = rows_of(cast.inputs[0]) if cast else ("", "")
                if indices == same and graph.shape(scales) == (*(graph.shape(table) or ())[:1], 1):
                    emit(node, table, indices, scales, "")
    graph.tidy()
