"""Binds the XLA definitions to arrays."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qtool.kernels.backend import Backend
from qtool.kernels.prepared import Kernel, PreparedLayer
from qtool.kernels.registry import get_backend, native_problem
from qtool.kernels.signed import SignedWeights
from qtool.kernels.specs import (
    Epilogue,
    Gelu,
    IntegerWeights,
    LayerNorm,
    Quant,
    Quantize,
    RowSteps,
    Window,
)
from qtool.kernels.xla import floats, integer
from qtool.kernels.xla.floats import narrow, single, widen
from qtool.kernels.xla.layers import XlaLayer
from qtool.kernels.xla.program import Computation, Op
from qtool.signature import Array

_EXACT_UFUNCS = {np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.sqrt}


class XlaBackend(Backend):
    """The reference checks every kernel's arguments, and looks embeddings up on the host."""

    name = "xla"
    compiles = True

    def __init__(self, device: Any, threads: int) -> None:
        self._device, self.isa, self.threads = device, device.platform, threads

    def chain(self, kernels: Sequence[Kernel], last_readers: Sequence[int] = ()) -> Kernel:
        last_readers = last_readers or [len(kernels)] * len(kernels)
        parts: list[Kernel] = []
        for _, run in groupby(range(len(kernels)), lambda i: isinstance(kernels[i].run, Op)):
            places = list(run)
            ops = [op for i in places if isinstance(op := kernels[i].run, Op)]
            if ops:
                program = Computation(ops, [last_readers[i] - places[0] for i in places])
                parts.append(Kernel("program_xla", program))
            else:
                parts += [kernels[i] for i in places]
        return parts[0] if len(parts) == 1 else super().chain(parts)

    def gemm(self, x: Quant, weights: IntegerWeights, epilogue: Epilogue) -> PreparedLayer:
        return XlaLayer(self._device, x, SignedWeights(weights, None, 1), epilogue, None)

    def conv(
        self, x: Quant, weights: IntegerWeights, epilogue: Epilogue, window: Window, groups: int = 1
    ) -> PreparedLayer:
        return XlaLayer(self._device, x, SignedWeights(weights, window, groups), epilogue, window)

    def float_conv(self, *arguments: Any, **named: Any) -> Kernel:
        return self._host.float_conv(*arguments, **named)

    def float_gemm(self, *arguments: Any, **named: Any) -> Kernel:
        return self._host.float_gemm(*arguments, **named)

    def recurrent(self, *arguments: Any, **named: Any) -> Kernel:
        return self._host.recurrent(*arguments, **named)

    @property
    def _host(self) -> Backend:
        """For float layers, on which the reference would take seconds."""
        return get_backend("reference" if native_problem() else "native", self.threads)

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        a_quant: Quant,
        b_quant: Quant,
        epilogue: Epilogue,
        *,
        residual: Array | None = None,
        a_params: Array | None = None,
        b_params: Array | None = None,
    ) -> Kernel:
        def compute(a: Any, b: Any, residual: Any, a_params: Any, b_params: Any) -> jax.Array:
            x, w = integer.signed(a, a_quant, a_params), integer.signed(b, b_quant, b_params)
            columns = w.codes.sum(-2, jnp.int32, keepdims=True)
            sums = integer.dot(x.codes, x.zero, w.codes, w.zero, columns)
            return integer.finish(sums, single(x.scale * w.scale), epilogue, residual)

        checked = super().matmul(a, b, out, a_quant, b_quant, epilogue, residual=residual)
        return self._kernel(checked, out, compute, a, b, residual, a_params, b_params)

    def copy(self, x: Array, out: Array) -> Kernel:
        host = super().copy(x, out)
        if x.dtype == out.dtype:
            return self._kernel(host, out, lambda x: x, x)
        if x.dtype.kind in "biu" and (out.dtype.kind in "biu" or out.dtype == np.float32):
            return self._kernel(host, out, lambda x: x.astype(out.dtype), x)
        return host  # XLA and NumPy cast floats differently out of range

    def ufunc(self, function: np.ufunc, operands: Sequence[Array], out: Array) -> Kernel:
        host = super().ufunc(function, operands, out)
        if function not in _EXACT_UFUNCS or any(x.dtype != out.dtype for x in operands):
            return host
        twin = getattr(jnp, function.__name__)
        if out.dtype == np.float32:
            return self._kernel(
                host, out, lambda *xs: narrow(single(twin(*map(widen, xs)))), *operands
            )
        return self._kernel(host, out, twin, *operands) if out.dtype.kind in "iu" else host

    def quantize(self, x: Array, out: Array, spec: Quantize) -> Kernel:
        checked = super().quantize(x, out, spec)
        return self._kernel(checked, out, lambda x: integer.quantize(widen(x), spec), x)

    def dynamic_quantize(
        self,
        x: Array,
        out: Array,
        params: Array,
        *,
        shift: Array | None = None,
        multiplier: Array | None = None,
    ) -> Kernel:
        def compute(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            spec = Quantize(Quant(), shift, multiplier)
            return integer.dynamic_quantize(integer.smooth(widen(x), spec))

        super().dynamic_quantize(x, out, params)
        return Kernel("dynamic_quantize_xla", Op(self._device, compute, (x,), (out, params)))

    def quantize_rows(
        self,
        x: Array,
        out: Array,
        steps: Array,
        spec: RowSteps,
        *,
        shift: Array | None = None,
        multiplier: Array | None = None,
    ) -> Kernel:
        def compute(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            smoothing = Quantize(Quant(), shift, multiplier)
            return integer.quantize_rows(integer.smooth(widen(x), smoothing), spec)

        super().quantize_rows(x, out, steps, spec)
        return Kernel("quantize_rows_xla", Op(self._device, compute, (x,), (out, steps)))

    def dequantize(self, x: Array, out: Array, quant: Quant) -> Kernel:
        checked = super().dequantize(x, out, quant)
        return self._kernel(checked, out, lambda x: narrow(integer.dequantize(x, quant)), x)

    def requantize(self, x: Array, out: Array, x_quant: Quant, out_quant: Quant) -> Kernel:
        def compute(x: jax.Array) -> jax.Array:
            return integer.quantize(integer.dequantize(x, x_quant), Quantize(out_quant))

        return self._kernel(super().requantize(x, out, x_quant, out_quant), out, compute, x)

    def add(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        quants = a_quant, b_quant, out_quant
        checked = super().add(a, b, out, *quants)
        return self._kernel(checked, out, lambda a, b: integer.add(a, b, *quants), a, b)

    def multiply(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        quants = a_quant, b_quant, out_quant
        checked = super().multiply(a, b, out, *quants)
        return self._kernel(checked, out, lambda a, b: integer.multiply(a, b, *quants), a, b)

    def lookup(self, x: Array, out: Array, table: Array) -> Kernel:
        checked = super().lookup(x, out, table)
        return self._kernel(checked, out, lambda x: integer.lookup(x, table), x)

    def max_pool(self, x: Array, out: Array, window: Window) -> Kernel:
        checked = super().max_pool(x, out, window)
        return self._kernel(checked, out, lambda x: integer.max_pool(x, window), x)

    def average_pool(
        self,
        x: Array,
        out: Array,
        window: Window,
        x_quant: Quant,
        out_quant: Quant,
        *,
        count_padding: bool = False,
    ) -> Kernel:
        def compute(x: jax.Array) -> jax.Array:
            return integer.average_pool(x, window, x_quant, out_quant, count_padding)

        checked = super().average_pool(x, out, window, x_quant, out_quant)
        return self._kernel(checked, out, compute, x)

    def layer_norm(
        self,
        x: Array,
        out: Array | None,
        spec: LayerNorm,
        *,
        residual: Array | None = None,
        total: Array | None = None,
        codes: Array | None = None,
    ) -> Kernel:
        def compute(x: jax.Array, residual: jax.Array | None) -> list[jax.Array | None]:
            summed = widen(x) if residual is None else single(widen(x) + widen(residual))
            normalised = floats.layer_norm(summed, spec)
            return [
                None if total is None else narrow(summed),
                None if out is None else narrow(normalised),
                None if codes is None else integer.quantize(normalised, spec.quantize),
            ]

        super().layer_norm(x, out, spec, total=total, codes=codes)
        op = Op(self._device, compute, (x, residual), (total, out, codes))
        return Kernel("layer_norm_xla", op)

    def softmax(self, x: Array, out: Array) -> Kernel:
        checked = super().softmax(x, out)
        return self._kernel(checked, out, lambda x: narrow(floats.softmax(widen(x))), x)

    def gelu(self, x: Array, out: Array, kind: Gelu, quantize: Quantize | None = None) -> Kernel:
        def compute(x: jax.Array) -> jax.Array:
            return integer.quantize(floats.gelu(widen(x), kind), quantize)

        return self._kernel(super().gelu(x, out, kind, quantize), out, compute, x)

    def sigmoid(self, x: Array, out: Array) -> Kernel:
        checked = super().sigmoid(x, out)
        return self._kernel(checked, out, lambda x: narrow(floats.sigmoid(widen(x))), x)

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        scale: float,
        *,
        mask: Array | None = None,
        quantize: Quantize | None = None,
    ) -> Kernel:
        def compute(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
            offsets = None if mask is None else widen(mask)
            real = floats.attention(widen(q), widen(k), widen(v), scale, offsets).swapaxes(1, 2)
            batch, tokens, heads, width = real.shape
            merged = integer.quantize(real.reshape(batch, tokens, heads * width), quantize)
            return merged.reshape(real.shape).swapaxes(1, 2)

        checked = super().attention(q, k, v, out, scale, quantize=quantize)
        return self._kernel(checked, out, compute, q, k, v, mask)

    def _kernel(
        self, checked: Kernel, out: Array, compute: Callable[..., jax.Array], *inputs: Array | None
    ) -> Kernel:
        name = checked.name.removesuffix("_reference").removeprefix("numpy ")
        op = Op(
            self._device, lambda *xs: [jnp.broadcast_to(compute(*xs), out.shape)], inputs, (out,)
        )
        return Kernel(f"{name}_xla", op)
