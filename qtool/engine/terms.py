"""What an elementwise step computes, in the operations that formulas have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qtool.engine.steps import Step
from qtool.engine.view import Value
from qtool.kernels import Quant, Quantize
from qtool.kernels.formulas import Operation

_BINARY: dict[str, Operation] = {
    "Add": "add",
    "Div": "divide",
    "Mul": "multiply",
    "Sub": "subtract",
    "Sum": "add",
}
_BOUNDS: dict[str, Operation] = {"Max": "raise", "Min": "lower"}
_BYTES = (np.uint8, np.int8)


@dataclass(frozen=True, eq=False)
class Applied:
    operation: Operation
    a: "Node"
    b: "Node" = None


Node = Applied | Value | None
"""None is the result of the convolution that the formula follows."""


class Expression(NamedTuple):
    node: Node
    codes: Quant | None = None
    """If the result is rounded to codes."""

    @property
    def size(self) -> int:
        """No fewer than its terms and operands."""
        return _size(self.node)


def expression_of(step: Step, value_of: Callable[[Value], Expression]) -> Expression | None:
    """None for a step that formulas cannot express. `value_of` is asked once for each input."""
    if step.kernel == "float_conv":
        return Expression(None)
    types, written = (
        {x.dtype.type for x in step.inputs.values()},
        step.out.dtype.type if "out" in step.outputs else None,
    )
    if step.kernel == "copy" and types == {written} and written in (np.float32, *_BYTES):
        copied = value_of(step.inputs["x"])
        return (
            copied
            if copied.codes or written is np.float32
            else Expression(copied.node, Quant(dtype=step.out.dtype))
        )
    if step.kernel == "dequantize" and types.issubset(_BYTES):
        quant, x = step.spec["quant"], value_of(step.inputs["x"]).node
        return Expression(
            _then(_then(x, "subtract", quant.zero_point, 0), "multiply", quant.scale, 1)
        )
    if types != {np.float32} or step.kernel not in ("elementwise", "quantize", "sigmoid"):
        return None
    nodes = [value_of(x).node for x in step.inputs.values()]
    if step.kernel == "quantize":
        return _quantized(nodes[0], step.spec["spec"]) if written in _BYTES else None
    if step.kernel == "sigmoid":
        return Expression(Applied("sigmoid", nodes[0]))
    node = _operator(step.spec["op"], step.spec["attrs"], *nodes)
    return None if node is None else Expression(node)


def _quantized(x: Node, spec: Quantize) -> Expression | None:
    if np.ndim(spec.output.zero_point):
        return None
    x = _then(_then(x, "add", spec.shift, 0), "multiply", spec.multiplier, 1)
    return Expression(_then(x, "divide", spec.output.scale, 1), spec.output)


def _operator(op: str, attrs: Any, x: Node, *others: Node) -> Applied | None:
    other = others[0] if len(others) == 1 else None
    is_known = isinstance(other, np.ndarray) and not np.isnan(other).any()
    if op in _BINARY and len(others) == 1:
        return Applied(_BINARY[op], x, other)
    # ONNX's Max passes on a NaN from either side, and "raise" only from the first.
    if op in _BOUNDS and len(others) == 1 and (is_known or attrs.get("pools")):
        return Applied(_BOUNDS[op], x, other)
    if op == "Pow" and isinstance(other, np.ndarray) and other.size == 1 and other.item() == 2:
        return Applied("multiply", x, x)
    if op == "Neg":
        return Applied("multiply", x, _constant(-1))
    if op in ("LeakyRelu", "PRelu"):
        slope = other if others else _constant(attrs.get("alpha", 0.01))
        below = Applied("multiply", Applied("lower", x, _constant(0)), slope)
        return Applied("add", below, Applied("raise", x, _constant(0)))
    if op in ("HardSigmoid", "HardSwish"):
        alpha = attrs.get("alpha", 0.2) if op == "HardSigmoid" else 1 / 6
        line = Applied(
            "add", Applied("multiply", x, _constant(alpha)), _constant(attrs.get("beta", 0.5))
        )
        gate = Applied("lower", Applied("raise", line, _constant(0)), _constant(1))
        return gate if op == "HardSigmoid" else Applied("multiply", gate, x)
    return None


def _then(x: Node, operation: Operation, given: Any, neutral: float) -> Node:
    is_idle = given is None or np.all(given == neutral)
    return x if is_idle else Applied(operation, x, _constant(given))


def _constant(value: Any) -> Value:
    return np.asarray(value, np.float32)


def _size(node: Node) -> int:
    return 1 + _size(node.a) + _size(node.b) if isinstance(node, Applied) else int(node is not None)
