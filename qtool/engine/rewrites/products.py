"""Finding the integer convolutions and matrix products, and packing their weights."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from qtool.engine.graph import Graph, Node
from qtool.engine.ops.products import PRODUCTS, Operands, pack
from qtool.engine.rewrites.dialects import BYTES, DEQUANTIZE, DYNAMIC, QUANTIZE, code_type, product
from qtool.engine.rewrites.rows import absorb_row_steps
from qtool.kernels import Backend
from qtool.signature import Array


def fuse_products(graph: Graph) -> None:
    for node in graph.having("Conv", "Gemm", "MatMul", "Mul"):
        if node.op == "Mul":
            _absorb_rescale(graph, node)
        elif node.op == "Conv":
            _from_conv(graph, node)
        else:
            _from_matmul(graph, node)
    graph.tidy()


def _factor(graph: Graph, name: str, barred: tuple[int, ...], swap: bool = False) -> list[str]:
    """The codes, scale and zero point of a factor whose scales do not vary along `barred` axes."""
    source = graph.producer(name, DEQUANTIZE)
    if source is None or source.attrs["dtype"] not in (None, *BYTES):
        return []
    codes, scale, zero = source.inputs
    shape, scales = graph.shape(codes), graph.shape(scale)
    if scales is None or (zero and zero not in graph.constants):
        dynamic = graph.producer(scale, DYNAMIC)
        if dynamic is None or dynamic.outputs[2] != zero:
            return []
    elif scales not in ((), (1,)):
        axis = source.attrs.get("axis", 1)
        if not shape or any(axis % len(shape) == other % len(shape) for other in barred):
            return []
        spread = [-1 if other == axis % len(shape) else 1 for other in range(len(shape))]
        spread = spread[::-1] if swap else spread
        scale, zero = (
            n and graph.add_constant(graph.array(n).reshape(spread)) for n in (scale, zero)
        )
    return [graph.emit("Transpose", codes) if swap else codes, scale, zero]


def _integer_bias(graph: Graph, name: str, operands: Operands, width: int) -> str:
    """The int32 codes of a bias, if they are in steps of the accumulator."""
    source = graph.producer(name, DEQUANTIZE)
    if source is None or graph.dtype(source.inputs[0]) != np.int32:
        return ""
    codes, scale, zero = source.inputs
    needed = (codes, scale, zero or scale, operands.x_scale, operands.w_scale)
    if not all(name in graph.constants for name in needed) or (zero and graph.array(zero).any()):
        return ""
    if graph.shape(codes) not in ((width,), (1, width)) or graph.array(operands.x_scale).size != 1:
        return ""
    step = graph.array(operands.x_scale).ravel() * graph.array(operands.w_scale).ravel()
    return codes if (abs(graph.array(scale).ravel() - step) <= 1e-6 * step).all() else ""


def _real_type(graph: Graph, operands: Operands) -> np.dtype[Any]:
    dtype = graph.dtype(operands.w_scale)
    return np.dtype(np.float32) if dtype is None else dtype


def _from_conv(graph: Graph, node: Node) -> None:
    weights = graph.producer(node.inputs[1], DEQUANTIZE)
    shape = (graph.shape(weights.inputs[0]) if weights else None) or ()
    x = _factor(graph, node.inputs[0], tuple(range(len(shape))))
    w = _factor(graph, node.inputs[1], tuple(range(1, len(shape))))
    if w and not x and shape[1:2] == (1,):
        x, w = _with_channel_scales(graph, node, w, shape)
    if not (x and w and 3 <= len(shape) <= 5) or graph.producer(w[1]):
        return
    operands, bias = Operands(*x, *w), node.input(2)
    operands = operands._replace(bias=_integer_bias(graph, bias, operands, shape[0]))
    result = _real_type(graph, operands)
    if operands.bias or not bias:
        product(graph, "qtool:Conv", node, operands, node.output, result=result)
        return
    column = graph.add_constant(np.array([-1] + [1] * (len(shape) - 2), np.int64))
    real = product(graph, "qtool:Conv", node, operands, result=result)
    graph.emit("Add", real, graph.emit("Reshape", bias, column), to=node.output, name=node.name)


def _with_channel_scales(
    graph: Graph, node: Node, w: list[str], shape: tuple[int, ...]
) -> tuple[list[str], list[str]]:
    """A depthwise filter reads one channel, so that channel's scale can join the filter's own."""
    source, groups = graph.producer(node.inputs[0], DEQUANTIZE), node.attrs.get("group", 1)
    if source is None or source.attrs.get("axis") not in (1, 1 - len(shape)):
        return [], w
    scale, zero, own = map(graph.constant, (*source.inputs[1:], w[1]))
    if scale is None or zero is None or own is None or scale.shape != (groups,):
        return [], w
    if zero.dtype not in BYTES or (zero != zero[0]).any():
        return [], w
    joint = np.repeat(scale, shape[0] // groups) * own.ravel()
    x = [source.inputs[0], *map(graph.add_constant, (np.ones(1, scale.dtype), zero[:1]))]
    return x, [w[0], graph.add_constant(joint), w[2]]


def _from_matmul(graph: Graph, node: Node) -> None:
    swap_x, swap_w = bool(node.attrs.get("transA")), bool(node.attrs.get("transB"))
    x = _factor(graph, node.inputs[0], (-2 if swap_x else -1,), swap_x)
    w = _factor(graph, node.inputs[1], (-1 if swap_w else -2,), swap_w)
    if not x or not w:
        return
    operands, bias = Operands(*x, *w), node.input(2)
    alpha, beta = node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    weights = graph.producer(node.inputs[1])
    if weights and (shape := graph.shape(weights.inputs[0])) and alpha == beta == 1:
        width = shape[0 if swap_w else -1]
        operands = operands._replace(bias=_integer_bias(graph, bias, operands, width))
    result = _real_type(graph, operands)

    def scaled(name: str, by: float) -> str:
        factor = graph.add_constant(np.array(by, result))
        return name if by == 1 else graph.emit("Mul", name, factor, name=node.name)

    real = scaled(product(graph, "qtool:MatMul", node, operands, result=result), alpha)
    if bias and not operands.bias:
        real = graph.emit("Add", real, scaled(bias, beta), name=node.name)
    graph.alias(node.output, real)


def _absorb_rescale(graph: Graph, node: Node) -> None:
    """Integer product -> [Add int32] -> Cast -> Mul, by a constant or by two scales."""
    for name in node.inputs:
        cast = graph.producer(name, "Cast")
        if cast is None or cast.attrs["to"] != TensorProto.FLOAT:
            continue
        add = graph.producer(cast.inputs[0], "Add")
        total, bias = graph.split_constant(add) if add else (cast.inputs[0], "")
        integer = graph.producer(total, *PRODUCTS)
        if integer is None or (add and not bias) or not graph.sole_reader(total):
            continue
        operands, factor = Operands(*integer.inputs), node.other(name)
        x_scale, w_scale = "", factor
        if both := graph.producer(factor, "Mul"):
            x_scale, w_scale = graph.split_constant(both)
        dynamic = graph.producer(operands.x_params, DYNAMIC)
        if x_scale != (dynamic.outputs[1] if dynamic else "") or operands.w_params:
            continue
        weights = graph.shape(operands.w) or ()
        if len(weights) < 2 or graph.dtype(w_scale) != np.float32:
            continue
        is_conv = integer.op == "qtool:Conv"
        column = (weights[0], *[1] * (len(weights) - 2)) if is_conv else weights[-1:]
        if graph.shape(w_scale) not in ((), (1,), column, (1, *column)):
            continue
        if bias and graph.shape(bias) not in (column, (1, *column)):
            continue
        inputs = list(operands._replace(w_scale=w_scale, bias=bias))
        attrs = {**integer.attrs, "result": np.dtype(np.float32)}
        graph.define(replace(integer, inputs=inputs, outputs=node.outputs, attrs=attrs))


def pack_weights(graph: Graph, backend: Backend) -> None:
    """Hand every constant weight to the backend, and forget it."""
    for node in graph.having("qtool:MatMul"):
        _put_constant_right(graph, node)
    graph.tidy()
    for node in graph.having("qtool:MatMul"):
        if node.attrs["result"] == np.float32 and _is_packable(graph, node, Operands(*node.inputs)):
            absorb_row_steps(graph, node)
    graph.tidy()
    groups: defaultdict[object, list[Node]] = defaultdict(list)
    for node in graph.having(*PRODUCTS):
        given = Operands(*node.inputs)
        if node.op == "qtool:Conv" and (maker := graph.producer(given.x, QUANTIZE, DYNAMIC)):
            maker.attrs = {**maker.attrs, "channels_last": True}
        if _is_packable(graph, node, given):
            groups[_sibling_key(graph, node, given) or node].append(node)
    for nodes in groups.values():
        _pack_together(graph, backend, nodes)
    graph.tidy()


def _put_constant_right(graph: Graph, node: Node) -> None:
    """`W @ x` is `(x.T @ W.T).T`."""
    x, x_scale, x_zero, w, w_scale, w_zero, bias, x_params, w_params, _ = node.inputs
    if len(graph.shape(x) or ()) != 2 or w in graph.constants or bias or x_params:
        return
    if any(name and graph.scalar(name) is None for name in (w_scale, w_zero)):
        return
    if any(name and name not in graph.constants for name in (x_scale, x_zero)):
        return
    rows = [n and graph.add_constant(graph.array(n).ravel()) for n in (x_scale, x_zero)]
    weights, swapped = graph.add_constant(graph.array(x).T), graph.emit("qtool:SwapLastAxes", w)
    inputs = [swapped, w_scale, w_zero, weights, *rows, "", w_params, "", ""]
    result = graph.define(replace(node, inputs=inputs, outputs=[graph.mint()]))
    graph.emit("qtool:SwapLastAxes", result, to=node.output)


def _input_type(graph: Graph, given: Operands) -> np.dtype[Any] | None:
    return np.dtype(np.uint8) if given.x_params else code_type(graph, given.x, given.x_zero)


def _is_packable(graph: Graph, node: Node, given: Operands) -> bool:
    if any(name and name not in graph.constants for name in given[1:7]) or given.w_params:
        return False
    if _input_type(graph, given) is None:
        return False
    if node.op == "qtool:Conv":
        return True
    shape = graph.shape(given.w) or ()
    per_column = (None, (), (1,), (1, 1), shape[-1:], (1, *shape[-1:]))
    return (
        len(shape) == 2
        and all(graph.shape(name) in (None, (), (1,)) for name in (given.x_scale, given.x_zero))
        and all(graph.shape(name) in per_column for name in (given.w_scale, given.w_zero))
        and graph.shape(given.bias) in (None, shape[-1:], (1, *shape[-1:]))
    )


def _float_bias(graph: Graph, node: Node) -> tuple[str, Array | None]:
    """A product's result after the Add of a vector, if one follows, and that vector."""
    add, columns = graph.sole_reader(node.output, "Add"), graph.shape(node.inputs[3]) or ()
    shape = graph.shape(bias := graph.split_constant(add)[1]) if add else None
    if add and shape and shape[-1] == columns[-1] and set(shape[:-1]) <= {1}:
        return add.output, graph.array(bias)
    return node.output, None


def _sibling_key(graph: Graph, node: Node, given: Operands) -> object:
    """Equal for the query, key and value projections, which are quicker as one wide product."""
    if node.op != "qtool:MatMul" or node.attrs["result"] != np.float32:
        return None
    if not graph.sole_reader(_float_bias(graph, node)[0], "Reshape", "qtool:MultiHeadAttention"):
        return None
    parameters = graph.scalar(given.x_scale), graph.scalar(given.x_zero), given.x_params
    return (
        given.x,
        given.row_steps,
        parameters,
        (graph.shape(given.w) or ())[:1],
        graph.dtype(given.w),
    )


def _pack_together(graph: Graph, backend: Backend, nodes: list[Node]) -> None:
    first, names = nodes[0], Operands(*nodes[0].inputs)
    parts = [Operands("", *map(graph.constant, node.inputs[1:7])) for node in nodes]
    given, widths = parts[0], [part.w.shape[-1] for part in parts]

    def joined(vectors: list[Any], default: Array) -> Array:
        filled = [default if vector is None else vector.ravel() for vector in vectors]
        return np.concatenate(list(map(np.broadcast_to, filled, widths)))

    if len(nodes) > 1:
        given = given._replace(
            w=np.concatenate([part.w for part in parts], axis=1),
            w_scale=joined([part.w_scale for part in parts], np.ones(1, np.float32)),
            w_zero=joined([part.w_zero for part in parts], np.zeros(1, np.int32)),
            bias=joined([part.bias for part in parts], np.zeros(1, np.int32)),
        )
    attrs = {
        **first.attrs,
        "packed": pack(backend, first, np.dtype(_input_type(graph, names)), given),
    }
    inputs = list(Operands(names.x, x_params=names.x_params, row_steps=names.row_steps))
    if len(nodes) == 1:
        graph.define(replace(first, inputs=inputs, attrs=attrs))
        return
    attrs["parts"] = [(node.name, width) for node, width in zip(nodes, widths, strict=True)]
    wide = graph.define(replace(first, inputs=inputs, outputs=[graph.mint()], attrs=attrs))
    results, biases = zip(*(_float_bias(graph, node) for node in nodes), strict=True)
    if ranks := [bias.ndim for bias in biases if bias is not None]:
        bias = joined(list(biases), np.zeros(1, np.float32)).reshape(*[1] * (max(ranks) - 1), -1)
        wide = graph.emit("Add", wide, graph.add_constant(bias), name=first.name)
    graph.define(Node("qtool:Split", [wide], list(results), {"axis": -1, "split": widths}))
