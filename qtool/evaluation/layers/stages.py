"""A float model cut behind each layer, so that it can be run again from any of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from qtool.errors import QtoolError
from qtool.graph.edit import bodies_of
from qtool.graph.save import open_in_ort
from qtool.graph.shapes import forget_shapes
from qtool.resources import Resources
from qtool.runtime import OrtSession
from qtool.signature import Array, Feeds


@dataclass
class _Stage:
    nodes: list[ir.Node]
    inputs: dict[str, ir.Value]
    constants: list[ir.Value]
    outputs: list[ir.Value]
    session: OrtSession | None = None


class Stages:
    """The weights are loaded once in all. After a first `run`, many threads may call at once."""

    def __init__(
        self,
        model: ir.Model,
        cuts: Iterable[ir.Value],
        wanted: Iterable[ir.Value],
        resources: Resources,
    ) -> None:
        self._model, self._resources = model, replace(resources, threads=1)
        ends = {value.producer() for value in cuts}
        groups: list[list[ir.Node]] = [[]]
        for node in model.graph:
            groups[-1].append(node)
            if node in ends:
                groups.append([])
        self._stages: list[_Stage] = []
        needed = set(wanted)
        for nodes in reversed(groups):
            made = [value for node in nodes for value in node.outputs]
            read = dict.fromkeys(v for node in nodes for v in _reads(node, model.graph))
            if outputs := [value for value in made if value in needed]:
                outside = [value for value in read if value not in set(made)]
                inputs = {str(v.name): v for v in outside if not v.is_initializer()}
                constants = [value for value in outside if value.is_initializer()]
                self._stages.insert(0, _Stage(nodes, inputs, constants, outputs))
                needed.update(outside)
        self._last_reader = {name: stage for stage in self._stages for name in stage.inputs}

    def run(self, feeds: Feeds) -> dict[str, Array]:
        """The wanted tensors, and all that pass between stages."""
        tensors = dict(feeds)
        for stage in self._stages:
            stage.session = stage.session or self._open(stage, tensors)
            tensors |= stage.session.run({name: tensors[name] for name in stage.inputs})
        return tensors

    def rerun(
        self, tensors: Mapping[str, Array], cut: ir.Value, new: Array, wanted: Sequence[str]
    ) -> dict[str, Array]:
        """Runs only the stages that a new value at one cut reaches."""
        changed = {str(cut.name): new}
        for stage in self._stages:
            if stage.session is None or changed.keys().isdisjoint(stage.inputs):
                continue
            changed |= stage.session.run({n: changed.get(n, tensors[n]) for n in stage.inputs})
            for name in stage.inputs:
                if self._last_reader[name] is stage and name not in wanted:
                    changed.pop(name, None)
        return {name: changed.get(name, tensors[name]) for name in wanted}

    def _open(self, stage: _Stage, tensors: Mapping[str, Array]) -> OrtSession:
        graph = ir.GraphView(
            list(stage.inputs.values()),
            stage.outputs,
            nodes=stage.nodes,
            initializers=stage.constants,
            opset_imports=dict(self._model.opset_imports),
            name="stage",
        ).clone()
        model = ir.Model(graph, ir_version=self._model.ir_version)
        forget_shapes(model)
        for value in graph.outputs:
            value.type, value.shape = None, None
        for value in graph.inputs:
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
            if value.type is None:  # ONNX cannot infer what a custom operator makes
                value.dtype = ir.DataType.from_numpy(tensors[str(value.name)].dtype)
        try:
            return self._load(model)
        except QtoolError:
            # ONNX's shape inference takes some open sizes for zero, as in Resize and Attention.
            for value in graph.inputs:
                value.shape = None
            return self._load(model)

    def _load(self, model: ir.Model) -> OrtSession:
        return open_in_ort(
            model,
            what="a part of the float model",
            resources=self._resources,
            options=lean_options(),
            config={"session.disable_prepacking": "1"},
        )


def lean_options() -> Any:
    """For one of many sessions, which must not each keep their peak memory."""
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # The highest level would reorder weights and tensors at every border.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return options


def _reads(node: ir.Node, graph: ir.Graph) -> list[ir.Value]:
    """With what its bodies take from the graph around them."""
    inner = (each for body in bodies_of(node) for each in body.all_nodes())
    return [v for each in (node, *inner) for v in each.inputs if v is not None and v.graph is graph]
