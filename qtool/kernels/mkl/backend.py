"""Layers as MKL's GEMM, finished by the native element-wise kernels."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qtool.kernels import checks
from qtool.kernels.backend import Backend
from qtool.kernels.mkl.blas import MOST_DEPTH, PackedMatrix
from qtool.kernels.native.backend import NativeBackend
from qtool.kernels.prepared import Kernel, LayerCall, PreparedLayer
from qtool.kernels.reference.integer import f32, with_params
from qtool.kernels.signed import SignedWeights
from qtool.kernels.specs import Array, Epilogue, IntegerWeights, Quant, ToCodes, ToFloat, Window


class MklBackend(NativeBackend):
    name = "mkl"

    def gemm(self, x: Quant, weights: IntegerWeights, epilogue: Epilogue) -> PreparedLayer:
        if checks.check_weights(weights, None, 1)[0] > MOST_DEPTH:
            return super().gemm(x, weights, epilogue)
        return MklLayer(self, x, SignedWeights(weights, None, 1), epilogue, None)

    def conv(
        self, x: Quant, weights: IntegerWeights, epilogue: Epilogue, window: Window, groups: int = 1
    ) -> PreparedLayer:
        channels, _ = checks.check_weights(weights, window, groups)
        if channels == groups > 1 or weights.values[0].size > MOST_DEPTH:  # BLAS has no depthwise
            return super().conv(x, weights, epilogue, window, groups)
        return MklLayer(self, x, SignedWeights(weights, window, groups), epilogue, window)


class MklLayer(PreparedLayer):
    def __init__(
        self,
        backend: Backend,
        x: Quant,
        weights: SignedWeights,
        epilogue: Epilogue,
        window: Window | None,
    ) -> None:
        super().__init__(x, weights.channels, epilogue, window)
        self._backend = backend
        self._matrices = [PackedMatrix(matrix, backend.threads) for matrix in weights.matrices]
        self._columns = weights.columns

    def _bind(self, call: LayerCall) -> Kernel:
        x, out, residual, params, row_steps, window, last = call
        columns, shape = self._columns, out.shape

        def run() -> None:
            if not out.size:
                return
            quant = with_params(self._input, params)
            codes, zero = x, int(np.ravel(quant.zero_point)[0])
            if x.dtype == np.int8:
                codes, zero = x.view(np.uint8) ^ np.uint8(128), zero + 128
            sums = self._multiply(_rows(codes, zero, window, len(self._matrices)), zero)
            offset = columns.bias - np.int32(zero) * columns.sums
            with np.errstate(all="ignore"):
                step = f32(quant.scale) * columns.scale
                _finish(
                    self._backend, sums.reshape(shape), offset, step, row_steps, last, residual, out
                )

        return Kernel("conv_mkl" if window else "gemm_mkl", run)

    def _multiply(self, rows: Array, zero: int) -> Array:
        count, groups, depth = rows.shape
        weight_zero = self._columns.zero.reshape(groups, -1)
        sums = np.empty((count, *weight_zero.shape), np.int32)
        for group, matrix in enumerate(self._matrices):
            matrix.multiply(rows[:, group], sums[:, group])
        if weight_zero.any():
            sums -= (rows.sum(axis=2, dtype=np.int32, keepdims=True) - zero * depth) * weight_zero
        return sums


def _rows(x: Array, zero: int, window: Window | None, groups: int) -> Array:
    """What each output position reads, as dense [positions, groups, taps * channels]."""
    if window is None:
        return np.ascontiguousarray(x).reshape(-1, 1, x.shape[-1])
    rank = len(window.kernel)
    if any(window.pads):
        edges = zip(window.pads[:rank], window.pads[rank:], strict=True)
        x = np.pad(x, [(0, 0), *edges, (0, 0)], constant_values=zero)
    spans = [(k - 1) * d + 1 for k, d in zip(window.kernel, window.dilations, strict=True)]
    grouped = x.reshape(*x.shape[:-1], groups, -1)
    seen = sliding_window_view(grouped, spans, axis=tuple(range(1, rank + 1)))
    steps = (1, *window.strides, 1, 1, *window.dilations)
    seen = np.moveaxis(seen[tuple(slice(None, None, step) for step in steps)], rank + 2, -1)
    depth = int(np.prod(seen.shape[rank + 2 :]))
    return np.ascontiguousarray(seen).reshape(-1, groups, depth)


def _finish(
    backend: Backend,
    sums: Array,
    offset: Array,
    step: Array,
    row_steps: Array | None,
    epilogue: Epilogue,
    residual: Array | None,
    out: Array,
) -> None:
    """Apply an epilogue to `sums + offset`, whose unit is the real number `step`."""
    if isinstance(epilogue, ToCodes):
        own, second = epilogue.output, epilogue.residual
        alone = second is None and epilogue.table is None
        codes = out if alone else np.empty(out.shape, own.dtype)
        source = Quant(step / f32(own.scale), -offset, np.int32)
        backend.requantize(sums, codes, source, replace(own, scale=1.0))()
        if second is not None and residual is not None:
            total = out if epilogue.table is None else np.empty(out.shape, second.output.dtype)
            backend.add(codes, residual, total, own, second.input, second.output)()
            codes = total
        if epilogue.table is not None:
            backend.lookup(codes, out, epilogue.table)()
    elif isinstance(epilogue, ToFloat):
        real = np.empty(out.shape, np.float32)
        backend.dequantize(sums, real, Quant(step, -offset, np.int32))()
        if row_steps is not None:
            real *= row_steps
        real += f32(0 if epilogue.bias is None else epilogue.bias)
        if residual is not None:
            real += residual
        if epilogue.gelu is not None:
            backend.gelu(real, out, epilogue.gelu, epilogue.quantize)()
        elif epilogue.quantize is not None:
            backend.quantize(real, out, epilogue.quantize)()
        else:
            out[...] = real
    else:
        np.add(sums, offset, out=out)
