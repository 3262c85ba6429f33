"""Which tensors a calibration observes: all that any quantization of the model might quantize."""

from dataclasses import dataclass

import onnx_ir as ir

from qtool.graph.layers import Layer
from qtool.graph.npu.support import keeps_codes
from qtool.graph.operators import Channels, Role, operator_of
from qtool.graph.query import is_op, other_input, producer, sole_consumer
from qtool.graph.roles import clamp_bounds, data_inputs, role_of


@dataclass(frozen=True)
class Site:
    axis: int | None = None
    has_rows: bool = False
    """A Gemm or MatMul reads it, so each row could get a range of its own."""
    uneven_tokens: bool = False
    """Its rows may differ widely in size, so typical ones get statistics of their own."""
    only_typical: bool = False
    skip: ir.Value | None = None
    """The other term of `Relu(value + skip)`. Whatever lies below `-skip` gives the same zero,
    so the range need not cover it."""


def after_clamp(value: ir.Value) -> ir.Value:
    """Where a result is quantized: behind its Relu or Clip, if nothing else reads it."""
    clamp = sole_consumer(value)
    return clamp.outputs[0] if clamp is not None and role_of(clamp) is Role.CLAMP else value


def chain_nodes(model: ir.Model, layers: list[Layer]) -> list[ir.Node]:
    """The nodes, in order, that int8 could reach from one of these layers on its way to another."""
    available = {layer.input for layer in layers}
    available.update(layer.output for layer in layers if not layer.reads_rows)
    reachable = []
    for node in model.graph.all_nodes():
        if role_of(node) is not None and available.issuperset(data_inputs(node)):
            reachable.append(node)
            available.update(node.outputs)
    wanted = {layer.input for layer in layers}
    chain = []
    for node in reversed(reachable):
        if not wanted.isdisjoint(node.outputs):
            chain.append(node)
            wanted.update(data_inputs(node))
    return chain[::-1]


def find_sites(model: ir.Model, layers: list[Layer]) -> dict[ir.Value, Site]:
    sites: dict[ir.Value, Site] = {}
    for layer in layers:
        is_even = not layer.reads_rows or producer(layer.input, "LayerNormalization") is not None
        site = Site(layer.channel_axis, has_rows=layer.reads_rows, uneven_tokens=not is_even)
        sites.setdefault(layer.input, site)
    axes = {value: site.axis for value, site in sites.items()}
    for layer in layers:
        if not layer.reads_rows:
            axes[layer.output] = layer.channel_axis
            result = after_clamp(layer.output)
            sites.setdefault(result, Site(layer.channel_axis, skip=skip_term(result)))
    for node in chain_nodes(model, layers):
        axis = None if operator_of(node).rearranges else axes.get(data_inputs(node)[0])
        for value in node.outputs:
            axes.setdefault(value, axis)
        if role_of(node) is not Role.MOVE:
            sites.setdefault(after_clamp(node.outputs[0]), Site(axis))
    for value in (*model.graph.inputs, *model.graph.outputs):
        if isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT:
            sites.setdefault(value, Site())
    return sites


def inner_sites(model: ir.Model, layers: list[Layer]) -> dict[ir.Value, Site]:
    """The tensors that only a target without float operators rounds, beside `find_sites`."""
    known, products = find_sites(model, layers), {x.node for x in layers if x.bias_add}
    # Equalisation needs the channels wherever a convolution's scales can go.
    axes = {x.output: x.channel_axis for x in layers if not x.reads_rows}
    for node in model.graph:
        is_kept = operator_of(node).channels is Channels.KEPT and not is_op(
            node, "HardSigmoid", "Sigmoid"
        )
        if is_kept and (source := next((v for v in node.inputs if v in axes), None)):
            axes[node.outputs[0]] = axes[source]
    return {
        value: Site(axes.get(value))
        for node in model.graph
        if not (keeps_codes(node) or node in products)
        for value in node.outputs
        if value.dtype == ir.DataType.FLOAT and isinstance(value.type, ir.TensorType)
        if value.name and value not in known and after_clamp(value) is value
    }


def inner_name(name: str | None) -> str:
    """Under which a calibration keeps what it knows of one of the `inner_sites`."""
    return f"{name} (between layers)"


def block_sites(layers: list[Layer]) -> dict[ir.Value, Site]:
    """For a generative model, in which no range is fixed. Loud tokens are turned down at once."""
    return {layer.input: Site(-1, only_typical=True) for layer in layers if layer.reads_rows}


def skip_term(value: ir.Value) -> ir.Value | None:
    add = sole_consumer(value, "Add")
    clamp = None if add is None else sole_consumer(add.outputs[0])
    if add is None or clamp is None or not is_op(clamp, "Relu", "Clip"):
        return None
    bounds = clamp_bounds(clamp)
    return other_input(add, value) if bounds and bounds[0] == 0 else None
