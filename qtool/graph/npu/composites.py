"""Write spelled-out activations and normalisations as one operator each.

Every tensor between two operators is rounded on the NPU. It has no Erf, and the squares inside a
normalisation span more than 16 bits can hold.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    channel_vector,
    constant,
    input_at,
    is_op,
    is_static,
    operand,
    other_input,
    producer,
    rank,
    scalar,
    sizes_of,
    sole_consumer,
)
from qtool.signature import Array

_RMS_OPSET = 23
_POINTS = np.linspace(-8, 8, 161)
_erf = np.vectorize(math.erf)
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "Pow": np.power,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
_CUBIC = math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)
_CURVES: list[tuple[str, dict[str, Any], Array]] = [
    ("Gelu", {}, _POINTS * (1 + _erf(_POINTS / math.sqrt(2))) / 2),
    ("Gelu", {"approximate": "tanh"}, _POINTS * (1 + np.tanh(_CUBIC)) / 2),
    ("HardSwish", {}, _POINTS * np.clip(_POINTS / 6 + 0.5, 0, 1)),
]
_MOST_STEPS = 10  # before and after the operator that marks a curve


def fuse_curves(editor: Editor) -> None:
    """They are told by their values, so the order of their operators does not matter."""
    for mark in [n for n in editor.model.graph if is_op(n, "Erf", "HardSigmoid", "Tanh")]:
        found = (
            (op_type, source, result, attributes)
            for source in _upstream(operand(mark, 0))
            for result, values in _traced(source)
            for op_type, attributes, wanted in _CURVES
            if np.allclose(values, wanted, 0, 5e-5)
        )
        if match := next(found, None):
            op_type, source, result, attributes = match
            _replace(editor, result, op_type, [source], **attributes)


def fuse_norms(editor: Editor) -> None:
    for root in [node for node in editor.model.graph if is_op(node, "Sqrt")]:
        found = _over_root_mean_square(root)
        if found is None:
            continue
        source, result, epsilon = found
        channels = sizes_of(source)[-1]
        gain, result = _following(result, "Mul", np.ones(channels))
        op_type, vectors = "RMSNormalization", [gain]
        sub = producer(source, "Sub")
        if sub and (mean := _mean_of(sub.inputs[1])) and mean is sub.inputs[0]:
            offset, result = _following(result, "Add", np.zeros(channels))
            op_type, vectors, source = "LayerNormalization", [gain, offset], mean
        else:  # the operator sets up to this one only add types
            imports = editor.model.opset_imports
            imports[""] = max(imports[""], _RMS_OPSET)
        constants = [editor.constant(f"{root.name}_by", x.astype(np.float32)) for x in vectors]
        _replace(editor, result, op_type, [source, *constants], epsilon=epsilon)


def _replace(
    editor: Editor, result: ir.Value, op_type: str, inputs: list[ir.Value], **attributes: Any
) -> None:
    last = result.producer()
    assert last is not None
    fused = editor.add(last, op_type, inputs, f"{result.name}_fused", **attributes)
    editor.replace(last, fused, heir=fused)


def _upstream(value: ir.Value) -> Iterator[ir.Value]:
    for _ in range(_MOST_STEPS):
        yield value
        if (node := producer(value, *_ARITHMETIC)) is None:
            return
        value = operand(node, len(node.inputs) > 1 and scalar(node.inputs[0]) is not None)


@np.errstate(all="ignore")
def _traced(source: ir.Value) -> list[tuple[ir.Value, Array]]:
    """The tensors that are functions of `source` alone, with their values at `_POINTS`."""
    known = {source: _POINTS}
    for _ in range(2 * _MOST_STEPS):
        for node in [n for value in known for n in value.consumers() if n.outputs[0] not in known]:
            terms = [known.get(v, scalar(v)) if v else None for v in node.inputs]
            if any(x is None for x in terms) or rank(node.outputs[0]) != rank(source):
                continue
            if is_op(node, "HardSigmoid"):
                line = attribute(node, "alpha", 0.2) * terms[0] + attribute(node, "beta", 0.5)
                known[node.outputs[0]] = np.clip(line, 0, 1)
            elif is_op(node, *_ARITHMETIC):
                known[node.outputs[0]] = _ARITHMETIC[node.op_type](*terms)
    return list(known.items())


def _over_root_mean_square(root: ir.Node) -> tuple[ir.Value, ir.Value, float] | None:
    """x, `x / sqrt(mean(x * x) + epsilon)` and epsilon."""
    add, last = producer(root.inputs[0], "Add"), sole_consumer(root.outputs[0])
    if add is None or last is None:
        return None
    first = scalar(add.inputs[0]) is not None
    epsilon, square = scalar(add.inputs[not first]), _mean_of(add.inputs[first])
    power = producer(square, "Pow", "Mul")
    if epsilon is None or power is None or not is_static(source := operand(power, 0)):
        return None
    if not (scalar(power.inputs[1]) == 2 if is_op(power, "Pow") else power.inputs[1] is source):
        return None
    if is_op(last, "Div") and last.inputs[0] is source:
        return source, last.outputs[0], epsilon
    is_inverse = is_op(last, "Reciprocal") or (is_op(last, "Div") and scalar(last.inputs[0]) == 1)
    product = sole_consumer(last.outputs[0], "Mul") if is_inverse else None
    return (source, product.outputs[0], epsilon) if product and source in product.inputs else None


def _mean_of(value: ir.Value | None) -> ir.Value | None:
    """The tensor whose last axis this is the mean of."""
    node = producer(value, "ReduceMean")
    axes = constant(input_at(node, 1)) if node else None
    if node is None or axes is None or not attribute(node, "keepdims", 1):
        return None
    return node.inputs[0] if axes.tolist() in ([-1], [(rank(value) or 0) - 1]) else None


def _following(value: ir.Value, op_type: str, idle: Array) -> tuple[Array, ir.Value]:
    """The vector that the next node applies to the channels, and its result; or else `idle`."""
    node = sole_consumer(value, op_type)
    if node is None:
        return idle, value
    vector = channel_vector(other_input(node, value), len(idle), -1, rank(value) or 1)
    return (idle, value) if vector is None else (vector, node.outputs[0])
