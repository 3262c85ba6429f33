"""How each operator hands the gradient of its result back to an input."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.calibration.gradients.windows import Windows, conv_windows
from qtool.graph.query import attribute
from qtool.signature import Array


@dataclass(frozen=True)
class Step:
    """One node of one call, with the gradients of its outputs."""

    node: ir.Node
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    gradients: Sequence[Array | None]

    @property
    def x(self) -> Array:
        x: Array = self.inputs[0]
        return x

    @property
    def y(self) -> Array:
        y: Array = self.outputs[0]
        return y

    @property
    def g(self) -> Array:
        return np.zeros_like(self.y) if self.gradients[0] is None else self.gradients[0]

    def optional(self, index: int, default: Any) -> Any:
        found = self.inputs[index] if index < len(self.inputs) else None
        return default if found is None else found

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)


Rule = Callable[[Step, int], Any]
"""Gives the gradient of the input at this position. It may still be broadcast."""


_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")


def _by_channel(vector: Array, like: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _gelu_slope(s: Step) -> Any:
    gate = 1 / (1 + np.exp(-1.702 * s.x))  # within 0.03 of the true slope
    return gate * (1 + 1.702 * s.x * (1 - gate))


_SLOPES: dict[str, Callable[[Step], Any]] = {
    "Abs": lambda s: np.sign(s.x),
    "BatchNormalization": lambda s: _by_channel(
        s.inputs[1] / np.sqrt(s.inputs[4] + s.attribute("epsilon", 1e-5)), s.x
    ),
    "Clip": lambda s: s.x == s.y,
    "Cos": lambda s: -np.sin(s.x),
    "Elu": lambda s: np.where(s.x > 0, 1, s.y + s.attribute("alpha", 1.0)),
    "Erf": lambda s: np.exp(-s.x * s.x) * (2 / math.sqrt(math.pi)),
    "Exp": lambda s: s.y,
    "Gelu": _gelu_slope,
    "HardSigmoid": lambda s: ((s.y > 0) & (s.y < 1)) * np.float32(s.attribute("alpha", 0.2)),
    "HardSwish": lambda s: np.where(s.x > 3, 1, (s.x > -3) * (s.x / 3 + 0.5)),
    "LeakyRelu": lambda s: np.where(s.x > 0, 1, np.float32(s.attribute("alpha", 0.01))),
    "Log": lambda s: 1 / s.x,
    "Neg": lambda s: -1,
    "Pow": lambda s: np.where(s.x == 0, 0, s.inputs[1].astype(np.float32) * s.y / s.x),
    "PRelu": lambda s: np.where(s.x > 0, 1, s.inputs[1]),
    "Reciprocal": lambda s: -s.y * s.y,
    "Relu": lambda s: s.y > 0,
    "Sigmoid": lambda s: s.y * (1 - s.y),
    "Sin": lambda s: np.cos(s.x),
    "Softplus": lambda s: 1 - np.exp(-s.y),
    "Sqrt": lambda s: np.where(s.y == 0, 0, 0.5 / s.y),
    "Tanh": lambda s: 1 - s.y * s.y,
}


def _elementwise(s: Step, index: int) -> Any:
    if index:  # a bound, an exponent or a gain that is computed: its error is left out
        return np.zeros_like(s.inputs[index])
    return s.g * _SLOPES[s.node.op_type](s)


def _concat(s: Step, index: int) -> Any:
    axis = s.attribute("axis")
    ends = np.cumsum([x.shape[axis] for x in s.inputs])
    return np.split(s.g, ends[:-1], axis)[index]


def _split(s: Step, index: int) -> Any:
    pairs = zip(s.gradients, s.outputs, strict=True)
    parts = [np.zeros_like(y) if g is None else g for g, y in pairs]
    return np.concatenate(parts, s.attribute("axis", 0))


def _transpose(s: Step, index: int) -> Any:
    return s.g.transpose(np.argsort(s.attribute("perm", range(s.x.ndim)[::-1])))


def _reduce(s: Step, index: int) -> Any:
    axes = s.attribute("axes", s.optional(1, ()))
    if s.node.op_type.startswith("Global"):
        axes = range(2, s.x.ndim)
    if not len(axes) and not s.attribute("noop_with_empty_axes", 0):
        axes = range(s.x.ndim)
    reduced = {int(axis) % s.x.ndim for axis in axes}
    shape = [1 if axis in reduced else size for axis, size in enumerate(s.x.shape)]
    g, y = s.g.reshape(shape), s.y.reshape(shape)
    if s.node.op_type in ("GlobalMaxPool", "ReduceMax", "ReduceMin"):
        is_extreme = s.x == y
        g = is_extreme * (g / is_extreme.sum(tuple(reduced), np.float32, keepdims=True))
    elif s.node.op_type == "ReduceL2":
        g = s.x * np.where(y > 0, g / y, 0)
    elif s.node.op_type != "ReduceSum":
        g = g * (y.size / s.x.size)
    return np.broadcast_to(g, s.x.shape)


def _softmax(s: Step, index: int) -> Any:
    axis = s.attribute("axis", -1)
    if s.node.op_type == "LogSoftmax":
        gradient = s.g - np.exp(s.y) * s.g.sum(axis, keepdims=True)
    else:
        gradient = s.y * (s.g - (s.g * s.y).sum(axis, keepdims=True))
    return gradient


def _normalisation(s: Step, index: int) -> Any:
    op, gain = s.node.op_type, s.inputs[1]
    is_by_channel = op == "InstanceNormalization"
    axes = tuple(range(2 if is_by_channel else s.attribute("axis", -1) % s.x.ndim, s.x.ndim))
    if index == 2:
        return s.g.sum((0, *axes)) if is_by_channel else s.g
    x = s.x if op in _RMS_NORMS else s.x - s.x.mean(axes, keepdims=True)
    factor = 1 / np.sqrt((x * x).mean(axes, keepdims=True) + s.attribute("epsilon", 1e-5))
    x = x * factor
    if index == 1:
        return (s.g * x).sum((0, *axes)) if is_by_channel else s.g * x
    g = s.g * (_by_channel(gain, x) if is_by_channel else gain)
    if op not in _RMS_NORMS:
        g -= g.mean(axes, keepdims=True)
    return (g - x * (g * x).mean(axes, keepdims=True)) * factor


def _matmul(s: Step, index: int) -> Any:
    a, b = s.inputs
    left, right = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    g = s.g.reshape(*stack, left.shape[-2], right.shape[-1])
    if index == 0 and right.ndim == 2:  # one product is faster than a stack of them
        gradient = (g.reshape(-1, g.shape[-1]) @ right.T).reshape(a.shape)
    elif index == 0:
        gradient = g @ right.mT
    else:
        gradient = (left.mT @ g)[..., 0] if b.ndim == 1 else left.mT @ g
    return gradient


def _gemm(s: Step, index: int) -> Any:
    if index == 2:
        return s.g * s.attribute("beta", 1.0)
    turns = s.attribute("transA", 0), s.attribute("transB", 0)
    a, b = (x.T if turn else x for x, turn in zip(s.inputs, turns, strict=False))
    gradient = (a.T @ s.g if index else s.g @ b.T) * s.attribute("alpha", 1.0)
    return gradient.T if turns[index] else gradient


def _conv(s: Step, index: int) -> Any:
    weights, groups = s.inputs[1], s.attribute("group", 1)
    if index:  # weights that are computed: no layer has those
        return np.zeros_like(s.inputs[index])
    windows = conv_windows(s.node, weights, s.x, s.y)
    filters = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    if s.node.op_type == "ConvTranspose":
        taps = zip(np.moveaxis(filters, 3, 0), windows.gathered(s.g), strict=True)
        parts = (w @ g.reshape(len(g), groups, weights.shape[1], -1) for w, g in taps)
        return sum(parts, np.zeros((), np.float32)).reshape(s.x.shape)
    g = s.g.reshape(len(s.g), groups, filters.shape[1], -1)
    shape = (*s.x.shape[:2], *s.y.shape[2:])
    if filters.shape[1] == 1:
        return windows.scattered((w.mT * g).reshape(shape) for w in np.moveaxis(filters, 3, 0))
    columns = filters.reshape(*filters.shape[:2], -1).mT @ g
    return windows.scattered(iter(np.moveaxis(columns.reshape(*shape[:2], -1, *shape[2:]), 2, 0)))


def _pool(s: Step, index: int) -> Any:
    kernel = s.attribute("kernel_shape")
    windows, taps = Windows(s.node, kernel, s.x.shape[2:], s.y.shape[2:]), math.prod(kernel)
    if s.node.op_type == "AveragePool":
        return windows.scattered(iter([s.g / taps] * taps))

    def to_first_maximum() -> Iterator[Array]:
        left = s.g
        for seen in windows.gathered(s.x, -np.inf):
            taken = left * (seen == s.y)
            left = left - taken
            yield taken

    return windows.scattered(to_first_maximum())


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SLOPES, _elementwise),
    **dict.fromkeys(("Add", "Expand", "Sum"), lambda s, index: s.g),
    "Sub": lambda s, index: -s.g if index else s.g,
    "Mul": lambda s, index: s.g * s.inputs[1 - index],
    "Div": lambda s, index: (-s.g * s.y if index else s.g) / s.inputs[1],
    **dict.fromkeys(("Max", "Min"), lambda s, index: s.g * (s.inputs[index] == s.y)),
    "Where": lambda s, index: s.g * (s.x == (index == 1)),
    **dict.fromkeys(
        ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),
        lambda s, index: s.g.reshape(s.x.shape),
    ),
    "Concat": _concat,
    "Split": _split,
    "Transpose": _transpose,
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceL2", "ReduceMax"), _reduce),
    **dict.fromkeys(("ReduceMean", "ReduceMin", "ReduceSum"), _reduce),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), _normalisation),
    **dict.fromkeys(_RMS_NORMS, _normalisation),
    "MatMul": _matmul,
    "Gemm": _gemm,
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
}
