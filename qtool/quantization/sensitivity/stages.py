"""A float model cut behind each layer, so that it can be run again from any of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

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
            if outputs := [value for value in made if value in needed]:
                outside = _read_from_outside(nodes, model.graph)
                inputs = {str(v.name): v for v in outside if not v.is_initializer()}
                self._stages.insert(0, _Stage(nodes, inputs, outputs))
                needed.update(outside)
        self._last_reader = {name: stage for stage in self._stages for name in stage.inputs}

    def run(self, feeds: Feeds) -> dict[str, Array]:
        """The wanted tensors, and all that pass between stages."""
        tensors = dict(feeds)
        for stage in self._stages:
            fed = {name: tensors[name] for name in stage.inputs}
            stage.session = stage.session or self.open_part(stage.nodes, fed, stage.outputs)
            tensors |= stage.session.run(fed)
        return tensors

    def rerun(
        self, tensors: Mapping[str, Array], new: Mapping[str, Array], wanted: Sequence[str]
    ) -> dict[str, Array]:
        """Runs only the stages that new values at one cut reach."""
        changed = dict(new)
        for stage in self._stages:
            if stage.session is None or changed.keys().isdisjoint(stage.inputs):
                continue
            changed |= stage.session.run({n: changed.get(n, tensors[n]) for n in stage.inputs})
            for name in stage.inputs:
                if self._last_reader[name] is stage and name not in wanted:
                    changed.pop(name, None)
        return {name: changed.get(name, tensors[name]) for name in wanted}

    def open_part(
        self, nodes: Sequence[ir.Node], fed: Mapping[str, Array], outputs: Sequence[ir.Value]
    ) -> OrtSession:
        """A session for some of the nodes. `fed` is an example of its inputs, weights too."""
        outside = _read_from_outside(nodes, self._model.graph)
        graph = ir.GraphView(
            [value for value in outside if value.name in fed],
            outputs,
            nodes=nodes,
            initializers=[value for value in outside if value.name not in fed],
            opset_imports=dict(self._model.opset_imports),
            name="stage",
        ).clone()
        model = ir.Model(graph, ir_version=self._model.ir_version)
        forget_shapes(model)
        for value in graph.outputs:
            value.type, value.shape = None, None
        for value in graph.inputs:
            value.const_value = None
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
            if value.type is None:  # ONNX cannot infer what a custom operator makes
                value.dtype = ir.DataType.from_numpy(fed[str(value.name)].dtype)
        try:
            return self._load(model)
        except QtoolError:
            # ONNX's shape inference takes some open sizes for zero, as in Resize and Attention.
            for value in graph.inputs:
                value.shape = None
            return self._load(model)

    def _load(self, model: ir.Model) -> OrtSession:
        options = ort.SessionOptions()
        # There are many sessions, which must not each keep their peak memory.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # The highest level would reorder weights and tensors at every border.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        return open_in_ort(
            model,
            what="a part of the float model",
            resources=self._resources,
            options=options,
            config={"session.disable_prepacking": "1"},
        )


def _read_from_outside(nodes: Sequence[ir.Node], graph: ir.Graph) -> list[ir.Value]:
    """With what the nodes' bodies take from the graph around them."""
    inner = [each for node in nodes for body in bodies_of(node) for each in body.all_nodes()]
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(v for node in (*nodes, *inner) for v in node.inputs if v is not None)
    return [value for value in read if value.graph is graph and value not in made]
