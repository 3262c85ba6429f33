"""The interface that every backend implements.

A method binds an operation to arrays that the caller owns and returns a `Kernel`; calling that
computes on whatever the arrays hold then. Layers with weights are prepared once and bound once
per shape. Channels are the last axis. Any strides are accepted; they cost a copy unless the last
axis is dense and the others fold into evenly spaced rows. Outputs must not overlap inputs, except
that an element-wise output may be exactly its input or residual. One kernel must not be called
from two threads at once; different kernels of one layer or backend may.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qtool.kernels import checks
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
from qtool.signature import Array


@dataclass(frozen=True)
class Kernel:
    """An operation bound to its arrays. In a hot loop, call `run` itself."""

    name: str
    run: Callable[[], object]

    def __call__(self) -> None:
        self.run()


class Layer(ABC):
    """A GEMM or a convolution whose weights are packed."""

    def __init__(
        self, x: Quant, channels: tuple[int, int], epilogue: Epilogue, window: Window | None
    ) -> None:
        """`channels` are the input's and the output's."""
        self._input, self._channels, self._epilogue, self._window = x, channels, epilogue, window

    def bind(
        self,
        x: Array,
        out: Array,
        *,
        residual: Array | None = None,
        params: Array | None = None,
        row_steps: Array | None = None,
        pads: tuple[int, ...] | None = None,
        epilogue: Epilogue | None = None,
    ) -> Kernel:
        """A GEMM maps [..., K] to [..., N], a convolution [batch, *spatial, C] to [batch, ..., N].

        `residual` has the shape of `out`. `params` is the float32 pair (scale, zero point) that
        `dynamic_quantize` writes: it is read on every call and replaces the prepared input's.
        `row_steps` is what `quantize_rows` writes, for a float epilogue.
        `pads` and `epilogue` replace the prepared ones, where they depend on the shape.
        """
        last = epilogue or self._epilogue
        window = replace(self._window, pads=pads) if self._window and pads else self._window
        checks.expect_type("input", x, self._input.dtype)
        checks.check_output(out, checks.layer_shape(x, *self._channels, window), last, residual)
        if row_steps is not None:
            checks.check_row_steps(row_steps, out, last)
        return self._bind(x, out, residual, params, row_steps, window, last)

    @abstractmethod
    def _bind(
        self,
        x: Array,
        out: Array,
        residual: Array | None,
        params: Array | None,
        row_steps: Array | None,
        window: Window | None,
        last: Epilogue,
    ) -> Kernel:
        """With arguments that are checked."""


class Backend(ABC):
    """One implementation of every kernel. All of them give the reference's bits."""

    name: str
    isa: str
    threads: int
    compiles = False
    """Whether binding is too slow to repeat on each run."""

    def chain(self, kernels: Sequence[Kernel], last_readers: Sequence[int] = ()) -> Kernel:
        """One kernel that runs these in order.

        `last_readers` gives, for each, the position of the last kernel that reads its outputs, or
        `len(kernels)` if the caller does. What the caller does not read may then stay unwritten.
        """
        steps = [kernel.run for kernel in kernels]

        def run() -> None:
            for step in steps:
                step()

        return Kernel("chain", run)

    def copy(self, x: Array, out: Array) -> Kernel:
        """Broadcast and cast as NumPy does."""
        return Kernel("numpy copy", partial(np.copyto, out, x, "unsafe"))

    def ufunc(self, function: np.ufunc, operands: Sequence[Array], out: Array) -> Kernel:
        """One of NumPy's element-wise functions, with NumPy's results."""
        return Kernel(f"numpy {function.__name__}", partial(function, *operands, out=out))

    @abstractmethod
    def gemm(self, x: Quant, weights: IntegerWeights, epilogue: Epilogue) -> Layer:
        """Prepare `(x - zero point) @ (weights - zero point)`."""

    @abstractmethod
    def conv(
        self, x: Quant, weights: IntegerWeights, epilogue: Epilogue, window: Window, groups: int = 1
    ) -> Layer:
        """Prepare a convolution, depthwise ones included. Padding stands for real zero."""

    @abstractmethod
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

    @abstractmethod
    def quantize(self, x: Array, out: Array, spec: Quantize) -> Kernel:
        """float32 to codes. For NCHW to NHWC, pass `x` as a transposed view: it costs no copy."""

    @abstractmethod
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

    @abstractmethod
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

    @abstractmethod
    def dequantize(self, x: Array, out: Array, quant: Quant) -> Kernel:
        """uint8, int8 or int32 codes to float32."""

    @abstractmethod
    def requantize(self, x: Array, out: Array, x_quant: Quant, out_quant: Quant) -> Kernel:
        """The bits of `dequantize` followed by `quantize`."""

    @abstractmethod
    def add(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        """`rint((a - za) * (sa / s) + (b - zb) * (sb / s))`; the inputs broadcast to `out`."""

    @abstractmethod
    def multiply(
        self, a: Array, b: Array, out: Array, a_quant: Quant, b_quant: Quant, out_quant: Quant
    ) -> Kernel:
        """`rint((a - za) * (b - zb) * (sa * sb / s))`; the inputs broadcast to `out`."""

    @abstractmethod
    def lookup(self, x: Array, out: Array, table: Array) -> Kernel:
        """`table[x.view(uint8)]`: 256 entries of `out`'s type, so int8 -1 reads entry 255."""

    @abstractmethod
    def max_pool(self, x: Array, out: Array, window: Window) -> Kernel:
        """The largest code in each window of [batch, *spatial, C]."""

    @abstractmethod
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

    @abstractmethod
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

    @abstractmethod
    def softmax(self, x: Array, out: Array) -> Kernel:
        """Softmax over the last axis."""

    @abstractmethod
    def gelu(self, x: Array, out: Array, kind: Gelu, quantize: Quantize | None = None) -> Kernel:
        """GELU of float32, to float32 or to codes."""

    @abstractmethod
    def sigmoid(self, x: Array, out: Array) -> Kernel:
        """The logistic function of float32."""

    @abstractmethod
    def embedding(
        self, indices: Array, out: Array, table: Array, scale: Array, zero_point: int | Array = 0
    ) -> Kernel:
        """Dequantized rows of an 8-bit [rows, width] table, which is not copied.

        `scale` and `zero_point` are scalars or per row. Indices are int32 or int64 and may count
        from the end; the call raises `QtoolError` on one that is out of range.
        """

    @abstractmethod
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
