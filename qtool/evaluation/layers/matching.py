"""Recovering a plan from a quantized file: which of its nodes stand for the float model's."""

from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.engine.survey import decoded_graph
from qtool.errors import QtoolError
from qtool.evaluation.layers.reading import PlanReader, UnknownForm
from qtool.evaluation.metadata import Interface, read_metadata
from qtool.evaluation.results import Section, Treatment
from qtool.graph.layers import Layer, Weight, find_layers, find_other_weights
from qtool.graph.load import ModelFile
from qtool.graph.operators import operator_of
from qtool.graph.passes.flatten import flatten
from qtool.graph.query import input_at
from qtool.quantization.emit.metadata import read_channel_maps
from qtool.quantization.plan import Plan

# What ONNX Runtime's quantizer appends to a node's name, and to a weight's.
_NODE_SUFFIXES = ("", "_quant", "_MatMul_quant")
_WEIGHT_SUFFIX = "_quantized"
_DECODING = (
    "Cast",
    "DequantizeLinear",
    "Identity",
    "Mul",
    "QuantizeLinear",
    "Reshape",
    "Transpose",
)


class _Planned(Section):
    name: str
    treatment: Treatment


@dataclass
class Recovered:
    model: ir.Model
    """A private copy of the quantized model."""
    plan: Plan = field(default_factory=Plan)
    """Only what a simulation needs. Layers that stayed float are left out."""
    results: dict[str, str] = field(default_factory=dict)
    """By a layer's name, the tensor of `model` that holds its result, or "" if none does."""
    missed: dict[str, list[str]] = field(default_factory=dict)
    """Nodes that cannot be analysed, by the reason."""


def recover_plan(model: ir.Model, quantized: ModelFile) -> Recovered:
    """`model` is the normalised float model."""
    found, layers = Recovered(quantized.model.clone()), find_layers(model)
    flatten(found.model)
    listed = read_metadata(quantized, "qtool.plan", list[_Planned]) or []
    treatments = {layer.name: layer.treatment for layer in listed}
    interface = read_metadata(quantized, "qtool.interface", Interface) or Interface()
    counterparts = _Counterparts(found.model)
    reader = PlanReader(decoded_graph(found.model), interface, found.plan, found.results)
    for weight in (*find_other_weights(model), *layers):
        name, other, reason = weight.name, counterparts.of(weight), None
        if treatments.get(name) == "float" or (other and not _is_quantized(other, weight)):
            continue
        if other is None:
            reason = "no node of the quantized model has the same name or weight"
        elif weight.node.graph is not model.graph or other.graph is not found.model.graph:
            reason = "inside an If, Loop or Scan"
        else:
            try:
                reader.read(weight, other, treatments.get(name))
            except (UnknownForm, ValueError):  # shapes that do not fit
                reason = "quantized in a form that qtool does not know, or with other shapes"
        if reason and name not in found.missed.setdefault(reason, []):
            found.missed[reason].append(name)
    try:
        _add_channel_maps(found.plan, layers, quantized.model)
    except ValueError as error:
        raise QtoolError(
            f"The channel maps in the metadata of {quantized.path} are damaged. "
            "Quantize the model again."
        ) from error
    return found


def _add_channel_maps(plan: Plan, layers: list[Layer], quantized: ir.Model) -> None:
    maps = read_channel_maps(quantized)
    for layer in layers:
        if layer.slot in plan.weights and layer.name in maps:
            plan[layer].input_map, plan[layer].output_map = maps[layer.name]
            sides = zip(maps[layer.name], (layer.inputs, layer.outputs), strict=True)
            if any(side and len(side.scale) != channels for side, channels in sides):
                raise ValueError("a map has the wrong number of channels")


class _Counterparts:
    """Finds a node of the quantized model by its name, or as the only reader of a weight."""

    def __init__(self, model: ir.Model) -> None:
        nodes = [node for node in model.graph.all_nodes() if node.op_type not in _DECODING]
        self._by_name = {str(node.name): node for node in nodes}
        self._by_weight: dict[str, list[ir.Node]] = {}
        for node in nodes:
            for value in filter(None, node.inputs):
                name = str(_ancestors(value)[-1].name).removesuffix(_WEIGHT_SUFFIX)
                self._by_weight.setdefault(name, []).append(node)

    def of(self, weight: Weight) -> ir.Node | None:
        named = (self._by_name.get(f"{weight.name}{suffix}") for suffix in _NODE_SUFFIXES)
        readers = self._by_weight.get(str(weight.value.name), [])
        candidates = filter(None, [*named, *(readers if len(readers) == 1 else ())])
        looks_up = weight.operator.looks_up
        return next((node for node in candidates if operator_of(node).looks_up == looks_up), None)


def _ancestors(value: ir.Value) -> list[ir.Value]:
    """The value, and those that it is decoded or rearranged from, back to the first."""
    chain = [value]
    while (node := chain[-1].producer()) and node.op_type in _DECODING and node.inputs[0]:
        chain.append(node.inputs[0])
    return chain


def _is_quantized(node: ir.Node, weight: Weight) -> bool:
    value = input_at(node, weight.index)
    if operator_of(node).is_integer or value is None:
        return True
    *decoded, first = _ancestors(value)
    if any((maker := x.producer()) and maker.op_type == "DequantizeLinear" for x in decoded):
        return True
    return first.const_value is not None and not first.const_value.dtype.is_floating_point()
