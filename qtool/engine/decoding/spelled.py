"""Taking over attention whose cache, shared heads and causal mask are spelled out.

Exporters write these in too many ways to list, so they are evaluated and compared.
"""

import numpy as np

from qtool.engine.decoding.fused import gives_back
from qtool.engine.decoding.interface import Interface, NotFusable
from qtool.engine.decoding.probes import Probe, is_known_as
from qtool.engine.graph import Graph, Node
from qtool.engine.lower import lower_nodes
from qtool.engine.ops.cached import CACHED_ATTENTION
from qtool.engine.steps import Builder
from qtool.engine.view import Value, View
from qtool.kernels import Backend

_MOVES = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")
# The least that exporters add to a score to hide its key. The weight is then exactly zero.
_HIDING = -1e4

Route = list[Node]
"""The Concat that extends a cache, and the nodes that lead from there to the attention."""


def find_routes(graph: Graph, interface: Interface) -> dict[Node, tuple[Route, Route]]:
    """For each attention, those of its keys and of its values."""

    def route(node: Node, name: str, *more: str) -> Route:
        moves: Route = []
        while move := graph.producer(name, *_MOVES, *more):
            moves, name = [move, *moves], move.inputs[0]
        join = graph.producer(name, "Concat")
        if join and len(join.inputs) == 2 and join.attrs["axis"] in (2, -2):
            is_whole = all(m.attrs["to"] == 1 for m in moves if m.op == "Cast")
            if is_whole and gives_back(graph, interface, join.inputs[0], name):
                return [join, *moves]
        raise NotFusable(f"{node.name} does not read a cache that grows by a Concat")

    found = graph.having("qtool:Attention")
    return {
        node: (route(node, node.inputs[1], "Mul"), route(node, node.inputs[2])) for node in found
    }


def take_attention(
    graph: Graph, node: Node, routes: tuple[Route, Route], probes: list[Probe], backend: Backend
) -> None:
    q = probes[0].values[node.inputs[0]]
    if q.ndim != 4 or node.attrs["axis"] not in (-1, 3):
        raise NotFusable(f"{node.name} does not have the usual axes")
    scale = node.attrs["scale"]
    ones: dict[str, Value] = {}
    for factor in [move.inputs[1] for move in routes[0] if move.op == "Mul"]:
        value = probes[0].values[factor]  # PyTorch may work out the keys' scale from their width
        if value.size != 1 or not all(is_known_as(p.values[factor], value) for p in probes):
            raise NotFusable(f"{node.name} does not scale its keys by a constant")
        scale *= np.asarray(value).item()
        ones[factor] = np.ones(value.shape, value.dtype)
    for route, order in zip(routes, ((0, 1, 3, 2), (0, 1, 2, 3)), strict=True):
        values = probes[0].values | ones
        cache = values[route[0].output]
        marks = np.arange(cache.size, dtype=np.float32).reshape(cache.shape)
        values[route[0].output] = marks
        lower_nodes(Builder(backend, graph.opset), route[1:], values)
        shared = marks.repeat(q.shape[1] // cache.shape[1], axis=1).transpose(order)
        is_single = cache.shape[1] == 1 and is_known_as(values[route[-1].output], shared[:, :1])
        if not is_single and not is_known_as(values[route[-1].output], shared):
            raise NotFusable(f"{node.name} does not share its keys among neighbouring heads")
    pasts, news = zip(*(route[0].inputs for route in routes), strict=True)
    attrs = {**node.attrs, "pasts": pasts, "window": _window(node, probes), "heads_first": True}
    attrs["scale"] = scale
    graph.define(Node(CACHED_ATTENTION, [node.inputs[0], *news], node.outputs, attrs, node.name))


def take_positions(graph: Graph, probes: list[Probe], places: str) -> None:
    """A model with no input for positions counts them from the cache's length."""
    for node in graph.having("Range"):
        counted = [(p.values[node.output], np.arange(p.past, p.past + p.tokens)) for p in probes]
        if all(is_known_as(x, usual) and x.dtype == np.int64 for x, usual in counted):
            graph.emit("Reshape", places, graph.add_constant(np.array([-1])), to=node.output)


def _window(node: Node, probes: list[Probe]) -> int:
    """How many keys a query sees at most, or 0 for all up to its own."""
    window = None
    for tokens, past, values in reversed(probes):
        masks = [values[name] for name in node.inputs[3:]]
        if any(isinstance(mask, View) for mask in masks):
            raise NotFusable(f"the mask of {node.name} depends on more than the text's length")
        with np.errstate(all="ignore"):
            mask = np.asarray(sum(masks, np.zeros((tokens, past + tokens), np.float32)))
        if window is None:
            seen = np.count_nonzero(mask.reshape(-1, past + tokens)[-1] == 0)
            window = 0 if seen == past + tokens else int(seen)
        age = np.arange(past, past + tokens)[:, None] - np.arange(past + tokens)
        is_seen = (age >= 0) & (age < (window or past + tokens))
        if not np.where(is_seen, mask == 0, mask <= _HIDING).all():
            raise NotFusable(f"the mask of {node.name} is not a plain causal one")
    return window or 0
