"""Splitting a graph into kernel regions, ONNX Runtime islands and control flow."""

from collections import defaultdict
from enum import IntEnum

from qtool.engine.graph import Graph, Node
from qtool.engine.lower import can_lower, must_be_known
from qtool.engine.ops.elementwise import is_plain


class Kind(IntEnum):
    REGION = 0
    ISLAND = 1
    CONTROL = 2


# Operators whose results may be no plain arrays, and those that always give plain ones.
_EXOTIC_WORDS = ("Sequence", "Optional", "String", "ai.onnx.ml:", "Cast", "QuantizeLinear", "Const")
_PLAIN_RESULTS = ("DequantizeLinear", "Equal", "Shape", "Size", "ConcatFromSequence")


def partition(graph: Graph) -> list[tuple[Kind, list[Node]]]:
    """Each node joins the earliest stage that can run it. Stage n is of kind n % 3.

    Float glue can run in either kind, and stays with its inputs, so islands are few and whole.
    """
    if not graph.has_own_nodes:
        return [(Kind.ISLAND, graph.nodes)] if graph.nodes else []
    stage_of: dict[str, int] = {}
    stages: defaultdict[int, list[Node]] = defaultdict(list)
    known = set(graph.constants)  # tensors that follow from the inputs' shapes alone
    exotic = {name for name in (*graph.declared, *known) if not _is_plain(graph, name)}
    for node in graph.nodes:
        reads = node.reads
        stage = max([stage_of.get(name, 0) for name in reads], default=0)
        lowerable = can_lower(graph, node) and (node.is_own or exotic.isdisjoint(reads))
        late = [name for name in must_be_known(node) if name not in known] if lowerable else []
        if "bodies" in node.attrs:
            kind = Kind.CONTROL
        elif node.is_own:
            kind = Kind.REGION
            stage = max([stage, *(stage_of[name] + 1 for name in late if name in stage_of)])
        else:
            kind = Kind.ISLAND if late or not lowerable or stage % 3 == Kind.ISLAND else Kind.REGION
        stage += (kind - stage) % 3
        stages[stage].append(node)
        stage_of.update(dict.fromkeys(node.outputs, stage))
        if node.op in ("Shape", "Size") or (
            lowerable and not node.is_own and known.issuperset(reads)
        ):
            known.update(node.outputs)
        if not lowerable and _may_be_exotic(node, reads_exotic=not exotic.isdisjoint(reads)):
            exotic.update(node.outputs)
    return [(Kind(stage % 3), stages[stage]) for stage in sorted(stages)]


def _is_plain(graph: Graph, name: str) -> bool:
    dtype = graph.dtype(name)
    return dtype is not None and is_plain(dtype)


def _may_be_exotic(node: Node, reads_exotic: bool) -> bool:
    """Sequences, strings and types that NumPy lacks stay in islands."""
    if node.op in _PLAIN_RESULTS:
        return False
    if "results" in node.attrs:
        return not all(s.dtype is not None and is_plain(s.dtype) for s in node.attrs["results"])
    control = node.op_type in ("If", "Loop", "Scan")
    return reads_exotic or control or any(word in node.op for word in _EXOTIC_WORDS)
