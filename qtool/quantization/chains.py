"""Which operators between static layers stay in int8: those where that is harmless."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from qtool.calibration.sites import after_clamp, chain_nodes
from qtool.graph.layers import Layer
from qtool.graph.operators import Role
from qtool.graph.roles import data_inputs, role_of


def int8_chain(
    model: ir.Model,
    static: list[Layer],
    results: Collection[ir.Value],
    direct: Collection[ir.Node],
    is_harmless: Callable[[ir.Node], bool],
) -> list[ir.Node]:
    """From the quantized `results` to the `direct` layers, which take their input as it is."""
    inputs = {layer.input for layer in static if layer.node in direct}
    nodes = list(filter(is_harmless, chain_nodes(model, static)))
    while len(kept := _leading_to(inputs, _reached_from(results, inputs, nodes))) < len(nodes):
        nodes = kept
    return nodes


def _reached_from(
    results: Collection[ir.Value], inputs: Collection[ir.Value], nodes: list[ir.Node]
) -> list[ir.Node]:
    """What is quantized for a layer anyway may join a chain, but only a result starts one."""
    made, reached = set(results), []
    for node in nodes:
        sources = data_inputs(node)
        if made.intersection(sources) and all(v in made or v in inputs for v in sources):
            reached.append(node)
            first, *others = node.outputs
            made.update([first if role_of(node) is Role.MOVE else after_clamp(first), *others])
    return reached


def _leading_to(inputs: Collection[ir.Value], nodes: list[ir.Node]) -> list[ir.Node]:
    wanted, kept = set(inputs), []
    for node in reversed(nodes):
        if wanted.intersection((*node.outputs, after_clamp(node.outputs[0]))):
            kept.append(node)
            wanted.update(data_inputs(node))
    return kept[::-1]
