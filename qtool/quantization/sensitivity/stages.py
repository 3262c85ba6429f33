"""A float model cut behind each layer, so that it can be run again from any of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from qtool.graph.parts import open_part, read_from_outside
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
                outside = read_from_outside(nodes, model.graph)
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
        return open_part(self._model, nodes, fed, outputs, self._resources)
