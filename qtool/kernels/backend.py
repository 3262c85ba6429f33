"""The reference backend, whose methods are the interface that every other backend inherits.

A method binds an operation to arrays that the caller owns and returns a `Kernel`; calling that
computes on whatever the arrays hold then. Layers with weights are prepared once and bound once
per shape. Channels are the last axis. Any strides are accepted; they cost a copy unless the last
axis is dense and the others fold into evenly spaced rows. Outputs must not overlap inputs, except
that an element-wise output may be exactly its input or residual. One kernel must not be called
from two threads at once; different kernels of one layer or backend may.
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

import numpy as np

from qtool.kernels import checks
from qtool.kernels.cache import FloatWeights, KeyValueCache
from qtool.kernels.formulas import Formula
from qtool.kernels.prepared import BlockLayer, Kernel, LayerCall, PreparedLayer, run_all
from qtool.kernels.reference import blocks, floats, formulas, integer
from qtool.kernels.reference.recurrent import run_cells
from qtool.kernels.specs import (
    BlockWeights,
    Epilogue,
    Gelu,
    IntegerWeights,
    LayerNorm,
    Quant,
    Quantize,
    RowSteps,
    ToFloat,
    Window,
)
from qtool.signature import Array


def _kernel(name: str, out: Array, compute: Callable[[], Array]) -> Kernel:
    def run() -> None:
        with np.errstate(all="ignore"):  # infinities and NaN have defined results
            np.copyto(out, compute(), casting="no")

    return Kernel(f"{name}_reference", run)


class ReferenceLayer(PreparedLayer):
    def __init__(
        self,
        x: Quant,
        weights: IntegerWeights,
        epilogue: Epilogue,
        window: Window | None,
        groups: int,
    ) -> None:
        super().__init__(x, checks.check_weights(weights, window, groups), epilogue, window)
        self._groups, columns = groups, self._channels[1]
        self._values = weights.values.copy()
        self._scale = checks.vector("weight scale", weights.scale, columns)
        self._zero = checks.vector("weight zero point", weights.zero_point, columns, np.int32)
        bias = 0 if weights.bias is None else weights.bias
        self._bias = checks.vector("bias", bias, columns, np.int32)

    def _bind(self, call: LayerCall) -> Kernel:
        x, out, residual, params, row_steps, window, last = call

        def compute() -> Array:
            quant = integer.with_params(self._input, params)
            sums = self._accumulate(integer.centre(x, quant.zero_point), window) + self._bias
            step = integer.f32(quant.scale) * self._scale
            return integer.finish(sums, step, last, residual, row_steps)

        return _kernel("conv" if window else "gemm", out, compute)

    def _accumulate(self, x: Array, window: Window | None) -> Array:
        if window is None:
            return integer.dot(x, integer.centre(self._values, self._zero))
        zero = self._zero.reshape(-1, *[1] * (self._values.ndim - 1))
        return integer.convolve(x, integer.centre(self._values, zero), window, self._groups)


class ReferenceBlockLayer(BlockLayer):
    def __init__(self, weights: BlockWeights) -> None:
        super().__init__(weights)
        self._weights = deepcopy(weights)

    def _bind(
        self, x: Array, out: Array, multiplier: Array, residual: Array | None, epilogue: ToFloat
    ) -> Kernel:
        vector = checks.vector("multiplier", multiplier, self.depth)

        def compute() -> Array:
            real = blocks.product((x * vector).reshape(-1, self.depth), self._weights)
            return integer.finish_real(real.reshape(out.shape), epilogue, residual)

        return _kernel("block_gemm", out, compute)

    def _codes(self, columns: Array) -> Array:
        return blocks.column_codes(self._weights, columns)


class Backend:
    """Binds the NumPy definitions. A subclass replaces kernels with others of the same bits."""

    name = "reference"
    isa = "numpy"
    threads = 1
    compiles = False
    """Whether binding is too slow to repeat on each run."""

    def chain(self, kernels: Sequence[Kernel], last_readers: Sequence[int] = ()) -> Kernel:
        """One kernel that runs these in order.

        `last_readers` gives, for each, the position of the last kernel that reads its outputs, or
        `len(kernels)` if the caller does. What the caller does not read may then stay unwritten.
        """
        return Kernel("chain", partial(run_all, [kernel.run for kernel in kernels]))

    def first_rows(self, kernel: Kernel, used: Array, rows: int) -> Kernel | None:
        """The kernel for only the first `used[0]` of its `rows`, or None if there is no such one.

        `used` is int64, and is read on each call. `rows` is the first axis longer than 1 of the
        kernel's arrays. In `attention` it is the number of queries and of keys.
        """
        return None

    def copy(self, x: Array, out: Array) -> Kernel:
        """Broadcast and cast as NumPy does."""
        return Kernel("numpy copy", partial(np.copyto, out, x, "unsafe"))

    def ufunc(self, function: np.ufunc, operands: Sequence[Array], out: Array) -> Kernel:
        """One of NumPy's element-wise functions, with NumPy's results."""
        return Kernel(f"numpy {function.__name__}", partial(function, *operands, out=out))

    def gemm(self, x: Quant, weights: IntegerWeights, epilogue: Epilogue) -> PreparedLayer:
        """Prepare `(x - zero point) @ (weights - zero point)`."""
        return ReferenceLayer(x, weights, epilogue, None, 1)

    def conv(
        self, x: Quant, weights: IntegerWeights, epilogue: Epilogue, window: Window, groups: int = 1
    ) -> PreparedLayer:
        """Prepare a convolution, depthwise ones included. Padding stands for real zero."""
        return ReferenceLayer(x, weights, epilogue, window, groups)

    def block_gemm(self, weights: BlockWeights) -> BlockLayer:
        """Prepare `x @ weights` for a float `x`, which is rounded to int8 in the same blocks."""
        return ReferenceBlockLayer(weights)

    def float_gemm(self, x: Array, out: Array, weights: FloatWeights) -> Kernel:
        """`x @ weights` in float32, from [..., K] to [..., N]."""
        shape = checks.layer_shape(x, weights.depth, weights.columns, None)
        checks.expect("output", out, shape, np.float32)

        def compute() -> Array:
            return floats.product(x.reshape(-1, weights.depth), weights.matrix()).reshape(shape)

        return _kernel("float_gemm", out, compute)

    def recurrent(
        self,
        x: Array,
        out: Array,
        weights: FloatWeights,
        bias: Array,
        first_state: Array,
        first_cell: Array | None = None,
        cell: Array | None = None,
    ) -> Kernel:
        """One direction of an LSTM or, without cells, of a GRU that resets after its product.

        `x` is [steps, batch, gates * width]: the inputs' part of each gate, in ONNX's order.
        `weights` and `bias` give the state's part. `out` gets each state, and `cell` the last cell.
        """
        shape = (*out.shape[1:2], weights.depth)
        checks.expect("output", out, (*x.shape[:1], *shape), np.float32)
        checks.expect("input", x, (*out.shape[:2], weights.columns), np.float32)
        for state in (first_state, first_cell, cell):
            if state is not None:
                checks.expect("state", state, shape, np.float32)

        def run() -> None:
            last = run_cells(x, out, weights.matrix(), bias, first_state, first_cell)
            if cell is not None:
                cell[...] = last

        return Kernel("recurrent_reference", run)

    def pointwise(
        self, formula: Formula, operands: Sequence[Array], outs: Sequence[Array]
    ) -> Kernel:
        """The operands broadcast to the shape of the results. No result may overlap an operand."""
        formula.check(operands, outs)
        return Kernel("pointwise_reference", partial(formulas.evaluate, formula, operands, outs))

    def float_conv(
        self,
        formula: Formula,
        operands: Sequence[Array],
        outs: Sequence[Array],
        x: Array,
        weights: FloatWeights,
        window: Window,
        *,
        depthwise: bool = False,
    ) -> Kernel:
        """`pointwise`, with a float32 convolution of `x` put before the other operands.

        The weights' rows are (tap, channel), or taps for a depthwise one over one or two axes.
        """
        formula.check([None, *operands], outs)
        channels = weights.columns if depthwise else weights.depth // math.prod(window.kernel)
        checks.expect_type("input", x, np.float32)
        checks.expect("output", outs[0], checks.layer_shape(x, channels, weights.columns, window))
        convolve = formulas.convolve_depthwise if depthwise else formulas.convolve
        return Kernel(
            f"float_{'depthwise' if depthwise else 'conv'}_reference",
            lambda: formulas.evaluate(
                formula, [convolve(x, weights.matrix(), window), *operands], outs
            ),
        )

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
        """[..., M, K] @ [..., K, N] of two activations; the leading axes broadcast."""
        checks.check_output(out, checks.matmul_shape(a, b), epilogue, residual)

        def compute() -> Array:
            qa, qb = integer.with_params(a_quant, a_params), integer.with_params(b_quant, b_params)
            sums = integer.dot(integer.centre(a, qa.zero_point), integer.centre(b, qb.zero_point))
            step = integer.f32(qa.scale) * integer.f32(qb.scale)
            return integer.finish(sums, step, epilogue, residual)

        return _kernel("matmul", out, compute)

    def quantize(self, x: Array, out: Array, spec: Quantize) -> Kernel:
        """float32 to codes. For NCHW to NHWC, pass `x` as a transposed view: it costs no copy."""
        checks.expect("output", out, x.shape, spec.output.dtype)
        return _kernel("quantize", out, lambda: integer.quantize(x, spec))

    def dynamic_quantize(
        self,
        x: Array,
        out: Array,
        params: Array,
        *,
        shift: Array | None = None,
        multiplier: Array | None = None,
    ) -> Kernel:
        """DynamicQuantizeLinear of `(x + shift) * multiplier` to uint8.

        Writes the scale and the zero point to `params`, float32 [2].
        """
        checks.expect("output", out, x.shape, np.uint8)

        def compute() -> Array:
            smoothed = integer.smooth(x, shift, multiplier)
            quant = integer.dynamic_quant(smoothed)
            params[:] = quant.scale, quant.zero_point
            return integer.quantize(smoothed, Quantize(quant))

        return _kernel("dynamic_quantize", out, compute)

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
        """Each row of `(x + shift) * multiplier` to uint8, and its step to `steps`, [..., 1]."""
        checks.expect("output", out, x.shape, np.uint8)
        checks.check_row_steps(steps, out)

        def compute() -> Array:
            smoothed = integer.smooth(x, shift, multiplier)
            steps[...] = integer.row_steps(smoothed, spec)
            return integer.to_codes(smoothed / steps, Quant(zero_point=spec.zero_point))

        return _kernel("quantize_rows", out, compute)

    def dequantize(self, x: Array, out: Array, quant: Quant) -> Kernel:
        """uint8, int8 or int32 codes to float32."""
        checks.expect("output", out, x.shape, np.float32)
        return _kernel("dequantize", out, lambda: integer.dequantize(x, quant))

    def requantize(self, x: Array, out: Array, x_quant: Quant, out_quant: Quant) -> Kernel:
        """The bits of `dequantize` followed by `quantize`."""
        checks.expect("output", out, x.shape, out_quant.dtype)
        spec = Quantize(out_quant)
        return _kernel(
            "requantize", out, lambda: integer.quantize(integer.dequantize(x, x_quant), spec)
        )

    def add(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        """`rint((a - za) * (sa / s) + (b - zb) * (sb / s))`; the inputs broadcast to `out`."""
        a, b = (checks.broadcast("input", side, out.shape) for side in (a, b))
        return _kernel("add", out, lambda: integer.add(a, b, a_quant, b_quant, out_quant))

    def multiply(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        """`rint((a - za) * (b - zb) * (sa * sb / s))`; the inputs broadcast to `out`."""
        a, b = (checks.broadcast("input", side, out.shape) for side in (a, b))
        return _kernel("multiply", out, lambda: integer.multiply(a, b, a_quant, b_quant, out_quant))

    def lookup(self, x: Array, out: Array, table: Array) -> Kernel:
        """`table[x.view(uint8)]`: 256 entries of `out`'s type, so int8 -1 reads entry 255."""
        checks.expect("table", table, (256,), np.uint8, np.int8)
        checks.expect("output", out, x.shape, table.dtype)
        return _kernel("lookup", out, lambda: integer.lookup(x, table))

    def max_pool(self, x: Array, out: Array, window: Window) -> Kernel:
        """The largest code in each window of [batch, *spatial, C]."""
        shape = checks.layer_shape(x, x.shape[-1], x.shape[-1], window)
        checks.expect("output", out, shape, x.dtype)
        return _kernel("max_pool", out, lambda: integer.max_pool(x, window))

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
        """`rint(sum(x - zx) * (sx / (s * count)))`. Global pooling is a window of the image."""
        shape = checks.layer_shape(x, x.shape[-1], x.shape[-1], window)
        checks.expect("output", out, shape, out_quant.dtype)
        return _kernel(
            "average_pool",
            out,
            lambda: integer.average_pool(x, window, x_quant, out_quant, count_padding),
        )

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
        """Normalise `x + residual`. That sum goes to `total`, and `spec.quantize` to `codes`."""
        checks.check_layer_norm(x, out, spec, total, codes)

        def run() -> None:
            with np.errstate(all="ignore"):
                summed = x if residual is None else x + residual
                normalised = floats.layer_norm(summed, spec)
                if total is not None:
                    total[...] = summed
                if out is not None:
                    out[...] = normalised
                if codes is not None and spec.quantize is not None:
                    codes[...] = integer.quantize(normalised, spec.quantize)

        return Kernel("layer_norm_reference", run)

    def softmax(self, x: Array, out: Array) -> Kernel:
        """Softmax over the last axis."""
        checks.expect("output", out, x.shape, np.float32)
        return _kernel("softmax", out, lambda: floats.softmax(x))

    def gelu(self, x: Array, out: Array, kind: Gelu, quantize: Quantize | None = None) -> Kernel:
        """GELU of float32, to float32 or to codes."""
        checks.expect("output", out, x.shape, checks.real_type(quantize))

        def compute() -> Array:
            real = floats.gelu(x, kind).reshape(x.shape)
            return real if quantize is None else integer.quantize(real, quantize)

        return _kernel("gelu", out, compute)

    def sigmoid(self, x: Array, out: Array) -> Kernel:
        """The logistic function of float32."""
        checks.expect("output", out, x.shape, np.float32)
        return _kernel("sigmoid", out, lambda: floats.sigmoid(np.atleast_1d(x)).reshape(x.shape))

    def embedding(
        self, indices: Array, out: Array, table: Array, scale: Array, zero_point: int | Array = 0
    ) -> Kernel:
        """Dequantized rows of an 8-bit [rows, width] table, which is not copied.

        `scale` and `zero_point` are scalars or per row. Indices are int32 or int64 and may count
        from the end; the call raises `QtoolError` on one that is out of range.
        """
        rows = len(table)
        checks.expect("output", out, (*indices.shape, table.shape[-1]), np.float32)
        scales = checks.vector("scale", scale, rows)[:, None]
        zeros = checks.vector("zero point", zero_point, rows, np.int32)[:, None]

        def compute() -> Array:
            outside = indices[(indices < -rows) | (indices >= rows)]
            if outside.size:
                raise checks.bad_index(int(outside[0]), rows)
            return integer.dequantize(table[indices], Quant(scales[indices], zeros[indices]))

        return _kernel("embedding", out, compute)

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
        """`softmax(q @ k.T * scale + mask) @ v` in float32.

        All four are [batch, heads, tokens, width] views, and `mask` broadcasts to [batch, heads,
        queries, keys]. A query whose keys are all masked by -inf gives zeros. With `quantize`,
        `out` holds codes and the vectors of `quantize` have heads * width entries.
        """
        checks.check_attention(q, k, v, out, quantize)

        def compute() -> Array:
            real = floats.attention(q, k, v, scale, mask)
            if quantize is None:
                return real
            batch, heads, tokens, width = real.shape
            merged = real.swapaxes(1, 2).reshape(batch, tokens, heads * width)
            codes = integer.quantize(merged, quantize)
            return codes.reshape(batch, tokens, heads, width).swapaxes(1, 2)

        return _kernel("attention", out, compute)

    def fill_cache(
        self, k: Array, v: Array, cache: KeyValueCache, copies: Sequence[Array] = ()
    ) -> Kernel:
        """Start a cache with these [heads, tokens, width], and write both to any `copies` too."""

        def run() -> None:
            cache.write(0, k, v)
            for copy, x in zip(copies, (k, v), strict=False):
                np.copyto(copy, x)

        return Kernel("fill_cache_reference", run)

    def cached_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        cache: KeyValueCache,
        span: Array,
        scale: float,
        window: int = 0,
    ) -> Kernel:
        """Add `k` and `v` to the cache, and attend causally, with the arithmetic of `attention`.

        All four are [tokens, heads, width]; neighbouring heads of `q` share one of `k` and `v`.
        `span` is read on each call: the number of tokens in the cache, and of rows in use here.
        Nothing is done unless they fit. A query sees at most `window` keys, unless that is 0.
        """
        checks.check_cached_attention(q, k, v, out, cache, span)

        def run() -> None:
            past, count = span.tolist()
            if past < 0 or not 0 < count <= min(len(q), cache.capacity - past):
                return
            cache.write(past, k[:count].swapaxes(0, 1), v[:count].swapaxes(0, 1))
            (keys, values), group = cache.read(0, past + count), q.shape[1] // cache.heads
            with np.errstate(all="ignore"):
                for head in range(q.shape[1]):
                    own = q[:count, head], keys[head // group], values[head // group]
                    out[:count, head] = floats.causal_attention(*own, scale, window)

        return Kernel("cached_attention_reference", run)


def create(threads: int | None, device: str | None) -> Backend:
    return Backend()
