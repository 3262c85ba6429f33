"""Carrying the plan of a generative model over to each of its files, weight by weight."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from qtool.generation.model import GenerativeModel
from qtool.graph.layers import Layer, Weight
from qtool.graph.normalise import normalise
from qtool.quantization.blocks.matrices import Twins
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.formats import LayerFormats
from qtool.quantization.plan import Plan, WeightPlan
from qtool.quantization.selection import unsupported_weights


class Parts:
    def __init__(self, model: GenerativeModel, view: PlanningContext) -> None:
        twins = Twins((*view.layers, *view.other_weights))
        self._contexts = {
            name: PlanningContext(normalise(part), view.calibration, view.options)
            for name, part in model.by_name.items()
        }
        self._twins = {
            name: {x: _likest(x, twins) for x in (*context.layers, *context.other_weights)}
            for name, context in self._contexts.items()
        }
        self._held = [
            {twin for weight in own for twin in twins.of(weight)} for own in self._twins.values()
        ]

    def files_holding(self, weight: Weight) -> int:
        return sum(weight in held for held in self._held)

    def models(self, plan: Plan) -> Iterator[ir.Model]:
        for name, context in self._contexts.items():
            own = Plan(unsupported_weights(context))
            for weight, twin in self._twins[name].items():
                own.weights[weight.slot] = _carried_over(
                    weight, None if twin is None else plan[twin]
                )
            yield emit(context, own)


def _likest(weight: Weight, twins: Twins) -> Weight | None:
    alike = [x for x in twins.of(weight) if isinstance(x, Layer) == isinstance(weight, Layer)]
    return max(alike, key=lambda other: other.name == weight.name, default=None)


def _carried_over(weight: Weight, planned: WeightPlan | None) -> WeightPlan:
    if planned is None:
        reason = "only later tokens use it"
        return WeightPlan(weight.node.op_type, LayerFormats(), reason, weight.tensor.size)
    return replace(planned, op_type=weight.node.op_type, bias=None)  # each keeps its own
