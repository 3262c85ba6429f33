"""Taking over the operators that would need an island: fused attention, rotation, products."""

import numpy as np

from qtool.engine.decoding.interface import Interface, NotFusable
from qtool.engine.decoding.probes import Probe
from qtool.engine.graph import Graph, Node
from qtool.engine.ops.cached import CACHED_ATTENTION, FLOAT_MATMUL, ROTATE, SCATTER
from qtool.engine.ops.float_layers import take_product

_UNDERSTOOD = {
    *("do_rotary", "kv_num_heads", "local_window_size", "num_heads", "rotary_interleaved", "scale")
}
# Other attributes must have the value that switches them off.
_OFF = {"smooth_softmax": (-1, 0), "k_quant_type": ("NONE",), "v_quant_type": ("NONE",)}


def gives_back(graph: Graph, interface: Interface, past: str, tensor: str) -> bool:
    """Whether `past` is a cache, and the model returns `tensor` in its place."""
    present = interface.presents.get(past, "")
    while copy := graph.producer(present, "Identity"):
        present = copy.inputs[0]
    return bool(present) and present == tensor


def take_operators(graph: Graph, interface: Interface, positions: str) -> None:
    """`positions` names an input that will hold the tokens' places in the text."""
    rows: dict[tuple[str, str], str] = {}

    def rotated(node: Node, x: str, tables: list[str], at: str, to: str, **attrs: object) -> str:
        for table in tables if at else ():
            if (table, at) not in rows:
                rows[table, at] = graph.emit("Gather", table, at, name=node.name)
        angles = [rows[table, at] if at else table for table in tables]
        return graph.define(Node(ROTATE, [x, *angles], [to or graph.mint()], attrs, node.name))

    for node in graph.having("Gemm", "MatMul"):
        _take_float_product(graph, node)
    for node in graph.having("ScatterND"):
        if node.attrs.get("reduction", "none") == "none":
            graph.emit(SCATTER, *node.inputs, to=node.output, name=node.name)
    for node in graph.having("RotaryEmbedding"):
        rotated(node, node.inputs[0], node.inputs[1:3], node.input(3), node.output, **node.attrs)
    for node in graph.having("com.microsoft:RotaryEmbedding"):
        if node.attrs.get("is_packed_batching") or node.attrs.get("scale", 1) != 1:
            raise NotFusable(f"{node.name} has an option that the kernels lack")
        rotated(node, node.inputs[0], node.inputs[2:4], node.inputs[1], node.output, **node.attrs)
    for node in graph.having("com.microsoft:GroupQueryAttention"):
        _check_options(graph, node, interface)
        counts = [node.attrs["num_heads"], *[node.attrs["kv_num_heads"]] * 2]
        parts = _as_heads(graph, node, counts)
        for index in (0, 1) if node.attrs.get("do_rotary") else ():
            x = graph.emit("Transpose", parts[index], perm=[0, 2, 1, 3])
            interleaved = node.attrs.get("rotary_interleaved")
            x = rotated(node, x, node.inputs[7:9], positions, "", interleaved=interleaved)
            parts[index] = graph.emit("Transpose", x, perm=[0, 2, 1, 3])
        attrs = {
            "pasts": tuple(node.inputs[3:5]),
            "scale": node.attrs.get("scale"),
            "window": max(node.attrs.get("local_window_size", 0), 0),
            "heads_first": False,
            "names": (f"{node.name} (scores)", f"{node.name} (values)"),
            "op_type": node.op_type,
        }
        mix = Node(CACHED_ATTENTION, parts + node.inputs[5:7], [graph.mint()], attrs, node.name)
        joined = graph.add_constant(np.array([0, 0, -1]))
        graph.emit("Reshape", graph.define(mix), joined, to=node.output)


def drop_lengths(graph: Graph, probes: list[Probe]) -> None:
    """GroupQueryAttention is told the last position and the length, which the kernel knows."""
    for node in graph.having(CACHED_ATTENTION):
        for tokens, past, values in probes:
            for name, less in zip(node.inputs[3:], (1, 0), strict=False):
                told = values[name]
                if not isinstance(told, np.ndarray) or (told != past + tokens - less).any():
                    raise NotFusable(f"the lengths of {node.name} are not those of the text")
        graph.define(Node(node.op, node.inputs[:3], node.outputs, node.attrs, node.name))


def _take_float_product(graph: Graph, node: Node) -> None:
    if not take_product(graph, node) and node.op == "MatMul":
        graph.emit(FLOAT_MATMUL, *node.inputs, to=node.output, name=node.name)


def _check_options(graph: Graph, node: Node, interface: Interface) -> None:
    others = (item for item in node.attrs.items() if item[0] not in _UNDERSTOOD)
    is_plain = all(value in _OFF.get(key, (0,)) for key, value in others)
    if not is_plain or any(node.inputs[9:]) or node.attrs.get("local_window_size") == 0:
        raise NotFusable(f"{node.name} has an option that the kernels lack")
    caches = list(zip(node.inputs[3:5], node.outputs[1:3], strict=False))
    if len(caches) < 2 or not all(gives_back(graph, interface, *pair) for pair in caches):
        raise NotFusable(f"{node.name} does not work on the model's cache")


def _as_heads(graph: Graph, node: Node, counts: list[int]) -> list[str]:
    """The queries, keys and values as [batch, tokens, heads, width]."""

    def split(x: str, heads: int) -> str:
        return graph.emit("Reshape", x, graph.add_constant(np.array([0, 0, heads, -1])))

    if node.inputs[1]:
        return list(map(split, node.inputs[:3], counts))
    parts, together = [graph.mint() for _ in counts], split(node.inputs[0], sum(counts))
    graph.define(Node("qtool:Split", [together], list(parts), {"axis": 2, "split": counts}))
    return parts
