"""The table of operators that the engine lowers itself. Everything else goes to an island."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qtool.engine.graph import Graph, Node

Lower = Callable[..., Any]
"""Takes a Builder, the node and its inputs (None if omitted); gives one value or a list."""

_Lower = TypeVar("_Lower", bound=Lower)


class Lowering(NamedTuple):
    lower: Lower
    known: Sequence[int]
    """The inputs whose values, and not only shapes, are needed in order to lower it."""
    accepts: Callable[[Graph, Node], bool] | None


OPERATORS: dict[str, Lowering] = {}


def lowers(
    *ops: str, known: Sequence[int] = (), accepts: Callable[[Graph, Node], bool] | None = None
) -> Callable[[_Lower], _Lower]:
    def register(function: _Lower) -> _Lower:
        OPERATORS.update(dict.fromkeys(ops, Lowering(function, known, accepts)))
        return function

    return register


def integers(node: Node, attribute: str, given: Any) -> list[int] | None:
    """A list that older opsets keep in an attribute and newer ones take as an input."""
    values = node.attrs.get(attribute) if given is None else np.ravel(given).tolist()
    return None if values is None else list(values)


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def has_one_result(graph: Graph, node: Node) -> bool:
    return not any(graph.readers(name) or name in graph.outputs for name in node.outputs[1:])
