"""Recognising LayerNorm, GELU and attention, however an exporter spelled them."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from qtool.engine.graph import Graph, Node
from qtool.engine.ops import elementwise
from qtool.engine.ops.registry import has_one_result, integers
from qtool.engine.rewrites.codes import RESHAPES, evaluated
from qtool.engine.rewrites.dialects import DYNAMIC, QUANTIZE, fixed_quant
from qtool.engine.rewrites.rows import QUANTIZE_ROWS
from qtool.signature import Array

_PROBES = np.concatenate([np.linspace(-6, 6, 41), [-1e3, -20, 20, 1e3]])
_GELUS = {
    kind: elementwise.evaluate("Gelu", {"approximate": kind}, _PROBES) for kind in ("erf", "tanh")
}
# Adding this to any plausible score gives the same float32 as replacing the score with it.
_ABSORBING_FILL = -1e20


def fuse_gelu(graph: Graph) -> None:
    """There are too many spellings to list, so each candidate is evaluated and compared."""
    samples: dict[str, tuple[str, Array]] = {}
    for node in graph.having("com.microsoft:FastGelu"):
        x = graph.emit("Add", *node.inputs, name=node.name) if node.input(1) else node.inputs[0]
        graph.emit("qtool:Gelu", x, to=node.output, name=node.name, kind="tanh")
    curved = any(graph.having("Erf", "Tanh"))
    for node in graph.having(
        "Add", "Div", "Erf", "Gelu", "com.microsoft:Gelu", "Mul", "Pow", "Tanh"
    ):
        if node.op_type == "Gelu":
            kind = "tanh" if node.attrs.get("approximate") == "tanh" else "erf"
            graph.emit("qtool:Gelu", *node.inputs, to=node.output, name=node.name, kind=kind)
            continue
        variables = {name for name in node.inputs if name not in graph.constants}
        if not curved or any(graph.shape(n) not in (None, (), (1,)) for n in node.inputs):
            continue
        if len(variables) == 1 and (x := variables.pop()) not in samples:
            samples[x] = x, _PROBES
        if (found := evaluated(graph, node, samples)) is None:
            continue
        for kind, expected in _GELUS.items():
            if node.op == "Mul" and (abs(found[1] - expected) <= 2e-6).all():
                graph.emit("qtool:Gelu", found[0], to=node.output, name=node.name, kind=kind)
                break
        else:
            samples[node.output] = found
    graph.tidy()


def fuse_layer_norm(graph: Graph) -> None:
    for node in graph.having("Div", "LayerNormalization"):
        if node.op == "Div":
            _spelled_out_norm(graph, node)
        elif has_one_result(graph, node) and graph.dtype(node.inputs[1]) in ("f4", "f2"):
            attrs = {"axis": -1, "epsilon": 1e-5, **node.attrs, "trailing": True}
            graph.define(Node("qtool:LayerNorm", node.inputs, [node.output], attrs, node.name))
    graph.tidy()


def mean_of(graph: Graph, name: str) -> tuple[str, int] | None:
    """The tensor and the single axis that `name` averages."""
    mean = graph.producer(name, "ReduceMean")
    if mean is None or not mean.attrs.get("keepdims", 1):
        return None
    axes = integers(mean, "axes", graph.constant(mean.input(1))) or []
    return (mean.inputs[0], axes[0]) if len(axes) == 1 else None


def _spelled_out_norm(graph: Graph, divide: Node) -> None:
    centre, root = graph.producer(divide.inputs[0], "Sub"), graph.producer(divide.inputs[1], "Sqrt")
    if not centre or not root or not (add := graph.producer(root.inputs[0], "Add")):
        return
    (variance, epsilon), x = graph.split_constant(add), centre.inputs[0]
    first, second = mean_of(graph, centre.inputs[1]), mean_of(graph, variance)
    if not first or not second or first != (x, second[1]) or graph.scalar(epsilon) is None:
        return
    square = graph.producer(second[0], "Mul", "Pow")
    if not square or square.inputs[0] != centre.output or graph.dtype(epsilon) == np.float64:
        return
    power = square.inputs[1]
    if not (power == centre.output if square.op == "Mul" else graph.scalar(power) == 2):
        return
    inputs, result = [x], divide.output
    for op in ("Mul", "Add"):
        reader = graph.sole_reader(result, op)
        if not reader or len(graph.shape(vector := reader.other(result)) or ()) != 1:
            break
        inputs, result = [*inputs, vector], reader.output
    attrs = {"axis": first[1], "epsilon": graph.scalar(epsilon), "trailing": False}
    graph.define(Node("qtool:LayerNorm", inputs, [result], attrs, divide.name))


def fuse_attention(graph: Graph) -> None:
    for node in graph.having("Attention", "MatMul"):
        if node.op == "MatMul":
            _spelled_out_attention(graph, node)
        elif _is_plain_attention(graph, node):
            names = (f"{node.name} (scores)", f"{node.name} (values)")
            attrs = {**node.attrs, "names": names, "op_type": node.op}
            op = "qtool:MultiHeadAttention"
            graph.define(Node(op, node.inputs[:4], [node.output], attrs, node.name))
    graph.tidy()


def _is_plain_attention(graph: Graph, node: Node) -> bool:
    windowed = any(node.attrs.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    cached = any(node.inputs[4:]) or not has_one_result(graph, node)
    return not (windowed or cached or node.attrs.get("softcap"))


def before_casts(graph: Graph, name: str) -> str:
    while (cast := graph.producer(name, "Cast")) and cast.attrs["to"] == TensorProto.FLOAT:
        name = cast.inputs[0]
    return name


def _before_nan_guard(graph: Graph, name: str) -> str:
    """PyTorch zeroes the weights of a query whose keys are all masked, as the kernel does."""
    where = graph.producer(name, "Where")
    test = graph.producer(where.inputs[0], "IsNaN") if where else None
    if where and test and test.inputs[0] == where.inputs[2] and graph.scalar(where.inputs[1]) == 0:
        return where.inputs[2]
    return name


def _unscaled(graph: Graph, name: str) -> tuple[str, float]:
    scale = 1.0
    while node := graph.producer(name := before_casts(graph, name), "Div", "Mul"):
        variable, constant = graph.split_constant(node)
        if not (value := graph.scalar(constant)):
            break
        name, scale = variable, scale * value if node.op == "Mul" else scale / value
    return name, scale


def _scores(graph: Graph, name: str, depth: int = 0) -> tuple[Node, float, list[str]] | None:
    """The product behind masked scores, its scale, and additive masks."""
    name, scale = _unscaled(graph, name)
    node = graph.producer(name, "Add", "MatMul", "Where")
    if node is None or depth > 2 or not graph.sole_reader(name):
        return None
    if node.op == "MatMul":
        return node, scale, []
    if scale != 1:
        return None
    first = len(node.inputs) - 2
    for kept, other in ((first, first + 1), (first + 1, first)):
        mask = node.inputs[other]
        fill = graph.constant(mask) if node.op == "Where" else None
        if node.op == "Where" and (fill is None or not (fill < _ABSORBING_FILL).all()):
            continue
        if found := _scores(graph, node.inputs[kept], depth + 1):
            if fill is not None:
                inputs = list(node.inputs)
                inputs[kept] = graph.add_constant(np.zeros((), fill.dtype))
                mask = graph.emit("Where", *inputs, name=node.name)
            return found[0], found[1], [*found[2], mask]
    return None


def _spelled_out_attention(graph: Graph, mix: Node) -> None:
    weights = before_casts(graph, _before_nan_guard(graph, before_casts(graph, mix.inputs[0])))
    softmax = graph.producer(weights, "Softmax")
    if not softmax or weights in graph.outputs or not (found := _scores(graph, softmax.inputs[0])):
        return
    product, scale, masks = found
    (q, q_scale), (k, k_scale) = (_unscaled(graph, name) for name in product.inputs)
    if any(name in graph.constants for name in (q, k, mix.inputs[1])):
        return
    attrs = {
        "axis": softmax.attrs.get("axis", 1 if graph.opset < 13 else -1),
        "scale": scale * q_scale * k_scale,
        "names": (product.name, mix.name),
        "op_type": "MatMul",
    }
    inputs = [q, k, mix.inputs[1], *masks]
    graph.define(Node("qtool:Attention", inputs, mix.outputs, attrs, softmax.name))


def absorb_smoothing(graph: Graph) -> None:
    """A per-channel shift and multiplier before a quantizer are applied by its kernel."""
    for node in graph.having(DYNAMIC):
        source = graph.producer(node.inputs[0], *RESHAPES)
        if source and graph.sole_reader(source.output):
            codes, outputs = graph.mint(), node.outputs
            graph.define(replace(node, inputs=source.inputs[:1], outputs=[codes, *outputs[1:]]))
            graph.define(replace(source, inputs=[codes, *source.inputs[1:]], outputs=outputs[:1]))
    graph.tidy()
    for node in graph.having(DYNAMIC, QUANTIZE, QUANTIZE_ROWS):
        for key, ops in (("multiplier", ["Mul"]), ("shift", ["Add", "Sub"])):
            source = graph.producer(node.inputs[0], *ops)
            if not source or not graph.sole_reader(source.output):
                continue
            x, name = graph.split_constant(source)
            if graph.dtype(name) == np.float32 and (node.op != QUANTIZE or fixed_quant(node)):
                vector = graph.array(name)
                if vector.size == max(vector.shape, default=1):
                    node.attrs = {**node.attrs, key: -vector if source.op == "Sub" else vector}
                    node.inputs = [x, *node.inputs[1:]]
                    graph.define(node)
    graph.tidy()
