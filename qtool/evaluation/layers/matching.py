"""Which nodes of a quantized file stand for the float model's layers and embedding tables."""

from base64 import b64decode
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, NonNegativeInt, model_validator

from qtool.errors import QtoolError
from qtool.evaluation.layers.constants import UnknownForm, evaluate, is_stored
from qtool.evaluation.layers.forms import LAYER_OPS, read_form, weights_of
from qtool.evaluation.layers.simulation import Simulated, SimulatedLayer, SimulatedTable
from qtool.evaluation.metadata import read_metadata
from qtool.evaluation.results import Section, Treatment
from qtool.graph.layers import Layer, find_layers, find_other_weights
from qtool.graph.load import ModelFile
from qtool.graph.passes.flatten import flatten
from qtool.graph.query import is_op, weight_of
from qtool.quantization.emit.metadata import LayerMaps, read_channel_maps
from qtool.quantization.plan import ChannelMap

# What ONNX Runtime's quantizer appends to a node's name, and to a weight's.
_NODE_SUFFIXES = ("", "_quant", "_MatMul_quant")
_WEIGHT_SUFFIX = "_quantized"


class _Planned(Section):
    name: str
    treatment: Treatment


class _ListedMap(BaseModel, strict=True, extra="forbid"):
    scale: list[float]
    shift: list[float]


class _PackedMap(BaseModel, strict=True, extra="forbid"):
    log_scale: str
    half_shift: str = ""

    @model_validator(mode="after")
    def _has_two_bytes_a_channel(self) -> Self:
        sizes = {len(b64decode(getattr(self, name))) for name in self.model_fields_set}
        if len(sizes) > 1 or sizes.pop() % 2:
            raise ValueError("its sizes differ")
        return self


class _StoredMaps(BaseModel, strict=True):
    maps: list[_ListedMap | _PackedMap]
    layers: dict[str, tuple[NonNegativeInt | None, NonNegativeInt | None]]

    @model_validator(mode="after")
    def _has_each_map(self) -> Self:
        if any(n is not None and n >= len(self.maps) for ns in self.layers.values() for n in ns):
            raise ValueError("a map is missing")
        return self


@dataclass
class Matches:
    model: ir.Model
    """A private copy of the quantized model, which the matches point into."""
    found: list[Simulated] = field(default_factory=list)
    missed: dict[str, list[str]] = field(default_factory=dict)
    """Layers that cannot be analysed, by the reason."""


def match_layers(model: ir.Model, quantized: ModelFile) -> Matches:
    """`model` is the normalised float model. Layers that stayed float are left out."""
    counterparts = _Counterparts(quantized)
    matches = Matches(counterparts.model)
    layers = {layer.node: layer for layer in find_layers(model)}
    tables = {table.node for table in find_other_weights(model) if table.operator.looks_up}
    for node in model.graph.all_nodes():
        if (node not in layers and node not in tables) or counterparts.kept_float(node):
            continue
        other, reason = counterparts.of(node), None
        if other is None:
            reason = "no node of the quantized model has the same name or weight"
        elif not _holds_codes(weights_of(other)):
            continue
        elif node.graph is not model.graph or other.graph is not matches.model.graph:
            reason = "inside an If, Loop or Scan"
        else:
            try:
                layer = layers.get(node)
                matches.found.append(
                    counterparts.layer(layer, other) if layer else counterparts.table(node, other)
                )
            except (UnknownForm, ValueError, ZeroDivisionError):  # shapes or ranks that do not fit
                reason = "quantized in a form that qtool does not know, or with other shapes"
        if reason:
            matches.missed.setdefault(reason, []).append(str(node.name))
    return matches


class _Counterparts:
    def __init__(self, quantized: ModelFile) -> None:
        self._file, self.model = quantized, quantized.model.clone()
        flatten(self.model)
        nodes = [n for n in self.model.graph.all_nodes() if n.op_type in (*LAYER_OPS, "Gather")]
        self._nodes = {str(node.name): node for node in nodes}
        self._values = {v.name: v for node in self.model.graph for v in node.outputs}
        self._by_weight: dict[str, list[ir.Node]] = {}
        for node in nodes:
            if (stored := _origin(weights_of(node))) is not None:
                name = str(stored.name).removesuffix(_WEIGHT_SUFFIX)
                self._by_weight.setdefault(name, []).append(node)
        plan = read_metadata(quantized, "qtool.plan", list[_Planned]) or []
        self._planned = {layer.name: layer.treatment for layer in plan}
        try:
            read_metadata(quantized, "qtool.channel_maps", _StoredMaps)
        except QtoolError as error:
            raise self._damaged() from error
        with np.errstate(all="ignore"):
            self._maps: LayerMaps = read_channel_maps(quantized.model)

    def kept_float(self, node: ir.Node) -> bool:
        return self._planned.get(str(node.name)) == "float"

    def of(self, node: ir.Node) -> ir.Node | None:
        named = (self._nodes.get(f"{node.name}{suffix}") for suffix in _NODE_SUFFIXES)
        weight = weights_of(node)
        readers = self._by_weight.get(str(weight and weight.name), [])
        candidates = filter(None, [*named, *(readers if len(readers) == 1 else ())])
        return next((n for n in candidates if is_op(n, "Gather") == is_op(node, "Gather")), None)

    def layer(self, layer: Layer, node: ir.Node) -> SimulatedLayer:
        planned = self._planned.get(layer.name)
        # In qtool's files only a static Conv rounds its own result.
        takes_result = planned is None or (planned == "static" and layer.operator.requantizes)
        form = read_form(node, layer, takes_result=takes_result)
        if planned == "weight_only":
            form.input = None  # what it reads was rounded for another layer
        form.weights(layer)
        before, after = self._maps.get(layer.name, (None, None))
        if not _is_sound(before, layer.inputs) or not _is_sound(after, layer.outputs):
            raise self._damaged()
        return SimulatedLayer(layer, form, before, after)

    def table(self, gather: ir.Node, node: ir.Node) -> SimulatedTable:
        rows, table = self._values.get(gather.outputs[0].name), weight_of(gather, 0)
        assert table is not None
        count, width = table.shape.numpy()
        stored = _origin(weights_of(node))
        if rows is None or stored is None or stored.shape != table.shape:
            raise UnknownForm
        if evaluate(rows, np.array([count - 1])).shape != (1, width):
            raise UnknownForm
        return SimulatedTable(gather, rows)

    def _damaged(self) -> QtoolError:
        return QtoolError(
            f"The channel maps in the metadata of {self._file.path} are damaged. "
            "Quantize the model again."
        )


def _origin(value: ir.Value | None) -> ir.Value | None:
    """The initializer behind a stored value."""
    if not is_stored(value):
        return None
    while value is not None and (node := value.producer()) is not None:
        value = node.inputs[0]
    return value


def _holds_codes(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None and node.inputs:
        if node.op_type == "DequantizeLinear":
            return True
        value = node.inputs[0]
    tensor = None if value is None else value.const_value
    return tensor is not None and not tensor.dtype.is_floating_point()


def _is_sound(found: ChannelMap | None, channels: int) -> bool:
    if found is None:
        return True
    if not found.scale.shape == found.shift.shape == (channels,):
        return False
    return bool(np.isfinite([found.scale, found.shift]).all() and (found.scale > 0).all())
