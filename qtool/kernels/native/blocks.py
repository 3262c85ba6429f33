"""Products with block-quantized weights on the compiled kernels."""

import numpy as np

from qtool.kernels import _native
from qtool.kernels.native import arguments
from qtool.kernels.native.binder import Binder
from qtool.kernels.prepared import BlockLayer, Kernel
from qtool.kernels.specs import Array, BlockWeights, ToFloat


class NativeBlockLayer(BlockLayer):
    def __init__(self, machine: _native.Machine, isa: str, weights: BlockWeights) -> None:
        super().__init__(weights)
        self._machine, self._isa = machine, isa
        zeros = np.asarray(weights.zero_point, weights.values.dtype)
        first = zeros.item(0)
        self._packed = machine.pack_blocks(
            codes=weights.values.T,
            scales=np.require(weights.scale, np.float32, "A").T,
            zeros=None if (zeros == first).all() else zeros.T,
            zero=first,
            bits=weights.bits,
            depth=weights.depth,
            block_size=weights.block_size,
            paired=weights.paired,
        )
        self.packed_bytes = self._packed.bytes

    def _bind(
        self, x: Array, out: Array, multiplier: Array, residual: Array | None, epilogue: ToFloat
    ) -> Kernel:
        binder = Binder(self._isa)
        return binder.kernel(
            "block_gemm",
            self._machine.block_gemm,
            self._packed,
            x=binder.input(x),
            x_multiplier=arguments.padded("multiplier", multiplier, self.depth),
            out=binder.output(out),
            residual=binder.input(residual),
            **arguments.epilogue(epilogue, self.columns),
        )

    def _codes(self, columns: Array) -> Array:
        out = np.empty((len(columns), self.depth), np.uint8)
        if len(columns):
            self._packed.unpack(columns=columns, out=out)
        return out
