"""Which nodes work on codes, and which of them must have the same width.

A *unit* is a node that rounds its result, with the Relu or Clip that its quantizer stands in for
and the nodes that only pass those codes on. A float tensor that enters is a unit by itself.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.errors import QtoolError
from qtool.graph.npu.rules import LARGEST_FLOAT, NpuRule
from qtool.graph.npu.support import keeps_codes, operands_of, results_of, why_not_on_npu
from qtool.graph.operators import operator_of
from qtool.graph.query import constant, is_constant, is_op, scalar
from qtool.quantization.npu.context import NpuContext
from qtool.quantization.selection import (
    UNSAFE_WEIGHTS,
    has_safe_weights,
    is_safe_to_square,
    left_out,
)
from qtool.signature import Array

_DROWNING = 8.0  # times the interval of the scores that a joined tensor holds
_LEAST_MASK = 1e30  # such a value already stands for infinity


@dataclass(eq=False)
class Unit:
    node: ir.Node | None
    rounded: ir.Value | None
    """None for a node whose results are no floats."""
    bits: tuple[int, ...] = (8, 16)
    tensors: dict[ir.Value, float] = field(default_factory=dict)
    """All that hold its codes, each with its step as a multiple of that of `rounded`."""
    table: Array | None = None
    """The constant whose codes it picks from, as in a lookup of embeddings."""


class Reading(NamedTuple):
    """A unit's node takes another unit's codes."""

    reader: Unit
    position: int
    value: ir.Value
    source: Unit
    is_narrow: bool
    """It takes 8 bits here, whatever its own width."""


class Units:
    def __init__(self, context: NpuContext, kept_float: dict[ir.Node, str]) -> None:
        self._context = context
        self._excluded = left_out(context) | kept_float
        self.all: list[Unit] = []
        self.readings: list[Reading] = []
        self.of_tensor: dict[ir.Value, Unit] = {}
        self.of_node: dict[ir.Node, Unit] = {}
        self.why_float: dict[ir.Node, str] = {}
        self._drowned: set[ir.Value] = set()
        self._clamps: set[ir.Node | None] = set()
        for node in context.model.graph:
            if node in self._clamps:
                continue
            if reason := self._why_float(node):
                self.why_float[node] = reason
                self._check_fits_float16(node)
            elif operands_of(node) or results_of(node):
                self._add(node)

    def _add(self, node: ir.Node) -> None:
        operands = {i: v for i, v in operands_of(node).items() if not is_constant(v)}
        sources = {index: self._source(value) for index, value in operands.items()}
        if (factor := _step_factor(node)) is not None:
            ((index, unit),) = sources.items()
            made = dict.fromkeys(results_of(node), unit.tensors[operands[index]] * factor)
        else:
            rule, result = _rule(node), self._rounded(node)
            table = constant(node.inputs[0]) if rule.keeps_codes(node) else None
            unit = Unit(node, result, rule.bits, table=table)
            made = dict.fromkeys([result] if result else [], 1.0)
            made |= dict.fromkeys(results_of(node)[1:], 1.0)
            self._clamps.add(result.producer() if result else None)
            self.all.append(unit)
            self.readings += [
                Reading(unit, index, value, sources[index], index == rule.narrow)
                for index, value in operands.items()
            ]
        unit.tensors |= made
        self.of_node[node] = unit
        self.of_tensor |= dict.fromkeys(made, unit)

    def _source(self, value: ir.Value) -> Unit:
        if value not in self.of_tensor:
            self.of_tensor[value] = Unit(None, value, tensors={value: 1.0})
            self.all.append(self.of_tensor[value])
        return self.of_tensor[value]

    def _rounded(self, node: ir.Node) -> ir.Value | None:
        """Calibration observes a result behind its clamp."""
        results = results_of(node)
        if not results or _rule(node).keeps_codes(node):
            return next(iter(results), None)
        return after_clamp(results[0])

    def _why_float(self, node: ir.Node) -> str:
        if reason := self._excluded.get(node) or why_not_on_npu(node):
            return reason
        context, rule, operands = self._context, _rule(node), operands_of(node)
        is_moving, result = _step_factor(node) is not None, self._rounded(node)
        if result and (clamp := result.producer()) in self._excluded:
            return self._excluded[clamp or node]
        if not (rule.bits and (16 in rule.bits or context.options.activation_bits == "8")):
            return f"the NPU has no exact {node.op_type} on {'16-bit ' * bool(rule.bits)}codes"
        if any(v.dtype != ir.DataType.FLOAT for v in (*operands.values(), *results_of(node))):
            return "it works on float16"
        if result and self._drowns_scores(node, result):
            self._drowned.update(node.outputs)
            return "it joins scores with far larger values, and one range would lose them"
        layer = context.layer_at.get(node)
        if layer and layer.bias_add:  # only a Gemm adds a bias in integers
            return "its shapes are not fixed"
        constants = [x for v in operands.values() if (x := constant(v)) is not None]
        if not (has_safe_weights(layer) if layer else all(map(_is_codable, constants))):
            return UNSAFE_WEIGHTS
        if rule.bias in operands and not (is_constant(operands[rule.bias]) and len(operands) == 3):
            return "its bias is computed"
        needed = [v for v in operands.values() if not (is_constant(v) or v in self.of_tensor)]
        needed += [result] if result and not (is_moving or rule.keeps_codes(node)) else []
        if not all(v in context.masked or context.seen(v) for v in needed):
            return "calibration found no finite range for it"
        return ""

    def _check_fits_float16(self, node: ir.Node) -> None:
        """A CPU would compute it well, so the verdict could not show the overflow."""
        context, tensors = self._context, (*operands_of(node).values(), *results_of(node))
        ranges = (context.seen_range(value) for value in tensors if value not in context.masked)
        peak = max((abs(end) for ends in filter(None, ranges) for end in ends), default=0)
        if LARGEST_FLOAT < peak < _LEAST_MASK and not why_not_on_npu(node):
            raise QtoolError(
                f"{node.name} stays in float ({self.why_float[node]}). Its values reach "
                f"{peak:.3g}, but the NPU's floats end at {LARGEST_FLOAT:,.0f}. Scale those values "
                "down in the model or in its data."
            )

    def _drowns_scores(self, node: ir.Node, result: ir.Value) -> bool:
        is_joining = is_op(node, "Concat")
        if (is_joining or keeps_codes(node)) and not self._drowned.isdisjoint(node.inputs):
            return True
        scores, seen = self._context.score_ranges, self._context.seen_range(result)
        if not is_joining or seen is None:
            return False
        spans = (np.ptp(scores[value]) for value in node.inputs if value in scores)
        return any(0 < _DROWNING * span < seen[1] - seen[0] for span in spans)


def _rule(node: ir.Node) -> NpuRule:
    rule = operator_of(node).npu
    assert rule is not None
    return rule


def _is_codable(values: Array) -> bool:
    return bool(values.size) and is_safe_to_square(values)


def _step_factor(node: ir.Node) -> float | None:
    """For a node whose result can have the very codes of its input, as after a Mul by 2."""
    if keeps_codes(node) and operands_of(node):
        return 1.0
    if not is_op(node, "Mul", "Div") or len(operands_of(node)) != 2:
        return None
    first, second = map(scalar, node.inputs)
    factor = first if is_op(node, "Mul") and second is None else second
    if factor is None or not 1e-4 < factor < 1e4 or all(map(is_constant, node.inputs)):
        return None
    return factor if is_op(node, "Mul") else 1 / factor
