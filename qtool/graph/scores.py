"""The intervals that tensors must be able to hold, so that a score can take any value.

Calibration may never see a confident score. A range made from it alone would then cap the score
for good, and no threshold above that cap could ever be met.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qtool.graph.flow import Flow, reached
from qtool.graph.operators import INTERVAL_KEEPING_OPS, LAYER_OPS
from qtool.graph.query import attribute, constant, is_constant, is_op, operand, producer
from qtool.graph.roles import clamp_bounds
from qtool.signature import Array

Interval = tuple[float, float]

_LOGITS = (-7.0, 7.0)  # a Sigmoid comes within 0.001 of both ends
_SCORES = (0.0, 1.0)
_MERGING = ("Concat", "If", "Max", "Mean", "Min", "Where")


def score_ranges(model: ir.Model) -> dict[ir.Value, Interval]:
    """For the logits that lead to a score, and for the tensors that hold one."""
    nodes = list(model.graph.all_nodes())
    curves = [n for n in nodes if is_op(n, "Sigmoid", "HardSigmoid", "Softmax", "LogSoftmax")]
    if not curves:
        return {}
    flow = Flow(model)
    heads = reached(
        model.graph.outputs, lambda v: [] if producer(v, *LAYER_OPS, "Shape") else flow.sources[v]
    )
    curves = [node for node in curves if _is_score(node, flow, heads)]
    ranges: dict[ir.Value, Interval] = {}
    pending = [(operand(node, 0), _logits(node)) for node in curves]
    while pending:
        value, interval = pending.pop()
        if _widen(ranges, value, interval):
            pending += _needed_before(value, ranges[value], flow)
    scores = {node.outputs[0]: _SCORES for node in curves if not is_op(node, "LogSoftmax")}
    for node in nodes:
        if (held := _held_after(node, scores)) is not None:
            scores |= dict.fromkeys(node.outputs[: None if is_op(node, "Split") else 1], held)
    for value, interval in scores.items():
        _widen(ranges, value, interval)
    return ranges


def _is_score(curve: ir.Node, flow: Flow, heads: set[ir.Value]) -> bool:
    """SiLU, attention weights and gates between layers are activations like any other."""
    result = curve.outputs[0]
    readers = list(result.consumers())
    if readers and all(is_op(n, "Mul") and curve.inputs[0] in n.inputs for n in readers):
        return result.is_graph_output()
    if result in heads or is_op(curve, "Softmax", "LogSoftmax"):
        return result in heads
    moved = reached(
        [result], lambda v: [r for r in flow.results[v] if producer(r, *INTERVAL_KEEPING_OPS)]
    )
    users = (
        n
        for value in moved
        for n in value.consumers()
        if not is_op(n, *INTERVAL_KEEPING_OPS, "Shape")
    )
    return not all(is_op(n, "Mul") and not any(map(is_constant, n.inputs)) for n in users)


def _logits(curve: ir.Node) -> Interval:
    if not is_op(curve, "HardSigmoid"):
        return _LOGITS
    slope, offset = attribute(curve, "alpha", 0.2), attribute(curve, "beta", 0.5)
    return _hull((np.array(_SCORES) - offset) / slope) if slope else (0.0, 0.0)


def _needed_before(
    value: ir.Value, interval: Interval, flow: Flow
) -> Iterator[tuple[ir.Value, Interval]]:
    node = value.producer()
    if node is None:
        return
    if is_op(node, *INTERVAL_KEEPING_OPS, "Relu", "Clip", "LeakyRelu", "PRelu"):
        yield operand(node, 0), interval
    elif is_op(node, *_MERGING):
        yield from ((source, interval) for source in flow.sources[value])
    elif (affine := _affine(node)) is not None:
        source, factor, shift = affine
        if factor.all():
            yield source, _hull([(end - shift) / factor for end in interval])
    elif is_op(node, "Add", "Sub", "Sum"):  # the terms reach it together
        share = max(map(abs, interval)) / len(node.inputs)
        yield from ((source, (-share, share)) for source in flow.sources[value])


def _held_after(node: ir.Node, scores: dict[ir.Value, Interval]) -> Interval | None:
    known = [scores[value] for value in node.inputs if value in scores]
    if not known:
        return None
    if is_op(node, *_MERGING) or (
        is_op(node, *INTERVAL_KEEPING_OPS, "Clip") and node.inputs[0] in scores
    ):
        return _hull(known)
    if (affine := _affine(node)) is not None:
        return _hull([end * affine[1] + affine[2] for end in known[0]])
    if is_op(node, "Mul", "Sqrt") and known == [_SCORES] * len(node.inputs):
        return _SCORES
    return None


def _affine(node: ir.Node) -> tuple[ir.Value, Array, Array] | None:
    """The source, factor and shift of arithmetic with a constant."""
    if is_op(node, "Neg"):
        return operand(node, 0), -np.ones(()), np.zeros(())
    if not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    first, second = map(constant, node.inputs)
    fixed = first if second is None else second
    if fixed is None or not fixed.size or not np.isfinite(fixed).all():
        return None
    source, fixed, one = operand(node, second is None), fixed.astype(np.float64), np.ones(())
    if node.op_type == "Div":
        return (source, 1 / fixed, 0 * one) if second is not None and fixed.all() else None
    if node.op_type == "Sub":
        return (source, -one, fixed) if second is None else (source, one, -fixed)
    return (source, one, fixed) if node.op_type == "Add" else (source, fixed, 0 * one)


def _widen(ranges: dict[ir.Value, Interval], value: ir.Value, interval: Interval) -> bool:
    """Whether that changed anything. A Relu's or Clip's result need not pass its bounds."""
    clamp = producer(value, "Relu", "Clip")
    if clamp is not None and (bounds := clamp_bounds(clamp)) is not None:
        interval = _hull(np.clip(interval, *bounds))
    before = ranges.get(value)
    ranges[value] = _hull([interval, before or interval])
    return ranges[value] != before


def _hull(values: ArrayLike) -> Interval:
    return float(np.min(values)), float(np.max(values))
