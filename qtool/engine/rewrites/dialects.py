"""Every way of spelling an int8 operator, reduced to Quantize, Dequantize, Conv and MatMul."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from qtool.engine.graph import Graph, Node
from qtool.engine.importer import dtype_of
from qtool.engine.ops.codes import is_per_tensor, quant_from
from qtool.engine.ops.products import Operands
from qtool.kernels import Quant

BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
QUANTIZE, DEQUANTIZE, DYNAMIC = "qtool:Quantize", "qtool:Dequantize", "qtool:DynamicQuantize"


def standardise(graph: Graph) -> None:
    for node in list(graph.nodes):
        rewrite = _DIALECTS.get(node.op.removeprefix("com.microsoft:"))
        if rewrite:
            rewrite(graph, node)
    graph.tidy()


def is_quantized_op(op_type: str) -> bool:
    return op_type in _DIALECTS or op_type == "MatMulNBits"


def code_type(graph: Graph, codes: str, zero: str = "") -> np.dtype[Any] | None:
    """Not `a or b`: a dtype is falsy."""
    maker = graph.producer(codes)
    made = None if maker is None or not maker.is_own else maker.attrs.get("dtype")
    return next((t for t in (graph.dtype(zero), graph.dtype(codes), made) if t is not None), None)


def fixed_quant(node: Node | None) -> Quant | None:
    """The parameters of a Quantize or Dequantize of bytes, if constant, per tensor and float32."""
    return None if node is None else node.attrs.get("quant")


def convert(graph: Graph, op: str, inputs: list[str], to: str, name: str, **attrs: Any) -> str:
    """Emit a Quantize or a Dequantize."""
    _, scale, zero = inputs = [*inputs, ""][:3]
    dtype = attrs.get("dtype")
    if graph.dtype(scale) == np.float32 and dtype is not None and dtype in BYTES:
        scales, zeros = graph.constant(scale), graph.constant(zero)
        if scales is not None and scales.size == 1 and (zeros is not None or not zero):
            quant = quant_from(scales, zeros, dtype)
            if is_per_tensor(quant) and 0 < quant.scale < np.inf:
                attrs["quant"] = quant
    return graph.emit(op, *inputs, to=to, name=name, **attrs)


def product(
    graph: Graph, op: str, node: Node, operands: Operands, to: str = "", **more: Any
) -> str:
    """Emit an integer Conv or MatMul in the place of `node`."""
    for side in ("x", "w"):
        zero, scale = getattr(operands, f"{side}_zero"), getattr(operands, f"{side}_scale")
        dynamic = graph.producer(zero, DYNAMIC)
        if dynamic and (scale == dynamic.outputs[1] or more.get("result") == np.int32):
            unused = {f"{side}_zero": "", f"{side}_scale": ""}
            operands = operands._replace(**unused, **{f"{side}_params": dynamic.outputs[3]})
    attrs = {"result": np.dtype(np.float32), "op_type": node.op_type, **node.attrs, **more}
    return graph.define(Node(op, list(operands), [to or graph.mint()], attrs, node.name))


def _is_blocked(node: Node) -> bool:
    return bool(node.attrs.get("block_size"))


def _quantize(graph: Graph, node: Node) -> None:
    dtype = graph.dtype(node.input(2))
    if dtype is None and not node.input(2):
        dtype = dtype_of(node.attrs.get("output_dtype") or TensorProto.UINT8)
    if (dtype is None or dtype in BYTES) and not _is_blocked(node):
        axis = node.attrs.get("axis", 1)
        convert(graph, QUANTIZE, node.inputs, node.output, node.name, axis=axis, dtype=dtype)


def _dequantize(graph: Graph, node: Node) -> None:
    dtype = code_type(graph, node.inputs[0], node.input(2))
    exotic = graph.producer(node.inputs[0], "QuantizeLinear") or node.attrs.get("output_dtype")
    if (dtype is None or dtype in (*BYTES, np.int32)) and not _is_blocked(node) and not exotic:
        axis = node.attrs.get("axis", 1)
        convert(graph, DEQUANTIZE, node.inputs, node.output, node.name, axis=axis, dtype=dtype)


def _dynamic(graph: Graph, x: str, outputs: list[str], name: str) -> list[str]:
    outputs = [output or graph.mint() for output in [*outputs, "", "", "", ""][:4]]
    graph.define(Node(DYNAMIC, [x], outputs, {"dtype": np.dtype(np.uint8)}, name))
    return outputs[:3]


def _real(graph: Graph, node: Node, codes: str, scale: str, zero: str) -> str:
    dtype = code_type(graph, codes, zero)
    return convert(graph, DEQUANTIZE, [codes, scale, zero], "", node.name, dtype=dtype)


def _finish(graph: Graph, node: Node, real: str, scale: str, zero: str, like: str = "") -> None:
    """Without a zero point, contrib operators keep the type of their input, `like`."""
    dtype = code_type(graph, like, zero)
    dtype = np.dtype(np.uint8) if dtype is None and not zero else dtype
    convert(graph, QUANTIZE, [real, scale, zero], node.output, node.name, dtype=dtype)


def _product_kind(graph: Graph, node: Node, weights: str) -> str | None:
    if "Conv" not in node.op:
        return "qtool:MatMul"
    return None if len(graph.shape(weights) or ()) > 5 else "qtool:Conv"


def _qlinear_product(graph: Graph, node: Node) -> None:
    if op := _product_kind(graph, node, node.inputs[3]):
        real = product(graph, op, node, Operands(*node.inputs[:6], *node.inputs[8:]))
        _finish(graph, node, real, *node.inputs[6:8])


def _integer_product(graph: Graph, node: Node) -> None:
    x, w, x_zero, w_zero = map(node.input, range(4))
    if op := _product_kind(graph, node, w):
        operands = Operands(x, x_zero=x_zero, w=w, w_zero=w_zero)
        product(graph, op, node, operands, node.output, result=np.dtype(np.int32))


def _with_bias(graph: Graph, node: Node, operands: Operands, bias: str, to: str) -> str:
    real = product(graph, "qtool:MatMul", node, operands)
    return graph.emit(*(("Add", real, bias) if bias else ("Identity", real)), to=to, name=node.name)


def _dynamic_matmul(graph: Graph, node: Node) -> None:
    x, w, w_scale, w_zero, bias = map(node.input, range(5))
    codes, scale, zero = _dynamic(graph, x, [], node.name)
    operands = Operands(codes, scale, zero, w, w_scale, w_zero)
    _with_bias(graph, node, operands, bias, node.output)


def _matmul_to_float(graph: Graph, node: Node) -> None:
    x, w, x_scale, w_scale, x_zero, w_zero, bias = map(node.input, range(7))
    # ONNX Runtime's fusion keeps the scales in the order of their Mul; its kernel sorts them out.
    if (graph.shape(x_scale) or (1,))[-1] != 1:
        x_scale, w_scale = w_scale, x_scale
    _with_bias(graph, node, Operands(x, x_scale, x_zero, w, w_scale, w_zero), bias, node.output)


def _qgemm(graph: Graph, node: Node) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, bias, scale, zero = map(node.input, range(9))
    x = graph.emit("Transpose", x) if node.attrs.get("transA") else x
    w = graph.emit("Transpose", w) if node.attrs.get("transB") else w
    if (alpha := node.attrs.get("alpha", 1.0)) != 1:
        x_scale = graph.emit("Mul", x_scale, graph.add_constant(np.array(alpha, np.float32)))
    operands = Operands(x, x_scale, x_zero, w, w_scale, w_zero, bias)
    real = product(graph, "qtool:MatMul", node, operands, "" if scale else node.output)
    if scale:
        _finish(graph, node, real, scale, zero)


def _qattention(graph: Graph, node: Node) -> None:
    """The projection runs on the kernels; the rest is ONNX Runtime's float attention."""
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = map(node.input, range(9))
    if past or any(node.outputs[1:]) or node.attrs.get("do_rotary"):
        return
    given = graph.declared.get(mask, graph.constants.get(mask))
    if given is not None and len(given.shape or ()) == 1:  # may hold starts as well as ends
        return
    joined = _with_bias(graph, node, Operands(x, x_scale, x_zero, w, w_scale, w_zero), bias, "")
    parts = [graph.mint() for _ in "qkv"]
    graph.define(Node("qtool:Split", [joined], parts, {"axis": -1}, node.name))
    shared = ("num_heads", "scale", "unidirectional", "mask_filter_value")
    attrs = {name: node.attrs[name] for name in shared if name in node.attrs}
    op, name = "com.microsoft:MultiHeadAttention", f"{node.name} (scores)"
    graph.emit(op, *parts, "", mask, to=node.output, name=name, **attrs)


def _qlinear_binary(graph: Graph, node: Node) -> None:
    names = list(map(node.input, range(8)))
    left, right = _real(graph, node, *names[:3]), _real(graph, node, *names[3:6])
    real = graph.emit(node.op_type.removeprefix("QLinear"), left, right, name=node.name)
    _finish(graph, node, real, names[6], names[7], like=names[2] or names[0])


def _qlinear_unary(graph: Graph, node: Node) -> None:
    x, x_scale, x_zero, scale, zero = map(node.input, range(5))
    op, attrs = node.op_type.removeprefix("QLinear"), dict(node.attrs)
    if attrs.pop("channels_last", 0):
        return
    if op == "Softmax":
        op, attrs = "qtool:Softmax", {"axis": -1, **attrs}
    real = graph.emit(op, _real(graph, node, x, x_scale, x_zero), name=node.name, **attrs)
    _finish(graph, node, real, scale, zero, like=x_zero or x)


def _qlinear_concat(graph: Graph, node: Node) -> None:
    scale, zero, *rest = node.inputs
    parts = [_real(graph, node, *rest[at : at + 3]) for at in range(0, len(rest), 3)]
    _finish(graph, node, graph.emit("Concat", *parts, name=node.name, **node.attrs), scale, zero)


_DIALECTS: dict[str, Callable[[Graph, Node], object]] = {
    "ConvInteger": _integer_product,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda g, node: _dynamic(g, node.inputs[0], node.outputs, node.name),
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulInteger": _integer_product,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QAttention": _qattention,
    "QGemm": _qgemm,
    "QLinearAdd": _qlinear_binary,
    "QLinearAveragePool": _qlinear_unary,
    "QLinearConcat": _qlinear_concat,
    "QLinearConv": lambda g, node: None if ":" in node.op else _qlinear_product(g, node),
    "QLinearGlobalAveragePool": _qlinear_unary,
    "QLinearLeakyRelu": _qlinear_unary,
    "QLinearMatMul": _qlinear_product,
    "QLinearMul": _qlinear_binary,
    "QLinearSigmoid": _qlinear_unary,
    "QLinearSoftmax": _qlinear_unary,
    "QuantizeLinear": _quantize,
}
