"""Checking that, apart from attention, a graph treats each token alone and all tokens alike.

One plan then serves any number of tokens, and a long text can be read in pieces.
"""

from collections.abc import Iterable

from qtool.engine.decoding.interface import NotFusable
from qtool.engine.decoding.probes import Probe, is_known_as
from qtool.engine.graph import Graph, Node
from qtool.engine.lengths.tokenwise import SIZES, keeps_tokens_apart, moving_axes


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
        if not is_alike or not keeps_tokens_apart(node, axes, probes[0].values):
            raise NotFusable(f"{node.name} may not treat each token alone")
    return axes


def _token_axis(node: Node, name: str, probes: list[Probe]) -> int:
    found = moving_axes([p.values[name].shape for p in probes], tuple(p.tokens for p in probes))
    if found is None or len(found) != 1:
        raise NotFusable(f"{node.name} does not give one result for each token")
    return found[0]


def _is_fixed(name: str, probes: list[Probe]) -> bool:
    first, *others = (probe.values[name] for probe in probes)
    return all(is_known_as(first, other) for other in others)
