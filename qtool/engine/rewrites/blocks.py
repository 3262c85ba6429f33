"""Finding the matrix products with block-quantized weights, and packing each weight once."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from qtool.engine.graph import Graph, Node, Stored
from qtool.engine.ops.blocks import BLOCK_MATMUL, BLOCK_ROWS, BLOCK_TABLE
from qtool.engine.ops.elementwise import NIBBLES
from qtool.engine.rewrites.dialects import BYTES, DEQUANTIZE
from qtool.kernels import BLOCK_SIZES, Backend, BlockLayer, BlockWeights
from qtool.kernels.reference.blocks import unpaired
from qtool.signature import Array

_NBITS = "com.microsoft:MatMulNBits"
_INT8_ACCURACY_LEVEL = 4
_SCALE_TYPES = (np.dtype(np.float32), np.dtype(np.float16))


class BlockProduct(NamedTuple):
    node: Node
    stored: Array | Stored
    """The codes, as the file holds them."""
    weights: BlockWeights
    bias: str


class BlockPacker:
    """Serves a graph and its subgraphs while they load, so that shared weights are packed once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # By the identity of the stored codes, which is theirs alone while they are held here.
        self._layers: dict[int, tuple[Array | Stored, dict[Hashable, BlockLayer]]] = {}
        self._tables: dict[int, BlockLayer] = {}

    def pack(self, stored: Array | Stored, weights: BlockWeights, *, is_table: bool) -> BlockLayer:
        """`is_table` says that each row of `stored` is one of the layer's columns."""
        # Each branch may cast the scales for itself, so those are compared by value.
        digest = hashlib.sha256(np.ascontiguousarray(weights.scale).data)
        digest.update(np.ascontiguousarray(weights.zero_point).data)
        key = digest.digest(), weights.depth, weights.bits, weights.block_size, is_table
        _, layers = self._layers.setdefault(id(stored), (stored, {}))
        if key not in layers:
            layers[key] = self._backend.block_gemm(weights)
        if is_table:
            self._tables[id(stored)] = layers[key]
        return layers[key]

    def table(self, stored: object) -> BlockLayer | None:
        return self._tables.get(id(stored))


def block_products(graph: Graph) -> Iterator[BlockProduct]:
    """The layers that the block kernel can run, in either spelling."""
    for node in graph.having("Gemm", "MatMul", _NBITS):
        if found := (_from_nbits if node.op == _NBITS else _from_matmul)(graph, node):
            yield found


def fuse_block_products(graph: Graph, packer: BlockPacker) -> None:
    for node, stored, weights, bias in block_products(graph):
        _emit(graph, node, packer.pack(stored, weights, is_table=node.op == _NBITS), bias)
    for node in graph.having("Gather"):
        _read_packed_table(graph, node, packer)
    for node in graph.having("com.microsoft:GatherBlockQuantized"):
        _read_block_table(graph, node)
    graph.tidy()


def _read(stored: Array | Stored) -> Array:
    """Unlike `Graph.array`, this leaves the constant as it is, so that the packer knows it."""
    return stored.read() if isinstance(stored, Stored) else stored


def _as_bytes(codes: Array) -> Array:
    """NumPy's 4-bit types take a byte each, with the code in its low half."""
    return codes.view(np.int8 if codes.dtype.name.startswith("int") else np.uint8)


def _from_matmul(graph: Graph, node: Node) -> BlockProduct | None:
    source = graph.producer(node.inputs[1], "DequantizeLinear")
    plain = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1}
    if source is None or any(node.attrs.get(key, value) != value for key, value in plain.items()):
        return None
    if graph.producer(node.inputs[0], DEQUANTIZE, "DequantizeLinear"):
        return None  # the input is rounded already, and ONNX Runtime does not round it again either
    codes, scale, zero = map(source.input, range(3))
    shape, dtype, size = (
        graph.shape(codes) or (),
        graph.dtype(codes),
        source.attrs.get("block_size"),
    )
    if len(shape) != 2 or not all(shape) or dtype is None or dtype not in (*BYTES, *NIBBLES):
        return None
    if size is None or size not in BLOCK_SIZES or source.attrs.get("axis") not in (0, -2):
        return None
    grid = -(-shape[0] // size), shape[1]
    if graph.shape(scale) != grid or graph.dtype(scale) not in _SCALE_TYPES:
        return None
    if zero and (graph.shape(zero) != grid or graph.dtype(zero) != dtype):
        return None
    stored = graph.constants[codes]
    weights = BlockWeights(
        _as_bytes(_read(stored)),
        graph.array(scale),
        _as_bytes(graph.array(zero)) if zero else 0,
        bits=4 if dtype in NIBBLES else 8,
        block_size=size,
        depth=shape[0],
    )
    return BlockProduct(node, stored, weights, node.input(2))


def _from_nbits(graph: Graph, node: Node) -> BlockProduct | None:
    codes, scale, zero, groups, bias = map(node.input, range(1, 6))
    depth, columns, size = (node.attrs.get(key, 0) for key in ("K", "N", "block_size"))
    bits = node.attrs.get("bits", 4)
    if node.attrs.get("accuracy_level") != _INT8_ACCURACY_LEVEL or groups:
        return None
    if bits not in (4, 8) or size not in BLOCK_SIZES or min(depth, columns) < 1:
        return None
    blocks = -(-depth // size)

    def holds(name: str, each: int, *dtypes: np.dtype[np.generic]) -> bool:
        shapes = (columns, each), (columns * each,), (columns, blocks, each // blocks)
        fits = graph.shape(name) in (shapes if name == codes else shapes[:2])
        return fits and graph.dtype(name) in dtypes

    uint8 = np.dtype(np.uint8)
    if not holds(codes, blocks * size * bits // 8, uint8) or node.attrs.get("weight_prepacked"):
        return None
    if not holds(scale, blocks, *_SCALE_TYPES):
        return None
    zeros: int | Array = 1 << bits - 1
    if zero:
        if not holds(zero, -(-blocks * bits // 8), uint8):
            return None
        given = graph.array(zero).reshape(columns, -1)
        zeros = (unpaired(given)[:, :blocks] if bits == 4 else given).T
    stored = graph.constants[codes]
    weights = BlockWeights(
        _read(stored).reshape(columns, -1)[:, : -(-depth * bits // 8)].T,
        graph.array(scale).reshape(columns, blocks).T,
        zeros,
        bits=bits,
        block_size=size,
        depth=depth,
        paired=bits == 4,
    )
    return BlockProduct(node, stored, weights, bias)


def _emit(graph: Graph, node: Node, layer: BlockLayer, bias: str) -> None:
    """The kernel also applies a Mul by one float32 for each of the input's channels."""
    inputs = node.inputs[:1]
    if scaling := graph.producer(node.inputs[0], "Mul"):
        x, vector = graph.split_constant(scaling)
        *leading, last = graph.shape(vector) or (0,)
        if last == layer.depth and set(leading) <= {1} and graph.dtype(vector) == np.float32:
            inputs = [x, vector]
    to = "" if bias else node.output
    real = graph.emit(
        BLOCK_MATMUL, *inputs, to=to, name=node.name, layer=layer, op_type=node.op_type
    )
    if bias:
        graph.emit("Add", real, bias, to=node.output, name=node.name)


def _read_packed_table(graph: Graph, node: Node, packer: BlockPacker) -> None:
    """A table that is tied to a layer is looked up in its packed form, and not kept as well."""
    stored = graph.constants.get(node.inputs[0])
    layer = packer.table(stored)
    if stored is None or layer is None or node.attrs.get("axis", 0) or len(stored.shape) < 2:
        return
    rest = _read(stored).reshape(layer.columns, -1)[:, layer.depth * layer.bits // 8 :].copy()
    inputs, attrs = [node.inputs[1], graph.add_constant(rest)], {"row_shape": stored.shape[1:]}
    graph.define(Node(BLOCK_ROWS, inputs, node.outputs, {"layer": layer, **attrs}, node.name))


def _read_block_table(graph: Graph, node: Node) -> None:
    table, _, scales, zeros = map(node.input, range(4))
    attrs = {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1, **node.attrs}
    shape, bits = graph.shape(table) or (), attrs["bits"]
    if len(shape) != 2 or graph.dtype(table) != np.uint8 or graph.dtype(scales) != np.float32:
        return
    if bits not in (4, 8) or attrs["gather_axis"] or attrs["quantize_axis"] not in (1, -1):
        return
    blocks, rest = divmod(shape[1] * 8 // bits, max(attrs["block_size"], 1))
    if rest or graph.shape(scales) != (shape[0], blocks):
        return
    if not zeros or graph.shape(zeros) == (shape[0], -(-blocks * bits // 8)):
        graph.define(Node(BLOCK_TABLE, node.inputs, node.outputs, attrs, node.name))
