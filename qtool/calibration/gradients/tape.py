"""Running a float model forward with every tensor kept, and then backward."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from qtool.calibration.gradients.fused import FUSED_RULES
from qtool.calibration.gradients.rules import RULES, Step
from qtool.calibration.gradients.stages import StagedTensors, Stages
from qtool.graph.parts import open_part, read_from_outside
from qtool.graph.query import constant, is_op
from qtool.graph.randomness import repeatable, seeded
from qtool.graph.save import open_in_ort
from qtool.graph.shapes import forget_shapes
from qtool.resources import Resources
from qtool.runtime import OrtSession
from qtool.signature import Array, Feeds

Tensors = Mapping[str, Any]
Gradients = dict[ir.Value, Array]

# These only pick elements of their first input, so running them on positions tells which.
_PICKING = (
    *("Compress", "DepthToSpace", "Gather", "GatherElements", "GatherND", "Pad", "Resize"),
    *("ReverseSequence", "Slice", "SpaceToDepth", "Tile", "Trilu"),
)


class Tape:
    """Covers the main graph. Many threads may use it at once."""

    def __init__(self, model: ir.Model, resources: Resources, *, in_stages: bool = False) -> None:
        """`in_stages` takes one more forward pass, and a fraction of the memory."""
        self.model = repeatable(model)
        self._resources = replace(resources, threads=1)
        self._source = (Stages if in_stages else _open_exposed)(self.model, self._resources)
        self._parts: dict[ir.Node, OrtSession] = {}
        self._lock = threading.Lock()

    def forward(self, feeds: Feeds) -> Tensors:
        feeds = seeded(feeds, self.model)
        if isinstance(self._source, Stages):
            return StagedTensors(self._source, feeds)
        return {**feeds, **self._source.run(feeds)}

    def backward(
        self, tensors: Tensors, seeds: Gradients, random: np.random.Generator
    ) -> Iterator[tuple[Step, Gradients]]:
        """Each node that the seeds reach, last first, with what it hands to its inputs."""
        pending = dict(seeds)

        def look_up(value: ir.Value | None) -> Any:
            return None if value is None else tensors.get(str(value.name), constant(value))

        for node in reversed(self.model.graph):
            gradients = [pending.pop(value, None) for value in node.outputs]
            if all(gradient is None for gradient in gradients):
                continue
            inputs, outputs = (list(map(look_up, side)) for side in (node.inputs, node.outputs))
            step = Step(node, inputs, outputs, gradients)
            handed = self._through(step, tensors, random)
            for value, gradient in handed.items():
                pending[value] = pending[value] + gradient if value in pending else gradient
            yield step, handed

    def _through(self, step: Step, tensors: Tensors, random: np.random.Generator) -> Gradients:
        node, read = step.node, read_from_outside([step.node], self.model.graph)
        floats = {v: x for v in read if is_float_array(x := tensors.get(str(v.name)))}
        if is_op(node, *_PICKING):
            source = node.inputs[0]
            return {source: self._unpicked(step, tensors)} if source in floats else {}
        rule = {"": RULES, "com.microsoft": FUSED_RULES}.get(node.domain, {}).get(node.op_type)
        if rule is None or not step.y.size:
            return {value: _as_noisy(step, x, random) for value, x in floats.items()}
        handed: Gradients = {}
        for index, value in enumerate(node.inputs):
            if value in floats:
                gradient = _summed_to(rule(step, index), floats[value].shape)
                handed[value] = handed[value] + gradient if value in handed else gradient
        return handed

    def _unpicked(self, step: Step, tensors: Tensors) -> Array:
        """An operator that blends neighbours, as a linear Resize does, counts as taking one."""
        node, size = step.node, step.x.size
        fed = {str(v.name): tensors[str(v.name)] for v in node.inputs if v and v.name in tensors}
        # Counted from one, since padding is zero.
        positions = np.arange(1, size + 1, dtype=np.float32).reshape(step.x.shape)
        fed[next(iter(fed))] = positions.astype(step.x.dtype, copy=False)
        with self._lock:
            if node not in self._parts:
                self._parts[node] = open_part(
                    self.model, [node], fed, node.outputs, self._resources
                )
        (picked,) = self._parts[node].run(fed).values()
        places = np.nan_to_num(picked.ravel()).clip(0, size).astype(np.intp).clip(0, size)
        sums = np.bincount(places, step.g.ravel(), size + 1)
        return sums[1:].astype(np.float32).reshape(step.x.shape)


def _open_exposed(model: ir.Model, resources: Resources) -> OrtSession:
    copy = model.clone()
    for value in (value for node in copy.graph for value in node.outputs):
        is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
        if value.name and is_tensor and not value.is_graph_output():
            copy.graph.outputs.append(value)
    forget_shapes(copy)
    config = {"session.disable_prepacking": "1"}  # packed weights are a second copy
    return open_in_ort(
        copy, what="the float model", resources=resources, config=config, optimise=False
    )


def is_float_array(x: object) -> TypeGuard[Array]:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size > 0


def noise_like(x: Array, random: np.random.Generator) -> Array:
    """Random signs."""
    bits = np.unpackbits(np.frombuffer(random.bytes(-(-x.size // 8)), np.uint8), count=x.size)
    signs: Array = bits.astype(np.float32).reshape(x.shape) * 2 - 1
    return signs


def relative_effect(step: Step) -> float:
    """The error power that a node's results cause if their own error is as large as they are."""
    pairs = zip(step.gradients, step.outputs, strict=True)
    return sum(_power(g) * g.size * _power(y) for g, y in pairs if g is not None and g.size)


def _power(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).mean())


def _as_noisy(step: Step, x: Array, random: np.random.Generator) -> Array:
    """An operator with no rule is taken to leave the ratio of error to signal as it is."""
    power = _power(x) * x.size
    return noise_like(x, random) * (float(np.sqrt(relative_effect(step) / power)) if power else 0)


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    extra = gradient.ndim - len(shape)
    axes = [n for n in range(gradient.ndim) if n < extra or shape[n - extra] < gradient.shape[n]]
    summed = gradient.sum(tuple(axes)) if axes else gradient
    return np.asarray(summed, np.float32).reshape(shape)
