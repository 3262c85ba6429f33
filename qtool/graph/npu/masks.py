"""Give attention masks a finite value, just large enough to hide a token.

Exporters add -10000 or the lowest float to a hidden score. No range holds that beside the scores.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.flow import reached
from qtool.graph.npu.support import keeps_codes, operands_of
from qtool.graph.query import constant, is_constant, is_op, operand, producer
from qtool.graph.scores import Interval

_HUGE = 1e3
_GAP = 10.0  # a score this far below all others gets under 0.005% of the attention
_ROOM = 0.25  # of the scores' spread, at each end
_STEPS = ("Add", "Max", "Mul", "Sub", "Where")

Seen = Callable[[ir.Value], Interval | None]


class Masked(NamedTuple):
    """The range of a tensor that holds a mask."""

    low: float
    high: float
    spread: float
    """Of the scores in it. A mask alone has none."""

    def range(self, *, has_room: bool) -> Interval:
        room = _ROOM * self.spread * has_room
        return self.low - room, self.high + room


def soften_masks(editor: Editor, seen: Seen) -> dict[ir.Value, Masked]:
    """Gives the tensors that change. `seen` gives the ranges that calibration found."""
    graph = editor.model.graph
    scores = [operand(node, 0) for node in graph if is_op(node, "Softmax")]
    on_the_way = reached(scores, lambda v: list(operands_of(n).values()) if (n := _step(v)) else [])
    shown: dict[ir.Value, Interval] = {}
    for value in (v for node in graph for v in node.outputs if v in on_the_way):
        if (found := _unhidden_range(value, shown, seen)) is not None:
            shown[value] = found
    # A mask that serves anything but attention keeps its value.
    while leaks := [
        value
        for value in shown
        if value.is_graph_output()
        or not all(is_op(n, "Softmax") or n.outputs[0] in shown for n in value.consumers())
        or any(_has_huge_values(x, seen) and x not in shown for x in _computed_operands(value))
    ]:
        for value in leaks:
            del shown[value]
    if not shown:
        return {}
    depth = (1 + 2 * _ROOM) * max(high - low for low, high in shown.values()) + _GAP
    may_be_positive = False
    for node in filter(None, (value.producer() for value in shown)):
        for index, value in operands_of(node).items():
            if (mask := constant(value)) is not None and (np.abs(mask) >= _HUGE).any():
                softer = np.where(np.abs(mask) < _HUGE, mask, np.sign(mask) * np.float32(depth))
                node.replace_input_with(index, editor.constant(f"{value.name}_finite", softer))
                may_be_positive |= bool((mask >= _HUGE).any())
    # Before the Softmax, a hidden score may be clipped to anything that is low enough.
    return {
        value: Masked(low - _GAP, high, high - low)
        if value in scores
        else Masked(low - depth, high + depth * may_be_positive, high - low)
        for value, (low, high) in shown.items()
    }


def _step(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    return node if node and (is_op(node, *_STEPS) or keeps_codes(node)) else None


def _computed_operands(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [x for x in operands_of(node).values() if not is_constant(x)] if node else []


def _has_huge_values(value: ir.Value, seen: Seen) -> bool:
    return max(map(abs, seen(value) or [np.inf])) >= _HUGE


def _unhidden_range(
    value: ir.Value, shown: dict[ir.Value, Interval], seen: Seen
) -> Interval | None:
    """What a tensor holds where nothing is hidden. None, if no mask reaches it."""
    node = _step(value)
    operands = list(operands_of(node).values()) if node else []
    masks = {v: x for v in operands if (x := constant(v)) is not None and (abs(x) >= _HUGE).any()}
    if node is None or not (masks or any(v in shown for v in operands)):
        return None
    ranges = []
    for each in operands:
        if (x := constant(each)) is not None:
            small = x[np.abs(x) < _HUGE]
            ranges.append((float(small.min(initial=0)), float(small.max(initial=0))))
        elif (found := shown.get(each) or seen(each)) is not None:
            ranges.append(found)
        else:
            return None
    lows, highs = np.transpose(ranges).tolist()
    if is_op(node, "Mul") and masks:  # by a flag, which is 0 where nothing is hidden
        is_flag = max(map(abs, lows + highs)) <= 1 and _is_from_integers(operands)
        return (0.0, 0.0) if is_flag else None
    if producer(value, "Add"):
        return sum(lows), sum(highs)
    if producer(value, "Sub"):
        return lows[0] - highs[1], highs[0] - lows[1]
    if producer(value, "Mul"):
        return None
    return min(lows), max(highs)


def _is_from_integers(operands: list[ir.Value]) -> bool:
    """A temperature is a large factor too, but it multiplies what comes from a layer."""
    sources = reached(operands, lambda v: list(operands_of(n).values()) if (n := _step(v)) else [])
    ends = (v for v in sources if not _step(v) and not is_constant(v))
    return all(producer(v, "Cast") or v.is_graph_input() for v in ends)
