"""GEMM and convolution. XLA has no int32 convolution on a GPU, so windows become rows."""

from typing import Any

import jax
import jax.numpy as jnp

from qtool.kernels.prepared import Kernel, LayerCall, PreparedLayer
from qtool.kernels.signed import SignedWeights
from qtool.kernels.specs import Epilogue, Quant, Window
from qtool.kernels.xla import integer
from qtool.kernels.xla.floats import constant, single
from qtool.kernels.xla.program import Op


class XlaLayer(PreparedLayer):
    def __init__(
        self,
        device: Any,
        x: Quant,
        weights: SignedWeights,
        epilogue: Epilogue,
        window: Window | None,
    ) -> None:
        super().__init__(x, weights.channels, epilogue, window)
        self._device = device
        self._matrices = jax.device_put(weights.matrices.copy(), device)
        self._columns = weights.columns

    def _bind(self, call: LayerCall) -> Kernel:
        x, out, residual, params, row_steps, window, last = call
        columns, shape = self._columns, out.shape

        def compute(
            x: jax.Array,
            residual: jax.Array | None,
            params: jax.Array | None,
            rows: jax.Array | None,
            matrices: jax.Array,
        ) -> list[jax.Array]:
            codes, scale, zero = integer.signed(x, self._input, params)
            seen = [codes] if window is None else list(integer.taps(codes, window, zero))
            sums = self._multiply(seen, zero, matrices).reshape(shape) + columns.bias
            step = single(scale * constant(columns.scale))
            return [integer.finish(sums, step, last, residual, rows)]

        op = Op(self._device, compute, (x, residual, params, row_steps), (out,), (self._matrices,))
        return Kernel("conv_xla" if window else "gemm_xla", op)

    def _multiply(self, taps: list[jax.Array], zero: jax.Array, matrices: jax.Array) -> jax.Array:
        groups, depth, width = matrices.shape
        weight_zero = self._columns.zero.reshape(groups, 1, width)
        if groups > 1 and depth == len(taps):  # depthwise: nothing to sum over but the taps
            centred = matrices.astype(jnp.int32) - weight_zero
            products = [
                (tap.astype(jnp.int32) - zero)[..., None] * centred[:, index]
                for index, tap in enumerate(taps)
            ]
            return sum(products[1:], products[0])
        channels = depth // len(taps)
        rows = jnp.concatenate([tap.reshape(-1, groups, channels) for tap in taps], axis=2)
        sums = integer.dot(
            rows.swapaxes(0, 1),
            zero,
            matrices,
            jnp.asarray(weight_zero) if weight_zero.any() else None,
            jnp.asarray(self._columns.sums.reshape(groups, 1, width)),
        )
        return sums.swapaxes(0, 1)
