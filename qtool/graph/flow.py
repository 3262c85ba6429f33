"""Following values through a model, into and out of If, Loop and Scan bodies."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx_ir as ir

from qtool.graph.edit import bodies_of
from qtool.graph.query import attribute, is_op


class Flow:
    """Which values each value is computed from, and the reverse. Conditions are left out."""

    def __init__(self, model: ir.Model) -> None:
        self.sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self.results: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node in model.graph.all_nodes():
            for result, source in _steps(node):
                if result is not None and source is not None:
                    self.sources[result].append(source)
                    self.results[source].append(result)


def reached(
    starts: Iterable[ir.Value], step: Callable[[ir.Value], Iterable[ir.Value]]
) -> set[ir.Value]:
    """The starts, and all that repeated steps lead to."""
    pending = list(starts)
    found = set(pending)
    while pending:
        new = set(step(pending.pop())) - found
        found |= new
        pending += new
    return found


def _steps(node: ir.Node) -> Iterable[tuple[ir.Value | None, ir.Value | None]]:
    """Pairs of a result and a source."""
    if is_op(node, "If"):
        for body in bodies_of(node):
            yield from zip(node.outputs, body.outputs, strict=False)
    elif is_op(node, "Loop", "Scan"):
        (body,) = bodies_of(node)
        is_loop = node.op_type == "Loop"
        inputs, given = body.inputs[2 * is_loop :], node.inputs[2 * is_loop :]
        outputs = body.outputs[is_loop:]
        carried = len(inputs) - attribute(node, "num_scan_inputs", 0)
        yield from zip(inputs, given, strict=False)
        yield from zip(inputs[:carried], outputs, strict=False)
        yield from zip(node.outputs, outputs, strict=False)
        yield from zip(node.outputs, given[:carried], strict=False)
    else:
        yield from ((result, source) for result in node.outputs for source in node.inputs)
