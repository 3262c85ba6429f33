"""Copies of a model whose random operators give the same noise for the same input.

A `seed` attribute cannot do this, since the generator moves on with each call and differs between
runtimes. So each operator reads a table of draws, made from its name. Where it starts reading
comes from a hash of the sample, which `seeded` adds to the feeds. Every sample thus has noise of
its own, whatever its place in a batch, and has it in the float model and the quantized one alike.
"""

import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, bodies_of, graph_of
from qtool.graph.load import ModelFile
from qtool.graph.passes.flatten import flatten
from qtool.graph.passes.opset import upgrade_opset
from qtool.graph.query import attribute, constant, input_at, is_op, operand
from qtool.graph.shapes import infer_shapes
from qtool.signature import Array, Feeds

_NORMAL = ("RandomNormal", "RandomNormalLike")
_UNIFORM = ("RandomUniform", "RandomUniformLike")
_DRAWING = (*_NORMAL, *_UNIFORM, "Bernoulli", "Dropout", "Multinomial")
_SEEDS = "qtool.noise_seeds"
_DRAWS = 65521  # a prime, so that no axis of a tensor is in step with the table
_TURN_STRIDE = 251  # keeps products below 2**24, since OpenVINO may compute them in float32


def is_random(file: ModelFile) -> bool:
    """Whether the model has random operators, at any depth."""
    if file.op_types.isdisjoint(_DRAWING):
        return False
    model = file.model.clone()
    flatten(model)
    return any(map(_draws, model.graph.all_nodes()))


def repeatable_file(file: ModelFile) -> ModelFile:
    """The file itself if it is not random. Run the result on `seeded` feeds."""
    if not is_random(file):
        return file
    model = file.model.clone()
    flatten(model)
    upgrade_opset(Editor(model))
    return replace(file, model=repeatable(model), differs_from_file=True)


def repeatable(model: ir.Model) -> ir.Model:
    """The same for a model that is normalised already. Its tensors keep their names."""
    if not any(map(_draws, model.graph.all_nodes())):
        return model
    model = model.clone()
    infer_shapes(model)
    editor = Editor(model)
    seeds = ir.Value(name=_SEEDS, type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([None, 1]))
    model.graph.inputs.append(seeds)
    # Read in plain order, the noise of two samples would be one sequence, shifted.
    order = editor.constant("noise", np.random.default_rng(0).permutation(_DRAWS).astype(np.int64))
    for node in list(filter(_draws, model.graph.all_nodes())):
        results = _Replacement(editor, node, seeds, order).results()
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                editor.move_readers(old, new)
        graph_of(node).remove(node, safe=True)
    editor.tidy()
    return model


def seeded(feeds: Feeds, model: ir.Model) -> Feeds:
    """The feeds, with a seed for each sample if this is a repeatable copy of a random model."""
    if all(value.name != _SEEDS for value in model.graph.inputs):
        return feeds
    arrays = [np.asarray(feeds[name]) for name in sorted(feeds)]
    rows = next((len(array) for array in arrays if array.ndim > 1 and len(array)), 1)
    seeds = [0] * rows
    for array in arrays:
        for row in range(rows):
            part = array[row : row + 1] if array.shape[:1] == (rows,) else array
            content = str(part.tolist()).encode() if part.dtype.kind in "OU" else part.tobytes()
            seeds[row] = zlib.crc32(content, seeds[row])
    return {**feeds, _SEEDS: np.array(seeds, np.int64)[:, None] % _DRAWS}


def _draws(node: ir.Node) -> bool:
    if not is_op(node, "Dropout"):
        return is_op(node, *_DRAWING)
    training = input_at(node, 2)
    return training is not None and ((flag := constant(training)) is None or bool(flag.any()))


class _Replacement:
    """Builds the nodes that stand in for one random operator."""

    def __init__(self, editor: Editor, node: ir.Node, seeds: ir.Value, order: ir.Value) -> None:
        self._editor, self._node, self._seeds, self._order = editor, node, seeds, order
        self._random = np.random.default_rng(zlib.crc32(str(node.name).encode()))
        self._constant = partial(editor.constant, "noise")
        self._ints = partial(editor.ints, "noise")

    def results(self) -> list[ir.Value]:
        node, source = self._node, input_at(self._node, 0)
        if is_op(node, "Multinomial"):
            return [self._cast(self._choices(), attribute(node, "dtype", ir.DataType.INT32))]
        dtype = attribute(node, "dtype") or (source and source.dtype) or ir.DataType.FLOAT
        shape = self._op("Shape", source) if source else self._ints(*attribute(node, "shape"))
        if is_op(node, *_NORMAL):
            mean, scale = attribute(node, "mean", 0.0), attribute(node, "scale", 1.0)
            table = mean + scale * self._random.standard_normal(_DRAWS)
        else:
            low, high = attribute(node, "low", 0.0), attribute(node, "high", 1.0)
            table = low + (high - low) * self._random.random(_DRAWS, np.float32)
        noise = self._read(table, shape)
        if is_op(node, "Dropout"):
            return self._dropped(noise, dtype)
        if is_op(node, "Bernoulli"):
            noise = self._op("Less", noise, self._cast(operand(node, 0)))
        return [self._cast(noise, dtype)]

    def _choices(self) -> ir.Value:
        """The largest logit after adding Gumbel noise is a fair draw."""
        logits = self._op("Unsqueeze", self._cast(operand(self._node, 0)), self._ints(1))
        count = self._ints(1, attribute(self._node, "sample_size", 1), 1)
        shape = self._op("Mul", self._op("Shape", logits), count)
        noisy = self._op("Add", logits, self._read(self._random.gumbel(size=_DRAWS), shape))
        return self._op("ArgMax", noisy, axis=2, keepdims=0)

    def _dropped(self, uniform: ir.Value, dtype: ir.DataType) -> list[ir.Value]:
        ratio = input_at(self._node, 1) or self._constant(np.float32(0.5))
        ratio = self._op("Mul", self._cast(ratio), self._cast(operand(self._node, 2)))
        kept = self._op("GreaterOrEqual", uniform, ratio)
        share = self._op("Sub", self._constant(np.float32(1)), ratio)
        factor = self._cast(self._op("Div", self._cast(kept), share), dtype)
        return [self._op("Mul", operand(self._node, 0), factor), kept]

    def _read(self, table: Array, shape: ir.Value) -> ir.Value:
        """A tensor of draws in equal parts, one for each seed."""
        op, one, period = self._op, self._ints(1), self._ints(_DRAWS)
        sizes = op("Max", shape, one)  # Reshape gives a size of zero another meaning
        count = op("ReduceProd", op("Concat", sizes, one, axis=0))
        starts = self._seeds
        for turn in self._turns():
            starts = op("Add", starts, turn)
            starts = op("Mod", op("Mul", starts, self._ints(_TURN_STRIDE)), period)
        rows = op("Size", self._seeds)
        length = op("Squeeze", op("Div", op("Sub", op("Add", count, rows), one), rows))
        steps = op("Range", self._constant(np.int64(0)), length, self._constant(np.int64(1)))
        steps = op("Gather", self._order, op("Mod", steps, period))
        places = op("Reshape", op("Mod", op("Add", starts, steps), period), self._ints(-1))
        places = op("Slice", places, self._ints(0), count)
        drawn = op("Gather", self._constant(table.astype(np.float32)), places)
        return op("Expand", op("Reshape", drawn, sizes), shape)

    def _turns(self) -> list[ir.Value]:
        """The counters of the loops around the operator."""
        loops = (node for node in self._editor.model.graph.all_nodes() if is_op(node, "Loop"))
        bodies = (body for loop in loops for body in bodies_of(loop))
        return [body.inputs[0] for body in bodies if self._node in body.all_nodes()]

    def _cast(self, value: ir.Value, dtype: int = ir.DataType.FLOAT) -> ir.Value:
        return self._op("Cast", value, to=int(dtype))

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self._editor.add(self._node, op_type, inputs, "noise", **attributes)
