"""Matrix products with block-quantized weights, and tables of such weights."""

from math import prod

import numpy as np

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Node
from qtool.engine.ops.glue import into_out
from qtool.engine.ops.registry import lowers
from qtool.engine.steps import Builder
from qtool.engine.view import Value
from qtool.kernels import BlockLayer, ToFloat
from qtool.kernels.reference.blocks import unpaired
from qtool.signature import Array

BLOCK_MATMUL, BLOCK_ROWS = "qtool:BlockMatMul", "qtool:BlockRows"
BLOCK_TABLE = "qtool:BlockTable"


@lowers(BLOCK_MATMUL, known=[1])
def _block_matmul(b: Builder, node: Node, x: Value, multiplier: Array | None = None) -> Value:
    layer: BlockLayer = node.attrs["layer"]
    if multiplier is not None and (multiplier.ndim > x.ndim or x.shape[-1:] != (layer.depth,)):
        x, multiplier = b.map("Mul", x, multiplier), None  # it also broadcasts the input
    if x.shape[-1:] != (layer.depth,):
        raise ValueError(f"cannot multiply {list(x.shape)} by {[layer.depth, layer.columns]}")
    macs = prod(x.shape) * layer.columns
    b.lowered.work.layers.append(LayerWork(node.name, node.attrs["op_type"], macs, "int8 kernel"))
    inputs = {"x": b.cast(x, np.float32)}
    out = b.new((*x.shape[:-1], layer.columns), np.float32)
    b.step("layer", inputs, out, macs, layer=layer, multiplier=multiplier, epilogue=ToFloat())
    return b.cast(out, x.dtype)


@lowers(BLOCK_ROWS, known=[1])
def _block_rows(b: Builder, node: Node, indices: Value, padding: Array) -> Value:
    """A Gather of MatMulNBits' weights. `padding` is the end of each row, which is not packed."""
    layer: BlockLayer = node.attrs["layer"]

    def gather(at: Array, out: Array | None) -> Array:
        codes = layer.codes(at)
        if layer.bits == 4:
            codes = codes[..., :-1:2] | codes[..., 1::2] << 4
        return np.concatenate([codes, padding[at]], axis=-1, out=out)

    return b.reshape(b.call(gather, indices), (*indices.shape, *node.attrs["row_shape"]))


@lowers(BLOCK_TABLE, known=[0, 2, 3])
def _block_table(
    b: Builder, node: Node, table: Array, indices: Value, scales: Array, zeros: Array | None = None
) -> Value:
    """GatherBlockQuantized of whole rows of uint8, with whole blocks along each row."""
    bits, blocks = node.attrs["bits"], scales.shape[1]

    def codes(stored: Array, at: Array) -> Array:
        rows = stored[at]
        return (unpaired(rows) if bits == 4 else rows).astype(np.float32)

    def gather(at: Array) -> Array:
        zero = 1 << bits - 1 if zeros is None else codes(zeros, at)[..., :blocks, None]
        steps = codes(table, at).reshape(*at.shape, blocks, node.attrs["block_size"]) - zero
        return np.reshape(steps * scales[at][..., None], (*at.shape, table.shape[1] * 8 // bits))

    return b.call(into_out(gather), indices)
