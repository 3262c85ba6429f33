"""Finding the nodes whose results for a short text are the first part of those for a long one.

That holds if each node treats tokens alone, and attention is told where the text ends.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from qtool.engine.graph import Graph, Node
from qtool.engine.lengths.tokenwise import SIZES, keeps_tokens_apart, moving_axes
from qtool.engine.ops.elementwise import ELEMENTWISE
from qtool.engine.view import Value, View

ATTENTIONS = ("qtool:Attention", "qtool:MultiHeadAttention")

Probes = Mapping[int, Mapping[str, Value]]
"""Every tensor as it is lowered, by the number of tokens."""
Axes = dict[str, tuple[int, ...]]


def prefix_axes(graph: Graph, probes: Probes) -> tuple[Axes, list[Node]]:
    """The axes of tokens in the results of such nodes, and the other nodes that read the data."""
    axes: Axes = dict.fromkeys(graph.inputs, (1,))
    others: list[Node] = []
    spoilt: set[str] = set()
    for node in graph.nodes:
        if node.op in SIZES or not any(name in axes or name in spoilt for name in node.inputs):
            continue
        made = {name: _moving(name, probes) for name in node.outputs if name}
        found = {name: own for name, own in made.items() if own is not None}
        if found == made and spoilt.isdisjoint(node.inputs) and _holds(node, axes, found, probes):
            axes.update(found)
        else:
            others.append(node)
            spoilt.update(made)
    return axes, others


def _moving(name: str, probes: Probes) -> tuple[int, ...] | None:
    return moving_axes([values[name].shape for values in probes.values()], tuple(probes))


def _holds(node: Node, axes: Axes, made: Axes, probes: Probes) -> bool:
    values = probes[max(probes)]
    first, result = node.inputs[0], next(iter(made))
    if node.op == "Slice" and _changes_nothing(first, result, probes.values()):
        return True
    takes_sizes = node.op in ("Expand", "Reshape")
    known = [n for n in node.inputs[: 1 if takes_sizes else None] if n and n not in axes]
    if not all(_is_prefix(name, probes) for name in known):
        return False
    given = {n: axes[n] if n in axes else _moving(n, probes) or () for n in (*known, *node.reads)}
    most = max(map(len, given.values()))
    if most == 0 or node.op in (*ELEMENTWISE, "Expand", "Identity", "Transpose", "Unsqueeze"):
        return True
    if node.op in ATTENTIONS:
        return _attends_to_itself(node, given, values)
    if node.op == "Gather" and node.attrs.get("axis", 0) % values[first].ndim in given[first]:
        at = values[node.inputs[1]]  # the first token, or each in turn
        return isinstance(at, np.ndarray) and at.min(initial=0) >= 0 and (at.ndim > 0 or at == 0)
    if node.op == "CumSum":  # of earlier tokens only
        return True
    if most > 1 or any(len(own) != 1 for own in made.values()):
        return False
    single = {name: own[0] for name, own in (given | made).items() if own}
    return keeps_tokens_apart(node, single, values)


def _changes_nothing(x: str, y: str, probes: Iterable[Mapping[str, Value]]) -> bool:
    return all(isinstance(view := values[x], View) and view == values[y] for values in probes)


def _is_prefix(name: str, probes: Probes) -> bool:
    """Of a tensor that follows from the length alone, such as positions or a causal mask."""
    whole = probes[max(probes)][name]
    if not isinstance(whole, np.ndarray) or _moving(name, probes) is None:
        return False
    parts = [np.asarray(values[name]) for values in probes.values()]
    return all(x is whole or np.array_equal(x, whole[tuple(map(slice, x.shape))]) for x in parts)


def _attends_to_itself(node: Node, given: Axes, values: Mapping[str, Value]) -> bool:
    ranks = [values[name].ndim for name in node.inputs[:3]]
    from_the_end = (2, 1, 2) if node.op == "qtool:Attention" else (2, 2, 2)
    expected = [(rank - back,) for rank, back in zip(ranks, from_the_end, strict=True)]
    is_usual = [given[name] for name in node.inputs[:3]] == expected
    return is_usual and node.attrs.get("axis", -1) in (-1, ranks[0] - 1)
