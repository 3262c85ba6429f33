"""Float layers and max pooling, so that a layer which stayed float needs no island."""

from functools import reduce
from math import prod

import numpy as np

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Graph, Node
from qtool.engine.ops.cached import FLOAT_MATMUL
from qtool.engine.ops.registry import OPERATORS, has_one_result, lowers
from qtool.engine.ops.views import sliced
from qtool.engine.ops.windows import fitted
from qtool.engine.steps import Builder
from qtool.engine.view import Shape, Value, View, channels_last, inverse
from qtool.kernels import FloatWeights, Window
from qtool.signature import Array

FLOAT_LAYERS = _CONV, _SPREAD, _MAX_POOL = (
    "qtool:FloatConv",
    "qtool:FloatSpread",
    "qtool:FloatMaxPool",
)
_MOST_MATRIX_WEIGHTS = 1 << 22  # packing holds a matrix twice, so larger ones go to an island


def take_float_layers(graph: Graph) -> None:
    for node in graph.having("Conv", "ConvTranspose"):
        shape, bias = graph.shape(node.input(1)) or (), node.input(2)
        is_fixed = 3 <= len(shape) <= 5 and all(shape) and (not bias or graph.shape(bias))
        if is_fixed and graph.dtype(node.input(1)) == np.float32:
            take = _take_conv if node.op == "Conv" else _take_transposed
            take(graph, node, graph.array(node.input(1)))
    for node in graph.having("Gemm", "MatMul"):
        if prod(graph.shape(node.inputs[1]) or ()) <= _MOST_MATRIX_WEIGHTS:
            take_product(graph, node)
    for node in graph.having("MaxPool"):
        is_plain = node.attrs.get("auto_pad", "NOTSET") == "NOTSET" and not node.attrs.get(
            "ceil_mode"
        )
        if is_plain and has_one_result(graph, node) and len(node.attrs["kernel_shape"]) <= 3:
            graph.emit(_MAX_POOL, node.inputs[0], to=node.output, name=node.name, **node.attrs)
    graph.tidy()


def take_product(graph: Graph, node: Node) -> bool:
    """A Gemm or a MatMul, if it is a plain product with a constant float32 matrix."""
    (x, y), bias = node.inputs[:2], node.input(2)
    shape = graph.shape(y) or ()
    if node.attrs.get("transA") or any(node.attrs.get(key, 1) != 1 for key in ("alpha", "beta")):
        return False
    if len(shape) != 2 or not all(shape) or graph.dtype(y) != np.float32:
        return False
    weights = FloatWeights(graph.array(y).T if node.attrs.get("transB") else graph.array(y))
    to = "" if bias else node.output
    product = graph.emit(FLOAT_MATMUL, x, to=to, name=node.name, weights=weights, op_type=node.op)
    if bias:
        graph.emit("Add", product, bias, to=node.output, name=node.name)
    return True


def _take_conv(graph: Graph, node: Node, weights: Array) -> None:
    filters, depth, *kernel = weights.shape
    groups = node.attrs.get("group", 1)
    is_depthwise = groups == filters > 1 and depth == 1 and len(kernel) < 3
    if groups == 1 or is_depthwise:
        packed = FloatWeights(np.moveaxis(weights, 1, -1).reshape(filters, -1).T)
        attrs = {**node.attrs, "kernel": kernel, "weights": packed, "depthwise": is_depthwise}
        graph.emit(_CONV, node.inputs[0], node.input(2), to=node.output, name=node.name, **attrs)


def lies_side_by_side(node: Node, shape: Shape) -> bool:
    """Whether a ConvTranspose's windows do, as in most networks that enlarge an image."""
    attrs, kernel = node.attrs, list(shape[2:])
    extras = (n for key in ("pads", "output_padding", "output_shape") for n in attrs.get(key, ()))
    is_plain = attrs.get("group", 1) == 1 and attrs.get("auto_pad", "NOTSET") == "NOTSET"
    is_plain &= not any(extras) and set(attrs.get("dilations") or [1]) == {1}
    return is_plain and len(kernel) == 2 and list(attrs.get("strides") or (1, 1)) == kernel


def _take_transposed(graph: Graph, node: Node, weights: Array) -> None:
    if lies_side_by_side(node, weights.shape):
        lines = [FloatWeights(x.reshape(len(x), -1)) for x in weights.transpose(2, 0, 3, 1)]
        inputs, width = (node.inputs[0], node.input(2)), weights.shape[3]
        graph.emit(_SPREAD, *inputs, to=node.output, name=node.name, lines=lines, width=width)


def _convolve(b: Builder, node: Node, x: Value, weights: FloatWeights, window: Window) -> View:
    """With the channels last."""
    is_depthwise = bool(node.attrs.get("depthwise"))
    channels = weights.columns if is_depthwise else weights.depth // prod(window.kernel)
    if x.dtype != np.float32 or x.shape[-1] != channels or x.ndim != len(window.kernel) + 2:
        raise ValueError(f"its input, {x.dtype} {list(x.shape)}, does not fit its weights")
    if not (isinstance(x, View) and x.has_even_rows):
        x = b.step("copy", {"x": x}, b.new(x.shape, np.float32))
    out = b.new((x.shape[0], *window.output_shape(x.shape[1:-1]), weights.columns), np.float32)
    macs = out.size * weights.depth
    op_type = node.attrs.get("op_type", "Conv") if node.op == _CONV else "ConvTranspose"
    b.lowered.work.layers.append(LayerWork(node.name, op_type, macs, "float kernel"))
    return b.step(
        "float_conv", {"x": x}, out, macs, weights=weights, window=window, depthwise=is_depthwise
    )


@lowers(_CONV, known=[1])
def _conv(b: Builder, node: Node, x: Value, bias: Array | None = None) -> Value:
    window, x = fitted(node.attrs, node.attrs["kernel"], x)
    order = channels_last(x.ndim)
    out: Value = _convolve(b, node, x.transpose(order), node.attrs["weights"], window)
    out = out if bias is None else b.map("Add", out, bias)
    return out.transpose(inverse(order))


@lowers(_SPREAD, known=[1])
def _spread(b: Builder, node: Node, x: Value, bias: Array | None = None) -> Value:
    """Each line of the kernel is a 1x1 convolution, which fills its own lines of the result."""
    lines, width, order = node.attrs["lines"], node.attrs["width"], channels_last(4)
    images, height, pixels, channels = x.transpose(order).shape
    rows = b.reshape(x.transpose(order), (images * height, pixels, channels))
    out = b.new((images * height, len(lines), pixels, lines[0].columns), np.float32)
    for place, weights in enumerate(lines):
        line: Value = _convolve(b, node, rows, weights, Window((1,)))
        line = line if bias is None else b.map("Add", line, np.tile(bias, width))
        target = out.sliced(1, slice(place, place + 1)).reshaped(line.shape)
        assert target is not None
        b.copy(line, target)
    shape = images, height * len(lines), pixels * width, lines[0].columns // width
    return b.reshape(out, shape).transpose(inverse(order))


@lowers(_MAX_POOL)
def _max_pool(b: Builder, node: Node, x: Value) -> Value:
    """One axis after the other, as the largest of some shifted views."""
    window, x = fitted(node.attrs, node.attrs["kernel_shape"], x)
    rank, lowest = (
        len(window.kernel),
        np.array((np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype).min, x.dtype),
    )
    counts = window.output_shape(x.shape[2:])
    for place, (taps, stride, gap) in enumerate(
        zip(window.kernel, window.strides, window.dilations, strict=True)
    ):
        axis, pads = 2 + place, np.array(window.pads[place::rank])
        if pads.any():
            x = OPERATORS["Pad"].lower(
                b, Node("Pad", [], [], {}), x, pads, lowest, np.array([axis])
            )
        reach = (counts[place] - 1) * stride + 1
        views = (sliced(x, axis, slice(k * gap, k * gap + reach, stride)) for k in range(taps))
        x = reduce(lambda most, view: b.map("Max", most, view, attrs={"pools": True}), views)
    return x
