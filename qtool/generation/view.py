"""A generative model as one graph that reads a whole text in one call, for calibration.

A layer meets the same rows whether its tokens come all at once or one at a time. So this graph
stands for every branch and every file, and its weights' codes are used in them all.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from qtool.data.dataset import Batch, Dataset
from qtool.errors import QtoolError
from qtool.generation.cache import BRANCH, ENCODER_MASK, ENCODER_STATES, State, call_of
from qtool.generation.model import GenerativeModel, logits_of
from qtool.generation.runner import GUIDE, Generator
from qtool.graph.edit import Editor
from qtool.graph.load import ModelFile
from qtool.graph.normalise import normalise
from qtool.graph.passes.flatten import flatten
from qtool.graph.query import attribute, is_op
from qtool.graph.save import open_reference
from qtool.graph.shapes import infer_shapes
from qtool.resources import Resources
from qtool.signature import Feeds

_DECODERS = "decoder: "
"""Before the names of the decoder's inputs, which may repeat the encoder's."""


def calibrated_graph(file: ModelFile) -> ir.Model:
    """What calibration observes and planning reads."""
    if not isinstance(file, GenerativeModel):
        return normalise(file)
    view = normalise(file.by_name[file.roles.first])
    _take_branch_without_cache(view.graph)
    view.graph.outputs[:] = [logits_of(view)]
    for value in view.graph.inputs:
        value.name = f"{_DECODERS}{value.name}"
    if file.encoder:
        _put_in_front(view, normalise(file.encoder))
    Editor(view).tidy()
    infer_shapes(view)
    return view


def _take_branch_without_cache(graph: ir.Graph) -> None:
    for node in [node for node in graph if is_op(node, "If")]:
        if node.inputs[0] is None or node.inputs[0].name != BRANCH:
            continue
        body = attribute(node, "else_branch")
        nodes, results = list(body), list(body.outputs)
        body.outputs.clear()
        body.remove(nodes)
        graph.insert_before(node, nodes)
        for old, new in zip(node.outputs, results, strict=True):
            name, old.name = old.name, f"{old.name} of the If"
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            if new.producer():
                new.name = name


def _put_in_front(view: ir.Model, encoder: ir.Model) -> None:
    if view.opset_imports.get("") != encoder.opset_imports.get(""):
        raise QtoolError("The encoder and the decoder have different opsets. Export them together.")
    graph, source = view.graph, encoder.graph
    nodes, inputs, states = list(source), list(source.inputs), source.outputs[0]
    weights = list(source.initializers.values())
    for held in (source.outputs, source.inputs, source.initializers):
        held.clear()
    source.remove(nodes)
    editor = Editor(view)
    for value in weights:
        value.name = editor.fresh(str(value.name))
        graph.register_initializer(value)
    graph.extend(nodes)
    joints = {ENCODER_STATES: states}
    if mask := next((x for x in inputs if x.name == "attention_mask"), None):
        joints[ENCODER_MASK] = mask
    for value in list(graph.inputs):
        if joint := joints.get(str(value.name).removeprefix(_DECODERS)):
            same_type = editor.add(
                joint.producer() or nodes[0], "Cast", [joint], "joint", to=value.dtype
            )
            value.replace_all_uses_with(same_type)
            graph.inputs.remove(value)
    graph.inputs.extend(inputs)
    view.opset_imports.update(encoder.opset_imports)
    flatten(view)


def calibrated_data(file: ModelFile, dataset: Dataset, resources: Resources) -> Dataset:
    """The samples as calls of `calibrated_graph`."""
    if not isinstance(file, GenerativeModel):
        return dataset
    return _Calls(dataset, _Filler(file, resources), range(len(dataset)))


class _Filler:
    """An encoder-decoder's text is the one that the float model writes."""

    def __init__(self, model: GenerativeModel, resources: Resources) -> None:
        self._model, self._texts = model, dict[int, list[int]]()
        self._generator = None
        if model.encoder:
            self._generator = Generator(model, lambda x: open_reference(x, resources=resources).run)
        joined = {ENCODER_STATES, ENCODER_MASK} if model.encoder else set()
        self._inputs = [x for x in model.by_name[model.roles.first].inputs if x.name not in joined]

    def __call__(self, feeds: Feeds, position: int) -> Feeds:
        if self._generator and position not in self._texts:
            self._texts[position] = self._generator(feeds)[GUIDE][0].tolist()
        ids = self._texts[position] if self._generator else feeds["input_ids"][0].tolist()
        call = call_of(self._inputs, State(), ids, self._model.settings)
        own = {f"{_DECODERS}{name}": x for name, x in call.items()}
        return own | {name: np.asarray(x) for name, x in feeds.items() if self._generator}


class _Calls(Dataset):
    def __init__(self, samples: Dataset, fill: _Filler, positions: Sequence[int]) -> None:
        self._samples, self._fill, self._positions = samples, fill, positions
        self.conventions = samples.conventions

    def __len__(self) -> int:
        return len(self._samples)

    def batches(self, size: int) -> Iterator[Batch]:
        for position, batch in zip(self._positions, self._samples.batches(1), strict=True):
            feeds = self._fill(batch.feeds, position)
            yield Batch(feeds, batch.names, whole_call=True, given=batch.feeds)

    def subset(self, indices: Sequence[int]) -> Dataset:
        positions = [self._positions[index] for index in indices]
        return _Calls(self._samples.subset(indices), self._fill, positions)

    def fingerprint(self) -> str:
        return self._samples.fingerprint()
