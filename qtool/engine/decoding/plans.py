"""Lowering a decoder once: for a single token, and for any number up to a piece of a prompt."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

import numpy as np

from qtool.engine.decoding import fused, spelled
from qtool.engine.decoding.independence import token_axes
from qtool.engine.decoding.interface import IDS, LOGITS, MASK, POSITIONS, Interface, NotFusable
from qtool.engine.decoding.probes import Probe, constants_of, probe_lengths
from qtool.engine.fusion import fuse
from qtool.engine.graph import Graph, Node
from qtool.engine.lengths.tokenwise import SIZES
from qtool.engine.lower import can_lower, lower_nodes
from qtool.engine.ops.cached import CACHED_ATTENTION
from qtool.engine.steps import Builder, Lowered
from qtool.graph.limits import OverLimit
from qtool.kernels import Backend, BlockLayer
from qtool.signature import TensorSpec

# A piece of a prompt has about this many tokens.
_PIECE_ROWS = 176
_UNLIMITED = 1 << 31


@dataclass(frozen=True)
class TokenPlan:
    """Steps for `rows` tokens. The last attention ends the body, and the rest is the head."""

    rows: int
    body: Lowered
    head: Lowered
    """Its inputs are the body's outputs. It is needed only for tokens whose logits are wanted."""


@dataclass(frozen=True)
class DecoderPlans:
    backend: Backend
    interface: Interface
    single: TokenPlan
    piece: TokenPlan
    axes: dict[str, int]
    """The axis of tokens in each tensor."""
    per_key: frozenset[str]
    """The layers whose work grows with the text."""
    longest: int
    """The most tokens for which the graph's masks are known to be those of the plans."""

    def bytes_read(self, length: int) -> int:
        """Of weights and of the cache, by a single token in a text of this length."""
        total = 0
        for step in (*self.single.body.steps, *self.single.head.steps):
            if step.kernel == "cached_attention":
                total += 4 * length * (step.inputs["k"].size + step.inputs["v"].size)
            elif step.kernel == "float_gemm":
                total += step.spec["weights"].panels.nbytes
            elif step.kernel == "layer":
                layer = step.spec["layer"]
                total += layer.packed_bytes if isinstance(layer, BlockLayer) else step.macs
        return total


def plan_decoder(graph: Graph, interface: Interface, backend: Backend) -> DecoderPlans:
    """Changes the graph, which the ordinary rewrites have been through. Raises `NotFusable`."""
    if not graph.has_own_nodes:
        raise NotFusable("it has no quantized layers")
    if backend.compiles:
        raise NotFusable(f"the {backend.name} backend compiles each shape")
    try:
        return _plan(graph, interface, backend)
    except (IndexError, ValueError, OverLimit) as error:
        raise NotFusable(f"it cannot be lowered for every length: {error}") from error


def _plan(graph: Graph, interface: Interface, backend: Backend) -> DecoderPlans:
    _check_inputs(interface)
    places = graph.mint()
    inputs = {**interface.inputs, places: TensorSpec(places, np.dtype(np.int64), (1, None))}
    routes = spelled.find_routes(graph, interface)
    fused.take_operators(graph, interface, places)
    graph.outputs = [LOGITS]
    graph.tidy(anyway=True)
    for node in graph.nodes:
        if not can_lower(graph, node):
            raise NotFusable(f"the engine has no kernel for {node.name} ({node.op_type})")
    probes = probe_lengths(graph, inputs, backend)
    fused.drop_lengths(graph, probes)
    for node, own in routes.items():
        if graph.producer(node.output):
            spelled.take_attention(graph, node, own, probes, backend)
    spelled.take_positions(graph, probes, places)
    graph.tidy()
    attentions = list(graph.having(CACHED_ATTENTION))
    pasts = Counter(past for node in attentions for past in node.attrs["pasts"])
    if pasts != Counter(interface.presents.keys()) or any(map(graph.readers, [MASK, *pasts])):
        raise NotFusable("its cache or its mask serves more than plain attention")
    sources = {name: inputs[name] for name in (IDS, POSITIONS, places) if graph.readers(name)}
    axes = token_axes(graph, sources, probes)
    if axes.get(LOGITS) != 1 or probes[0].values[LOGITS].ndim != 3:
        raise NotFusable("it does not give logits for each token")
    single, piece = (
        _lower(graph, sources, axes, backend, rows) for rows in (1, _piece_rows(axes, probes[0]))
    )
    per_key = frozenset(name for node in attentions for name in node.attrs["names"])
    longest = probes[-1].past + probes[-1].tokens if routes else _UNLIMITED
    return DecoderPlans(backend, interface, single, piece, axes, per_key, longest)


def _check_inputs(interface: Interface) -> None:
    for name, spec in interface.inputs.items():
        is_cache = name in interface.presents
        if not is_cache and name not in (IDS, MASK, POSITIONS):
            raise NotFusable(f"it takes the input {name}")
        shape = spec.shape or ()
        if len(shape) != (4 if is_cache else 2) or isinstance(shape[2 if is_cache else 1], int):
            raise NotFusable(f"its input {spec} does not have the usual axes")
        if spec.dtype is None or (is_cache and spec.dtype != np.float32):
            raise NotFusable("its cache is not float32")


def _piece_rows(axes: dict[str, int], probe: Probe) -> int:
    """No other axis may hold a multiple of it, so that it tells which axis is the tokens'."""
    sizes = {size for name in axes for size in probe.values[name].shape if size}
    return next(rows for rows in count(_PIECE_ROWS, 16) if all(size % rows for size in sizes))


def _body_of(graph: Graph) -> list[Node]:
    needed: set[str] = set()
    body = []
    for node in reversed(graph.nodes):
        if node.op == CACHED_ATTENTION or not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            body.append(node)
    return body[::-1]


def _lower(
    graph: Graph, sources: dict[str, TensorSpec], axes: dict[str, int], backend: Backend, rows: int
) -> TokenPlan:
    body, head = Builder(backend, graph.opset), Builder(backend, graph.opset)
    values, early = constants_of(graph), _body_of(graph)
    done = set(early)
    late = [node for node in graph.nodes if node not in done]
    for name, spec in sources.items():
        values[name] = body.lowered.inputs[name] = body.new((1, rows), np.dtype(spec.dtype))
    lower_nodes(body, early, values)
    reads = dict.fromkeys(name for node in late if node.op not in SIZES for name in node.reads)
    for name in [name for name in reads if name in axes and name in values]:
        made = body.lowered.outputs[name] = values[name]
        order = (axes[name], *(axis for axis in range(made.ndim) if axis != axes[name]))
        values[name] = head.lowered.inputs[name] = head.new_in_order(made.shape, made.dtype, order)
    lower_nodes(head, late, values)
    head.lowered.outputs[LOGITS] = values[LOGITS]
    fuse(body.lowered)
    fuse(head.lowered)
    return TokenPlan(rows, body.lowered, head.lowered)
