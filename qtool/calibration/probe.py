"""Running a float model so that its inner tensors come out, even from If and Loop bodies."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from qtool.calibration.sites import Site
from qtool.data.dataset import Batch
from qtool.graph.edit import Editor, bodies_of, graph_of
from qtool.graph.query import is_op, producer, weight_bytes
from qtool.graph.randomness import repeatable, seeded
from qtool.graph.save import open_in_ort
from qtool.graph.shapes import forget_shapes
from qtool.resources import ALL_CORES, Resources
from qtool.signature import Array

_FLOATS = ir.TensorType(ir.DataType.FLOAT)
_PREPACKING_LIMIT_BYTES = 1 << 30  # ONNX Runtime's packed weights are a second copy


class Probe:
    """A copy of a model whose outputs are its sites. Sites are named by their tensors."""

    def __init__(
        self, model: ir.Model, sites: Mapping[ir.Value, Site], resources: Resources = ALL_CORES
    ) -> None:
        copy = repeatable(model).clone()
        values = {value.name: value for value in _all_values(copy)}
        editor = Editor(copy)
        owners = {body: node for node in copy.graph.all_nodes() for body in bodies_of(node)}
        self._taps: dict[str, tuple[str, bool]] = {}
        for original, site in sites.items():
            tap = values[original.name]
            if site.skip is not None:
                tap = _above_skip(editor, tap, values[site.skip.name])
            nested = tap.graph is not copy.graph
            outlet = _lead_out(editor, tap, owners) if nested else tap
            if outlet is None:
                continue
            if not outlet.is_graph_output():
                outlet.type, outlet.shape = _FLOATS, None
                copy.graph.outputs.append(outlet)
            self._taps[str(original.name)] = str(outlet.name), nested
        outlets = {outlet for outlet, _ in self._taps.values()}
        copy.graph.outputs[:] = [x for x in copy.graph.outputs if x.name in outlets or not outlets]
        editor.tidy()
        forget_shapes(copy)
        size = weight_bytes(copy)
        self._seeded = partial(seeded, model=copy)
        self._session = open_in_ort(
            copy,
            what="the float model",
            resources=resources,
            config={
                "session.disable_prepacking": str(int(size > _PREPACKING_LIMIT_BYTES)),
                "session.intra_op.allow_spinning": "0",  # the statistics need those cores
            },
        )

    def run(self, batch: Batch) -> dict[str, list[Array]]:
        """Each site's non-empty values: several in a loop, none in a branch not taken."""
        outputs = self._session.run(self._seeded(batch.feeds))
        found = {
            name: _unpack(outputs[outlet]) if nested else [outputs[outlet]]
            for name, (outlet, nested) in self._taps.items()
        }
        return {name: [batch.real_samples(x) for x in xs if x.size] for name, xs in found.items()}


def _all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs)


def _above_skip(editor: Editor, value: ir.Value, skip: ir.Value) -> ir.Value:
    positive = skip if producer(skip, "Relu") else editor.add(value, "Relu", [skip], "probe")
    return editor.add(value, "Max", [value, editor.add(value, "Neg", [positive], "probe")], "probe")


def _lead_out(editor: Editor, value: ir.Value, owners: dict[ir.Graph, ir.Node]) -> ir.Value | None:
    """Pass a tensor out as records of (rank, shape, elements), which loops can concatenate."""
    path, graph = [], graph_of(value)
    while graph in owners:
        path.append((graph, owners[graph]))
        graph = graph_of(owners[graph])
    if not all(is_op(owner, "If", "Loop") for _, owner in path):
        return None
    flat = editor.ints("probe", -1)
    shape = editor.add(value, "Shape", [value], "probe")
    header = editor.add(
        value, "Concat", [editor.add(value, "Shape", [shape], "probe"), shape], "probe", axis=0
    )
    parts = [
        editor.add(value, "Cast", [header], "probe", to=ir.DataType.FLOAT),
        editor.add(value, "Reshape", [value, flat], "probe"),
    ]
    records = editor.add(value, "Concat", parts, "probe", axis=0)
    nothing = editor.constant("probe", np.zeros(0, np.float32))
    for body, owner in path:
        records.type = _FLOATS
        leave = _leave_branch if owner.op_type == "If" else _leave_loop
        records = leave(editor, owner, body, records, nothing)
    return records


def _leave_branch(
    editor: Editor, owner: ir.Node, body: ir.Graph, records: ir.Value, nothing: ir.Value
) -> ir.Value:
    for branch in bodies_of(owner):
        result = records
        if branch is not body:
            result = editor.add(branch.outputs[0], "Identity", [nothing], "probe")
            result.type = _FLOATS
        branch.outputs.append(result)
    owner.resize_outputs(len(owner.outputs) + 1)
    owner.outputs[-1].name = editor.fresh("probe")
    return owner.outputs[-1]


def _leave_loop(
    editor: Editor, owner: ir.Node, body: ir.Graph, records: ir.Value, nothing: ir.Value
) -> ir.Value:
    carried = len(body.inputs) - 2
    earlier = ir.Value(name=editor.fresh("probe"), type=_FLOATS)
    joined = editor.add(records, "Concat", [earlier, records], "probe", axis=0)
    joined.type = _FLOATS
    body.inputs.append(earlier)
    body.outputs.insert(1 + carried, joined)
    owner.resize_inputs(3 + carried)
    owner.replace_input_with(2 + carried, nothing)
    # Carried values come before scan outputs, so each scan output moves up one place.
    owner.resize_outputs(len(body.outputs) - 1)
    for value in owner.outputs:
        value.name = value.name or editor.fresh("probe")
    for index in range(len(owner.outputs) - 1, carried, -1):
        editor.move_readers(owner.outputs[index - 1], owner.outputs[index])
    return owner.outputs[carried]


def _unpack(records: Array) -> list[Array]:
    arrays = []
    while records.size:
        start = 1 + int(records[0])
        shape = [int(size) for size in records[1:start]]
        arrays.append(records[start : start + math.prod(shape)].reshape(shape))
        records = records[start + math.prod(shape) :]
    return arrays
