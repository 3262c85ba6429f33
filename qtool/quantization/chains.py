"""Which operators between static layers stay in int8: those where that is harmless."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from qtool.calibration.sites import after_clamp, chain_nodes
from qtool.graph.layers import Layer
from qtool.graph.operators import Role
from qtool.graph.query import is_op
from qtool.graph.roles import data_inputs, role_of
from qtool.quantization.algorithms.noise import decibels
from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import Plan
from qtool.quantization.ranges import Range, choose_range, covering, rounding_noise

_HARMLESS_DB = 20.0


def int8_chain(
    context: PlanningContext,
    plan: Plan,
    static: list[Layer],
    results: Collection[ir.Value],
    direct: Collection[ir.Node],
    excluded: Collection[ir.Node],
    needed: Mapping[ir.Value, Range],
) -> list[ir.Node]:
    """From the quantized `results` to the `direct` layers, which take their input as it is."""
    inputs = {layer.input for layer in static if layer.node in direct}
    nodes = [
        node
        for node in chain_nodes(context.model, static)
        if node not in excluded and _is_harmless(context, plan, node, direct, needed)
    ]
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


def _is_harmless(
    context: PlanningContext,
    plan: Plan,
    node: ir.Node,
    direct: Collection[ir.Node],
    needed: Mapping[ir.Value, Range],
) -> bool:
    if role_of(node) is Role.MOVE:
        return True
    value = after_clamp(node.outputs[0])
    if (result := context.rescaled(value, plan)) is None:
        return False
    parts = [context.rescaled(v, plan) for v in data_inputs(node)] if is_op(node, "Concat") else []
    if not parts and any(reader in direct for reader in value.consumers()):
        return True  # it is quantized for that layer in any case
    codes = context.target.activations
    chosen = choose_range(result, codes, context.options)
    noise = rounding_noise(covering(chosen, needed.get(value), result), codes)
    powers = [float(d.power.mean()) for d in (result, *parts) if d is not None]
    return all(power == 0 or decibels(power / noise) >= _HARMLESS_DB for power in powers)
