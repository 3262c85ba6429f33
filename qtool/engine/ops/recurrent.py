"""LSTM and GRU: one product for all the steps' inputs, and then a kernel that takes the steps."""

from typing import NamedTuple

import numpy as np

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Graph, Node
from qtool.engine.ops.registry import lowers
from qtool.engine.ops.views import sliced
from qtool.engine.steps import Builder
from qtool.engine.view import Value, View
from qtool.kernels import FloatWeights
from qtool.signature import Array

_RECURRENT = "qtool:Recurrent"
_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Direction(NamedTuple):
    is_backwards: bool
    of_input: FloatWeights
    of_state: FloatWeights
    input_bias: Array
    state_bias: Array


def take_recurrent_layers(graph: Graph) -> None:
    """Those that PyTorch and Keras export by default."""
    for node in graph.having(*_ACTIVATIONS):
        x, w, r, bias, lengths, state, cell, peepholes = map(node.input, range(8))
        attrs, backwards = node.attrs, _BACKWARDS.get(node.attrs.get("direction", "forward"), [])
        usual = _ACTIVATIONS[node.op] * len(backwards)
        if lengths or peepholes or any(map(attrs.get, ("clip", "input_forget", "layout"))):
            continue
        if attrs.get("activations", usual) != usual:
            continue
        if node.op == "GRU" and not attrs.get("linear_before_reset"):
            continue
        width = attrs.get("hidden_size", 0)
        rows = len(backwards), width * (4 if node.op == "LSTM" else 3)
        shapes = {w: (*rows, *(graph.shape(w) or (0,))[-1:]), r: (*rows, width)}
        shapes |= {bias: (rows[0], 2 * rows[1])} if bias else {}
        if not all(
            graph.shape(name) == shape and all(shape) and graph.dtype(name) == np.float32
            for name, shape in shapes.items()
        ):
            continue
        biases = graph.array(bias) if bias else np.zeros((rows[0], 2 * rows[1]), np.float32)
        parts = zip(backwards, graph.array(w), graph.array(r), biases, strict=True)
        directions = [
            _Direction(back, FloatWeights(fed.T), FloatWeights(recalled.T), *np.split(both, 2))
            for back, fed, recalled, both in parts
        ]
        own = {"directions": directions, "op_type": node.op}
        graph.define(Node(_RECURRENT, [x, state, cell], node.outputs, own, node.name))


@lowers(_RECURRENT)
def _recurrent(
    b: Builder, node: Node, x: Value, state: Value | None, cell: Value | None
) -> list[Value]:
    directions: list[_Direction] = node.attrs["directions"]
    depth, width = directions[0].of_input.depth, directions[0].of_state.depth
    if x.dtype != np.float32 or x.shape[2:] != (depth,) or not x.shape[0]:
        raise ValueError(f"its input, {x.dtype} {list(x.shape)}, does not fit its weights")
    steps, batch, _ = x.shape
    shape, columns = (len(directions), batch, width), directions[0].of_state.columns
    # Both directions of a step lie together, which is how the next layer reads them.
    states = b.new_in_order((steps, *shape), np.float32, (0, 2, 1, 3))
    last_state, last_cell = b.new(shape, np.float32), b.new(shape, np.float32)
    firsts = {"first_state": state} | (
        {"first_cell": cell} if node.attrs["op_type"] == "LSTM" else {}
    )
    for place, own in enumerate(directions):
        fed = b.new((steps, batch, columns), np.float32)
        b.step("float_gemm", {"x": x}, fed, fed.size * depth, weights=own.of_input)
        in_order = slice(None, None, -1 if own.is_backwards else 1)
        inputs = {"x": sliced(b.map("Add", fed, own.input_bias), 0, in_order)}
        for name, given in firsts.items():
            first = np.zeros(shape, np.float32) if given is None else given
            if first.shape != shape:
                raise ValueError(f"its first state is {list(first.shape)}, not {list(shape)}")
            inputs[name] = b.reshape(sliced(first, 0, slice(place, place + 1)), shape[1:])
        out = _at(states, 1, place).sliced(0, in_order)
        outputs = {"out": out} | ({"cell": _at(last_cell, 0, place)} if len(firsts) > 1 else {})
        macs = fed.size * width
        b.step("recurrent", inputs, outputs, macs, weights=own.of_state, bias=own.state_bias)
        b.copy(_at(out, 0, steps - 1), _at(last_state, 0, place))
    macs = len(directions) * steps * batch * columns * (depth + width)
    b.lowered.work.layers.append(LayerWork(node.name, node.attrs["op_type"], macs, "float kernel"))
    return [states, last_state, last_cell]


def _at(x: View, axis: int, place: int) -> View:
    part = x.sliced(axis, slice(place, place + 1)).reshaped(x.shape[:axis] + x.shape[axis + 1 :])
    assert part is not None
    return part
