"""Which layers ONNX Runtime really runs in integers, and why the others fall back to float."""

import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from qtool.graph.query import attribute, constant, input_at, is_constant, is_op, producer
from qtool.graph.save import open_in_ort
from qtool.graph.validate import all_nodes
from qtool.resources import Resources

INT8_ACCURACY_LEVEL = 4
"""MatMulNBits then rounds its input to 8 bits."""

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)


def mark(model: ir.Model) -> dict[str, tuple[str, ir.Node]]:
    """Rename every node so that it can be told apart after fusion. Gives the names it had."""
    marked = {}
    for index, node in enumerate(model.graph.all_nodes()):
        marked[f"<{index}>"] = node.name or f"{node.op_type}_{index}", node
        node.name = f"<{index}>"
    return marked


def kernels_by_mark(model: ir.Model, resources: Resources) -> dict[str, str]:
    """The operator that each marked node became in ONNX Runtime's optimised graph."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "optimised.onnx"))
        config = {"session.optimized_model_external_initializers_file_name": "weights"}
        open_in_ort(model, options=options, config=config, resources=resources)
        nodes = all_nodes(onnx.load(path, load_external_data=False).graph.node)
    return {found: node.op_type for node in nodes for found in re.findall(r"<\d+>", node.name)}


def rounds_by_block(node: ir.Node) -> bool:
    """Whether a layer that runs as MatMulNBits has weights in blocks, and 8-bit inputs."""
    if node.op_type == "MatMulNBits":
        return bool(attribute(node, "accuracy_level") == INT8_ACCURACY_LEVEL)
    weights = _dequantizer(input_at(node, 1))
    return bool(weights and attribute(weights, "block_size"))


def why_float(node: ir.Node, kernel: str) -> str:
    """The likely cause, from the conditions of ONNX Runtime's fusions."""
    x, weights = (_dequantizer(input_at(node, index)) for index in (0, 1))
    between = producer(input_at(node, 0), "Concat", "Flatten", "Gather", "Pad", "Split")
    if weights and between and _dequantizer(between.inputs[0]):
        return f"its input is not quantized again after the {between.op_type} before it"
    if kernel == "MatMulNBits":
        return "only its weights are quantized; ONNX Runtime may round its input to 8 bits itself"
    if x is None and weights is None and _is_scaled_codes(input_at(node, 1)):
        return "only its weights are quantized"
    if x is None and weights is None:
        fixed = any(is_constant(input_at(node, index)) for index in (0, 1))
        return "it is not quantized" if fixed else "it multiplies two float activations"
    if x is None or weights is None:
        coded = x or weights
        if coded and is_constant(coded.inputs[0]):
            return "only its weights are quantized"
        return "only one of its two factors is quantized"
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return f"ONNX Runtime has no integer {node.op_type}"
    if any(_code_type(side) not in (None, *_BYTES) for side in (x, weights)):
        return "its values are not 8-bit"
    if any(attribute(side, "block_size") for side in (x, weights)):
        return "its scales are per block"
    if is_constant(x.inputs[0]) and not is_constant(weights.inputs[0]):
        return "its constant is the left factor, and ONNX Runtime wants it on the right"
    if (scale := constant(x.inputs[1])) is not None and scale.size > 1:
        return "its input has a scale for each channel"
    return _because_of_neighbours(node, x, weights) or "ONNX Runtime did not fuse its pattern"


def _because_of_neighbours(node: ir.Node, x: ir.Node, weights: ir.Node) -> str | None:
    readers = list(node.outputs[0].consumers())
    quantized = bool(readers) and all(is_op(reader, "QuantizeLinear") for reader in readers)
    bias = input_at(node, 2)
    if node.op_type == "Conv" and not quantized:
        clipped = len(readers) == 1 and is_op(readers[0], "Relu", "Clip")
        if not clipped or not any(
            is_op(r, "QuantizeLinear") for r in readers[0].outputs[0].consumers()
        ):
            return "its result is not quantized, and a fused Conv cannot give floats"
        if _code_type(x) != ir.DataType.INT8:
            return f"the {readers[0].op_type} after it is narrower than the range of its result"
    if node.op_type == "Conv" and len(readers) > 1:
        return "its result is quantized in more than one way"
    if quantized and {_code_type(reader) for reader in readers} != {_code_type(x)}:
        return "its input and its result have different 8-bit types"
    if node.op_type == "Gemm":
        if bias is not None and attribute(node, "beta", 1.0) != 1:
            return "its beta is not 1"
        if bias is not None and not _dequantizer(bias) and not quantized:
            return "its bias is float and its result is not quantized"
        if input_at(weights, 2) is None:
            return "its weights' zero point is omitted"
    if node.op_type == "MatMul" and len(readers) == 1 and is_op(readers[0], "Add"):
        return "ONNX Runtime merges it with the float bias after it, into a float Gemm"
    if (source := _dequantizer(bias)) and not _is_product(source, x, weights):
        return "its bias's scale is not the product of its input's and its weights'"
    if _code_type(x) == ir.DataType.INT8:
        return "an int8 tensor beside it has several readers; on x86 that needs uint8"
    return None


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    while move := producer(value, "Identity", "Reshape", "Transpose"):
        value = move.inputs[0]
    return producer(value, "DequantizeLinear")


def _is_scaled_codes(value: ir.Value | None) -> bool:
    scaling = producer(value, "Mul")
    cast = scaling and producer(scaling.inputs[0], "Cast")
    return scaling is not None and cast is not None and is_constant(scaling.inputs[1])


def _code_type(node: ir.Node) -> ir.DataType | None:
    codes = node.outputs[0] if is_op(node, "QuantizeLinear") else node.inputs[0]
    known = (value.dtype for value in (input_at(node, 2), codes) if value is not None)
    return next(filter(None, known), None)


def _is_product(bias: ir.Node, x: ir.Node, weights: ir.Node) -> bool:
    step, first, second = (constant(node.inputs[1]) for node in (bias, x, weights))
    if step is None or first is None or second is None:
        return True
    return bool(np.allclose(step.ravel(), first.ravel() * second.ravel(), rtol=1e-2, atol=0))
