"""Checking that, apart from attention, a graph treats each token alone and all tokens alike.

One plan then serves any number of tokens, and a long text can be read in pieces.
"""

from collections.abc import Iterable
from math import prod

from qtool.engine.decoding.interface import NotFusable
from qtool.engine.decoding.probes import Probe, is_known_as
from qtool.engine.graph import Graph, Node
from qtool.engine.ops.blocks import BLOCK_MATMUL, BLOCK_ROWS, BLOCK_TABLE
from qtool.engine.ops.cached import CACHED_ATTENTION, FLOAT_MATMUL, ROTATE
from qtool.engine.ops.elementwise import ELEMENTWISE
from qtool.engine.ops.registry import integers
from qtool.engine.rewrites.codes import RESHAPES
from qtool.engine.view import Value

SIZES = ("Shape", "Size")
# If one of these mixed tokens, its result would not have exactly one axis of tokens.
_SEEN_IN_THE_SHAPE = {
    *ELEMENTWISE,
    *("Concat", "Dropout", "Expand", "Identity", "Split", "Tile", "Transpose"),
    *("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
    *("qtool:Add", "qtool:Gelu", "qtool:Lookup", "qtool:Mul", "qtool:Split"),
    *("qtool:Dequantize", "qtool:Quantize", "qtool:Embedding", BLOCK_ROWS, BLOCK_TABLE),
}
_ON_THE_LAST_AXIS = (BLOCK_MATMUL, "qtool:MatMul", "qtool:QuantizeRows")


def token_axes(graph: Graph, sources: Iterable[str], probes: list[Probe]) -> dict[str, int]:
    """For every tensor that depends on the data in `sources`, the axis of its tokens."""
    axes = dict.fromkeys(sources, 1)
    for node in graph.nodes:
        if node.op in SIZES or axes.keys().isdisjoint(node.inputs):
            continue
        for name in filter(None, node.outputs):
            axes[name] = _token_axis(node, name, probes)
        takes_sizes = node.op in ("Expand", "Reshape")
        others = [n for n in node.inputs[: 1 if takes_sizes else None] if n and n not in axes]
        is_alike = all(n in graph.constants or _is_fixed(n, probes) for n in others)
        if not is_alike or not _keeps_tokens_apart(node, axes, probes[0].values):
            raise NotFusable(f"{node.name} may not treat each token alone")
    return axes


def _token_axis(node: Node, name: str, probes: list[Probe]) -> int:
    shapes, counts = [p.values[name].shape for p in probes], tuple(p.tokens for p in probes)
    moving = [(axis, s) for axis, s in enumerate(zip(*shapes, strict=True)) if len(set(s)) > 1]
    if len(moving) != 1 or moving[0][1] != counts:
        raise NotFusable(f"{node.name} does not give one result for each token")
    return moving[0][0]


def _is_fixed(name: str, probes: list[Probe]) -> bool:
    first, *others = (probe.values[name] for probe in probes)
    return all(is_known_as(first, other) for other in others)


def _keeps_tokens_apart(node: Node, axes: dict[str, int], values: dict[str, Value]) -> bool:
    if node.op in _SEEN_IN_THE_SHAPE:
        return True
    if node.op in ("Gather", FLOAT_MATMUL):
        return sum(name in axes for name in node.inputs) == 1
    if node.inputs[0] not in axes:
        return False
    x, axis = values[node.inputs[0]], axes[node.inputs[0]]
    if node.op in RESHAPES:
        return prod(x.shape[:axis]) == prod(values[node.output].shape[: axes[node.output]])
    if node.op == "Slice":
        count = len(integers(node, "starts", values.get(node.input(1))) or ())
        cut = integers(node, "axes", values.get(node.input(3))) or range(count)
        return axis not in [a % x.ndim for a in cut]
    if node.op == "qtool:LayerNorm":
        return bool(axis < node.attrs["axis"] % x.ndim)
    if node.op in _ON_THE_LAST_AXIS:
        return axis < x.ndim - 1 and (node.op != "qtool:MatMul" or "packed" in node.attrs)
    if node.op == CACHED_ATTENTION:
        return all(axes.get(name) == 1 + node.attrs["heads_first"] for name in node.inputs)
    return node.op == ROTATE and axis == x.ndim - 2
