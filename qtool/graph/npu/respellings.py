"""Write single operators in the ways in which the NPU runs them, and runs them right."""

import math

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import Layer, find_layers
from qtool.graph.npu.support import is_empty
from qtool.graph.parts import open_part
from qtool.graph.passes.respell import Respelling
from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    is_constant,
    is_op,
    is_static,
    operand,
    sizes_of,
)
from qtool.resources import ONE_THREAD


def respell_operators(editor: Editor) -> None:
    for node in list(editor.model.graph):
        respell = None if node.domain else _RESPELLINGS.get(node.op_type)
        if respell and is_static(node.inputs[0]) and is_static(node.outputs[0]):
            respell(editor, node)


def matmuls_to_gemms(editor: Editor) -> dict[str, str]:
    """A Gemm adds its bias before its result is rounded.

    Gives the new tensors, each with the one whose rows it holds.
    """
    rows: dict[ir.Value, ir.Value] = {}
    twins = {}
    for layer in filter(_is_plain_matmul, find_layers(editor.model)):
        node, source, result, bias = layer.node, layer.input, layer.output, layer.bias()
        new, name = Respelling(editor, node), str(result.name)
        if len(sizes_of(source)) != 2 and source not in rows:
            rows[source] = new.reshaped(source, math.prod(sizes_of(source)[:-1]), layer.inputs)
            twins[rows[source]] = str(source.name)
        terms = [] if bias is None else [ir.Tensor(np.ascontiguousarray(bias))]
        product = new.layer("Gemm", rows.get(source, source), layer.value, *terms)
        if source in rows:
            twins[product], product = name, new.reshaped(product, *sizes_of(result))
        editor.move_readers(result, product)
    return {str(value.name): name for value, name in twins.items()}


def _is_plain_matmul(layer: Layer) -> bool:
    is_fixed = is_static(layer.input) and is_static(layer.output)
    is_plain = is_op(layer.node, "MatMul") and layer.has_output_channels and is_fixed
    return is_plain and layer.input.graph is layer.node.graph is layer.value.graph


def _cast(editor: Editor, node: ir.Node) -> None:
    if operand(node, 0).dtype == attribute(node, "to"):
        node.op_type = "Identity"
        node.attributes.clear()


def _concat(editor: Editor, node: ir.Node) -> None:
    kept = [value for value in node.inputs if not is_empty(value)] or node.inputs[:1]
    node.resize_inputs(len(kept))
    for index, value in enumerate(kept):
        node.replace_input_with(index, value)


def _pow(editor: Editor, node: ir.Node) -> None:
    exponent = constant(node.inputs[1])
    if (
        exponent is not None
        and operand(node, 0).dtype == ir.DataType.FLOAT != operand(node, 1).dtype
    ):
        node.replace_input_with(1, editor.constant(f"{node.name}_to", exponent.astype(np.float32)))


def _layer_norm(editor: Editor, node: ir.Node) -> None:
    """At 16 bits it needs a bias."""
    gain = constant(node.inputs[1])
    if gain is not None and input_at(node, 2) is None:
        node.resize_inputs(3)
        node.replace_input_with(2, editor.constant(f"{node.name}_bias", np.zeros_like(gain)))


def _resize(editor: Editor, node: ir.Node) -> None:
    """A nearest one is run on positions, to see which it picks. Gathers can pick any."""
    source, before, after = operand(node, 0), sizes_of(node.inputs[0]), sizes_of(node.outputs[0])
    is_cropping = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    is_settled = all(map(is_constant, filter(None, node.inputs[1:]))) and all(before + after)
    if attribute(node, "mode", "nearest") != "nearest" or is_cropping or not is_settled:
        return
    if source.dtype != ir.DataType.FLOAT:
        return
    name, picks = str(source.name), {}
    for axis in (axis for axis, size in enumerate(before) if size != after[axis]):
        fed = {name: np.indices(before, np.float32, sparse=True)[axis] + np.zeros(before, "f4")}
        (picked,) = open_part(editor.model, [node], fed, node.outputs, ONE_THREAD).run(fed).values()
        picks[axis] = np.moveaxis(picked, axis, -1).reshape(-1, after[axis])[0].astype(np.int64)
    is_repeating = len(before) == 4 and all(
        axis > 1 and np.array_equal(x, np.arange(before[axis]).repeat(len(x) // before[axis]))
        for axis, x in picks.items()
    )
    new = Respelling(editor, node)
    if is_repeating:
        factors = ir.Tensor(np.divide(after, before, dtype=np.float32))
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        source = new.layer("Resize", source, None, factors, **modes)
    for axis, positions in () if is_repeating else picks.items():
        source = new.op("Gather", source, ir.Tensor(positions), axis=axis)
    new.finish(new.op("Identity", source))


_RESPELLINGS = {
    "Cast": _cast,
    "Concat": _concat,
    "LayerNormalization": _layer_norm,
    "Pow": _pow,
    "Resize": _resize,
}
