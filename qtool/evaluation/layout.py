"""How an output is laid out: which axis holds channels, and whether one holds tokens."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qtool.evaluation.samples import Sample
from qtool.graph.edit import bodies_of
from qtool.graph.load import spec_of
from qtool.graph.operators import INTERVAL_KEEPING_OPS, Channels, op_types, operator_of
from qtool.graph.query import attribute, is_constant, is_op, operand
from qtool.measure.tokens import real_rows, runs_along_tokens
from qtool.signature import Array

_MOST_POSITIONS_AS_CLASSES = 1024  # beyond it, a row of one channel is a waveform
_LEAST_MAP_POSITIONS = 64
_SELECTIONS = ("NonMaxSuppression", "NonZero", "TopK", "Unique", "Compress")
# After these, each position means the same in both models again.
_END_LISTS = (
    *op_types(lambda row: row.channels in (Channels.FIRST, Channels.LAST)),
    *("ScatterND", "ScatterElements", "ReduceSum"),
)


@dataclass(frozen=True)
class Layout:
    name: str
    channel_axis: int | None
    """None for a scalar, or for one number a sample."""
    channels: int
    tokens: bool
    """Axis 1 runs along the tokens, and its padding is left out."""
    probabilities: bool
    """A Sigmoid or a Softmax makes the values, which may then be picked from or rearranged."""
    is_list: bool
    """The best of some candidates, as from NonMaxSuppression or TopK, in no steady order."""
    is_map: bool = False
    """It scores each of many positions, most of which are background."""
    signed_labels: bool = False
    """The labels of its two classes are -1 and 1."""
    class_labels: tuple[str, ...] = ()
    """The values by which it names the classes, if it holds those in place of their indices."""

    @property
    def threshold(self) -> float:
        return 0.5 if self.probabilities else 0.0

    def with_channels_at(self, axis: int, output: Array) -> "Layout":
        return replace(self, channel_axis=axis, channels=output.shape[axis])

    def all_rows(self, output: Array) -> Array:
        """[positions, channels], with padding."""
        if self.channel_axis is None or self.channel_axis >= output.ndim:
            return output.reshape(output.size, 1)
        moved = np.moveaxis(output, self.channel_axis, -1)
        return moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])

    def real(self, output: Array, sample: Sample) -> Array | None:
        """Which of `all_rows` are not padding; None when all are."""
        has_rows = self.tokens or self.channel_axis == 3
        return real_rows(output, sample.token_mask, self.tokens) if has_rows else None

    def rows(self, output: Array, sample: Sample) -> Array:
        """[positions, channels], without padding."""
        rows, real = self.all_rows(output), self.real(output, sample)
        return rows if real is None else rows[real]

    def as_classes(self, output: Array) -> Array:
        if not self.class_labels:
            return output
        found = [
            self.class_labels.index(x) if x in self.class_labels else -1
            for x in map(str, output.flat)
        ]
        return np.reshape(found, output.shape)

    def overlap(self, expected: Array, actual: Array) -> tuple[int, int]:
        """Of one sample's rows: how many both models mark alike, and how many either marks.

        The background is the float model's most frequent answer.
        """
        if self.probabilities and not np.allclose(expected.sum(1), 1, atol=0.01):
            expected, actual = expected.reshape(-1, 1), actual.reshape(-1, 1)  # a map each channel
        before, after = self.answers(expected), self.answers(actual)
        background = np.bincount(before + 1, minlength=1).argmax() - 1
        marked = (before != background) | (after != background)
        return int((before == after)[marked].sum()), int(marked.sum())

    def answers(self, rows: Array) -> Array:
        """The class that each row chooses; -1 where it holds NaN."""
        if rows.dtype.kind != "f":
            return rows[:, 0]
        if rows.shape[1] == 1:
            return np.where(np.isnan(rows[:, 0]), -1, rows[:, 0] > self.threshold)
        best = rows.argmax(1)
        return np.where(np.isnan(rows[np.arange(len(rows)), best]), -1, best)


def layout_of(value: ir.Value, sample: Sample) -> Layout:
    name, declared = str(value.name), spec_of(value).shape
    output, mask = sample.reference[name], sample.token_mask
    tokens = runs_along_tokens(value, output, mask)
    axis: int | None
    if output.ndim < 2 or (tokens and output.ndim == 2) or output.dtype.kind != "f":
        axis = None
    elif tokens or output.ndim == 2:
        axis = output.ndim - 1
    else:
        axis = _traced_axis(value, output.ndim)
        if axis is None:
            open_axis_1 = declared and len(declared) > 2 and not isinstance(declared[1], int)
            axis = output.ndim - 1 if open_axis_1 or mask is not None else 1
    if axis is not None and output.shape[axis] > _MOST_POSITIONS_AS_CLASSES and _is_signal(value):
        axis = None
    channels = 1 if axis is None else output.shape[axis]
    probabilities, is_list = _is_probability(value), _is_list(value)
    has_positions = output.ndim > 2 and output[:1].size >= _LEAST_MAP_POSITIONS * channels
    is_map = probabilities and has_positions and not (tokens or is_list or mask is not None)
    return Layout(name, axis, channels, tokens, probabilities, is_list, is_map)


def made_by(value: ir.Value | None, *makers: str) -> bool:
    """Whether one of these operators computes the value, which may be reshaped after it."""
    node = None if value is None else value.producer()
    if node and operator_of(node).rearranges:
        return made_by(node.inputs[0], *makers)
    return is_op(node, *makers)


def _is_signal(value: ir.Value | None, depth: int = 16) -> bool:
    """Whether a convolution with one output channel makes it, however it is reshaped after."""
    node = None if value is None else value.producer()
    if node is None or not depth:
        return False
    operator = operator_of(node)
    if operator.is_layer and operator.channels is Channels.FIRST:
        shape = operand(node, 1).shape
        return shape is not None and shape[operator.weights[1].index("o")] == 1
    passes = operator.rearranges or operator.channels is Channels.KEPT
    return passes and any(_is_signal(source, depth - 1) for source in node.inputs[:2])


def _is_probability(value: ir.Value | None, depth: int = 16) -> bool:
    node = None if value is None else value.producer()
    if node is None or not depth:
        return False
    if is_op(node, "Sigmoid", "HardSigmoid", "Softmax"):
        return True
    if is_op(node, *INTERVAL_KEEPING_OPS, "Clip"):
        return _is_probability(node.inputs[0], depth - 1)
    # 1 - p, the product of two, and one that is held off 0 by a constant.
    if is_op(node, "Concat", "Mul", "Min", "Max", "Mean") or (
        is_op(node, "Sub") and _number(node.inputs[0]) == 1
    ):
        computed = [x for x in node.inputs if not 0 <= _number(x) <= 1]
        is_scaled = is_op(node, "Mul") and len(computed) < len(node.inputs)
        return not is_scaled and all(_is_probability(x, depth - 1) for x in computed)
    return False


def _number(value: ir.Value | None) -> float:
    """The one number in a constant, or NaN."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return math.nan if tensor is None or tensor.size != 1 else float(tensor.numpy().item())


def _is_list(value: ir.Value) -> bool:
    """Whether a selection leads to the value, with no layer after it."""
    seen, waiting = set[ir.Node](), [value]
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in seen or is_op(node, *_END_LISTS):
            continue
        if is_op(node, *_SELECTIONS):
            return True
        seen.add(node)
        waiting += filter(None, node.inputs)
        waiting += (output for body in bodies_of(node) for output in body.outputs)
    return False


def _traced_axis(value: ir.Value, rank: int, depth: int = 12) -> int | None:
    """Follow the output back to a layer whose channel axis is known."""
    node = value.producer()
    if node is None or not depth:
        return None
    if is_op(node, "MatMul") and is_constant(node.inputs[0]):
        return rank - 2
    channels = operator_of(node).channels
    if channels in (Channels.FIRST, Channels.LAST):
        return 1 if channels is Channels.FIRST else rank - 1
    if channels is None and not is_op(node, "Transpose"):
        return None
    traced = (_traced_axis(source, rank, depth - 1) for source in node.inputs if source)
    axis = next((found for found in traced if found is not None), None)
    if axis is not None and is_op(node, "Transpose"):
        order = list(attribute(node, "perm", range(rank - 1, -1, -1)))
        return (order.index(axis) or None) if axis in order else None
    return axis
