"""Checking what a caller feeds to a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qtool.engine.graph import Graph
from qtool.engine.ops.codes import dequantized, quant_from, quantized
from qtool.engine.rewrites.codes import MOVES
from qtool.errors import QtoolError, brief, suggestion
from qtool.kernels import Quant
from qtool.kernels.qtensor import QTensor
from qtool.signature import Array, TensorSpec, fits


def input_quant(graph: Graph, name: str) -> Quant | None:
    """What the codes of an 8-bit input stand for, going by the operators that read them."""
    found: dict[tuple[float, float], Quant] = {}
    pending = [name]
    while pending:
        tensor = pending.pop()
        for node in graph.readers(tensor):
            takes_scale = node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm"))
            if node.inputs[0] != tensor:
                continue
            if node.op in (*MOVES, "Identity"):
                pending += node.outputs
            elif takes_scale and (scale := graph.scalar(node.input(1))) is not None:
                zero = graph.constant(node.input(2))
                quant = quant_from(np.array(scale), zero, graph.dtype(name))
                found[scale, graph.scalar(node.input(2)) or 0] = quant
    return next(iter(found.values())) if len(found) == 1 else None


def checked_feeds(
    feeds: Mapping[str, Any], specs: Sequence[TensorSpec], quants: Mapping[str, Quant | None]
) -> list[Any]:
    """The model's inputs, in order."""
    names = [spec.name for spec in specs]
    if not isinstance(feeds, Mapping):
        raise QtoolError(f"Give the inputs as a dictionary with the keys {names}.")
    for name in feeds:
        if name not in names:
            hint = suggestion(str(name), names)
            raise QtoolError(f"The model has no input {name!r}; it takes {names}.{hint}")
    for spec in specs:
        if spec.name not in feeds:
            raise QtoolError(f"The input {spec} is missing.")
    return [_checked(feeds[spec.name], spec, quants.get(spec.name)) for spec in specs]


def _checked(value: Any, spec: TensorSpec, quant: Quant | None) -> Any:
    if spec.dtype is None:
        return value
    if isinstance(value, QTensor):
        value = _from_qtensor(value, spec, quant)
    if not isinstance(value, np.ndarray):
        value = _from_lists(value, spec)
    if spec.dtype.kind in "OSU" and value.dtype.kind in "OSU":
        value = value.astype(object)
    elif value.dtype != spec.dtype:
        fix = f"Convert it with .astype('{spec.dtype}')."
        if quant and value.dtype.kind == "f":
            fix = "Give codes, or a qtool.QTensor: QTensor.quantize makes one."
        raise QtoolError(f"The input {spec} was given {value.dtype} data. {fix}")
    if not fits(value.shape, spec.shape):
        raise QtoolError(f"The input {spec} was given the shape {list(value.shape)}.")
    return value


def _from_lists(value: Any, spec: TensorSpec) -> Array:
    try:
        array = np.asarray(value)
        if isinstance(value, list | tuple | float | int) and spec.dtype is not None:
            return array.astype(spec.dtype, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise QtoolError(f"The input {spec} needs a NumPy array: {brief(error)}") from error
    return array


def _from_qtensor(value: QTensor, spec: TensorSpec, quant: Quant | None) -> Array:
    shape = [-1 if axis == value.axis else 1 for axis in range(value.values.ndim)]
    own = Quant(value.scale.reshape(shape), value.zero_point.reshape(shape))
    if spec.dtype is not None and spec.dtype.kind == "f":
        return dequantized(value.values, own).astype(spec.dtype)
    if quant is None:
        raise QtoolError(
            f"The model gives its input {spec} no single scale and zero point, so a QTensor "
            "cannot be converted for it. Pass the codes themselves, `tensor.values`."
        )
    same = (value.scale == np.float32(quant.scale)) & (value.zero_point == quant.zero_point)
    if same.all() and value.values.dtype == spec.dtype:
        return value.values
    return quantized(dequantized(value.values, own), quant)
