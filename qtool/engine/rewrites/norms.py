"""Recognising RMSNorm, and ONNX Runtime's operators that hold a normalisation."""

from qtool.engine.graph import Graph, Node
from qtool.engine.ops.registry import has_one_result
from qtool.engine.rewrites.transformer import before_casts, mean_of

_SKIPS = "com.microsoft:SkipLayerNormalization", "com.microsoft:SkipSimplifiedLayerNormalization"


def fuse_norms(graph: Graph) -> None:
    for node in graph.having("Div", "Mul"):
        _spelled_out_rms(graph, node)
    for node in graph.having("RMSNormalization", "SimplifiedLayerNormalization"):
        if has_one_result(graph, node) and graph.dtype(node.inputs[1]) == "f4":
            axis, epsilon = node.attrs.get("axis", -1), node.attrs.get("epsilon", 1e-5)
            _define(graph, node, node.inputs, node.output, axis=axis, epsilon=epsilon)
    for node in graph.having(*_SKIPS):
        _with_skip(graph, node)
    graph.tidy()


def _define(graph: Graph, node: Node, inputs: list[str], result: str, **attrs: object) -> None:
    attrs = {"axis": -1, "trailing": True, "centred": False, **attrs}
    graph.define(Node("qtool:LayerNorm", inputs, [result], attrs, node.name))


def _with_skip(graph: Graph, node: Node) -> None:
    """The sum becomes an Add, which the layer before it can take into its epilogue."""
    statistics = any(graph.readers(name) or name in graph.outputs for name in node.outputs[1:3])
    if statistics or graph.dtype(node.inputs[2]) != "f4":
        return
    centred = node.op == _SKIPS[0]
    x, total = node.inputs[0], "".join(node.outputs[3:4])
    if bias := node.input(4 if centred else 3):
        x = graph.emit("Add", x, bias, name=node.name)
    total = graph.emit("Add", x, node.inputs[1], to=total, name=node.name)
    inputs, epsilon = [total, *node.inputs[2 : 4 if centred else 3]], node.attrs.get("epsilon")
    _define(graph, node, inputs, node.output, epsilon=epsilon or 1e-12, centred=centred)


def _under_root(graph: Graph, name: str, *, inverted: bool) -> str:
    """The tensor whose square root `name` is, or the reciprocal of that root; "" if it is not."""
    if not inverted:
        root = graph.producer(name, "Sqrt")
        return root.inputs[0] if root else ""
    node = graph.producer(name, "Div", "Pow", "Reciprocal")
    if node and node.op == "Pow":
        return node.inputs[0] if graph.scalar(node.inputs[1]) == -0.5 else ""
    if node and (node.op == "Reciprocal" or graph.scalar(node.inputs[0]) == 1):
        return _under_root(graph, node.inputs[-1], inverted=False)
    return ""


def _spelled_out_rms(graph: Graph, node: Node) -> None:
    for x, factor in (node.inputs, node.inputs[::-1])[: 2 if node.op == "Mul" else 1]:
        add = graph.producer(_under_root(graph, factor, inverted=node.op == "Mul"), "Add")
        average, epsilon = graph.split_constant(add) if add else ("", "")
        if graph.scalar(epsilon) is None or graph.dtype(epsilon) != "f4":
            continue
        squares, axis = mean_of(graph, average) or ("", 0)
        square = graph.producer(squares, "Mul", "Pow")
        if not square or axis != -1 or square.inputs[0] not in (x, before_casts(graph, x)):
            continue
        base, power = square.inputs
        if not (power == base if square.op == "Mul" else graph.scalar(power) == 2):
            continue
        inputs, result = [x], node.output
        cast = graph.sole_reader(result, "Cast")
        last = cast.output if cast and before_casts(graph, cast.output) == result else result
        gain = graph.sole_reader(last, "Mul")
        if gain and len(graph.shape(gain.other(last)) or ()) == 1:
            inputs, result = [x, gain.other(last)], gain.output
        _define(graph, node, inputs, result, epsilon=graph.scalar(epsilon))
