"""A call's tensors, of which only one stage of the model is held at a time.

What passes from stage to stage is kept, and the rest is computed again when it is asked for. So
neither all of the tensors nor all of the weights are ever in memory together.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from qtool.graph.layers import find_layers
from qtool.graph.parts import open_part, read_from_outside
from qtool.resources import Resources
from qtool.signature import Feeds

_MOST_STAGES, _LEAST_LAYERS = 16, 8


class Stages:
    """Each begins at a layer, where few tensors are in use."""

    def __init__(self, model: ir.Model, resources: Resources) -> None:
        self._model, self._resources = model, resources
        layers = [x.node for x in find_layers(model) if x.node.graph is model.graph]
        step = max(-(-len(layers) // _MOST_STAGES), _LEAST_LAYERS)
        starts = set(layers[step::step])
        self._nodes: list[list[ir.Node]] = [[]]
        for node in model.graph:
            self._nodes += [[]] * (node in starts)
            self._nodes[-1].append(node)
        self._made = [[v for n in nodes for v in n.outputs if v.name] for nodes in self._nodes]
        self._read = [[str(v.name) for v in read_from_outside(x, model.graph)] for x in self._nodes]
        self.passed_on = {name for names in self._read for name in names}
        self.stage_of = {str(v.name): n for n, made in enumerate(self._made) for v in made}

    def run(self, stage: int, known: Mapping[str, Any]) -> dict[str, Any]:
        fed = {name: known[name] for name in self._read[stage] if name in known}
        nodes, made = self._nodes[stage], self._made[stage]
        return open_part(self._model, nodes, fed, made, self._resources).run(fed)


class StagedTensors(Mapping[str, Any]):
    """Cheap to read in the model's order, and in the reverse."""

    def __init__(self, stages: Stages, feeds: Feeds) -> None:
        self._stages, self._fed = stages, list(feeds)
        self._kept: dict[str, Any] = dict(feeds)
        self._held: dict[str, Any] = {}
        self._done = 0

    def __getitem__(self, name: str) -> Any:
        if name not in self._kept and name not in self._held:
            last = self._stages.stage_of[name]
            for stage in range(min(self._done, last), last + 1):
                self._held.clear()
                self._held = self._stages.run(stage, self._kept)
                self._kept |= {k: x for k, x in self._held.items() if k in self._stages.passed_on}
            self._done = max(self._done, last + 1)
        return self._kept[name] if name in self._kept else self._held[name]

    def __iter__(self) -> Iterator[str]:
        return iter((*self._fed, *self._stages.stage_of))

    def __len__(self) -> int:
        return len(self._fed) + len(self._stages.stage_of)
