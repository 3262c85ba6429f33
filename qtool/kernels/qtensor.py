"""A quantized array, and arithmetic on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qtool.errors import QtoolError
from qtool.kernels import checks
from qtool.kernels.backend import Backend
from qtool.kernels.reference import integer
from qtool.kernels.registry import get_backend
from qtool.kernels.specs import Array, IntegerWeights, Quant, Quantize, ToInt32, Window

BYTES = (np.uint8, np.int8)


@dataclass(frozen=True, eq=False, init=False)
class QTensor:
    """uint8, int8 or int32 `values` that stand for `(values - zero_point) * scale`.

    The scale and the zero point are scalars, or vectors along `axis`. Images are channels-first,
    as in ONNX. Operations run on the default backend, or on the one that `backend` names.
    """

    values: Array
    scale: Array
    zero_point: Array
    axis: int | None
    backend: str | None

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
        backend: str | None = None,
    ) -> None:
        values, scale, zero = (
            np.asarray(values),
            np.asarray(scale, np.float32),
            np.array(zero_point),
        )
        if values.dtype not in (*BYTES, np.int32):
            raise QtoolError(
                f"A QTensor holds uint8, int8 or int32, not {values.dtype}; "
                "QTensor.quantize makes one from real numbers."
            )
        axis = _axis(axis, values.ndim)
        shape = () if axis is None else (values.shape[axis],)
        if not {scale.shape, zero.shape} <= {(), shape}:
            raise QtoolError(
                f"A scale of shape {scale.shape} and a zero point of shape {zero.shape} "
                f"do not fit axis {axis} of shape {values.shape}."
            )
        if not np.all(np.isfinite(scale) & (scale > 0)):
            raise QtoolError("A scale must be positive and finite.")
        low, high = Quant(dtype=values.dtype).limits
        if not np.all((zero >= low) & (zero <= high) & (zero == np.rint(zero))):
            raise QtoolError(f"A {values.dtype} zero point is an integer from {low} to {high}.")
        scale, zero = np.full(shape, scale), np.full(shape, zero, values.dtype)
        vars(self).update(values=values, scale=scale, zero_point=zero, axis=axis, backend=backend)

    @classmethod
    def from_range(
        cls,
        values: ArrayLike,
        low: ArrayLike,
        high: ArrayLike,
        *,
        symmetric: bool = False,
        axis: int | None = None,
        backend: str | None = None,
    ) -> "QTensor":
        """Codes whose type spans `low` to `high`, widened so that zero is exact.

        A symmetric range uses ±127 around the middle of an 8-bit type.
        """
        values = np.asarray(values)
        checks.expect_type("values", values, *BYTES, np.int32)
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        if not np.all(np.isfinite(low) & np.isfinite(high) & (low <= high)):
            raise QtoolError("A range needs finite ends, the lower one first.")
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        first, last = Quant(dtype=values.dtype).limits
        middle = (first + last + 1) // 2
        step = (
            np.maximum(-low, high) / (last - middle) if symmetric else (high - low) / (last - first)
        )
        step = np.where(step >= np.finfo(np.float32).tiny, step, 1)
        zero = middle if symmetric else np.clip(np.rint(first - low / step), first, last)
        return cls(values, step, zero, axis, backend)

    @classmethod
    def quantize(
        cls,
        x: ArrayLike,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        symmetric: bool = False,
        axis: int | None = None,
        backend: str | None = None,
    ) -> "QTensor":
        """Quantize `x` over a range, by default its own, to uint8, or to int8 if symmetric."""
        x = np.asarray(x, np.float32)
        if np.isnan(x).any():
            raise QtoolError("NaN cannot be quantized.")
        axis = _axis(axis, x.ndim)
        others = tuple(other for other in range(x.ndim) if other != axis)
        low = x.min(others, initial=0) if low is None else low
        high = x.max(others, initial=0) if high is None else high
        codes = np.empty(x.shape, dtype or (np.int8 if symmetric else np.uint8))
        out = cls.from_range(codes, low, high, symmetric=symmetric, axis=axis, backend=backend)
        quant = replace(out._quant, low=out._quant.limits[0] + symmetric)
        kernels = get_backend("reference" if codes.dtype == np.int32 else backend)
        kernels.quantize(out._last(x), out._last(codes), Quantize(quant))()
        return out

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.values.dtype

    def range(self, *, symmetric: bool = False) -> tuple[Array, Array]:
        """The reals at the ends of the type. `symmetric` leaves out the lowest code."""
        first, last = self._quant.limits
        zero = self.zero_point.astype(np.float64)
        return (first + symmetric - zero) * self.scale, (last - zero) * self.scale

    def dequantize(self) -> Array:
        out = np.empty(self.shape, np.float32)
        self._kernels.dequantize(self._last(self.values), self._last(out), self._quant)()
        return out

    def requantize(
        self, scale: float, zero_point: int = 0, dtype: DTypeLike = np.uint8
    ) -> "QTensor":
        """The nearest 8-bit codes under another scale and zero point."""
        out = self._empty(self.shape, scale, zero_point, dtype)
        x, codes = self._last(self.values), self._last(out.values)
        self._kernels.requantize(x, codes, self._quant, out._quant)()
        return out

    def matmul(self, other: "QTensor") -> "QTensor":
        """The exact int32 product. `other` may have parameters per column."""
        self._require_bytes("The left side of a product")
        other._require_bytes("The right side of a product", other.values.ndim - 1)
        sums = np.empty(checks.matmul_shape(self.values, other.values), np.int32)
        quants = self._quant, other._quant
        self._kernels.matmul(self.values, other.values, sums, *quants, ToInt32())()
        axis = None if other.axis is None else -1
        return QTensor(sums, self.scale * other.scale, 0, axis, self.backend)

    __matmul__ = matmul

    def conv(
        self,
        weights: "QTensor",
        bias: ArrayLike | None = None,
        *,
        strides: Sequence[int] = (),
        pads: Sequence[int] = (),
        dilations: Sequence[int] = (),
        groups: int = 1,
    ) -> "QTensor":
        """The exact int32 convolution, depthwise if `groups` is the number of channels.

        `weights` may have parameters per output channel. `bias` is int32, in the result's steps.
        """
        self._require_bytes("The input of a convolution")
        weights._require_bytes("The weights of a convolution", 0)
        steps = np.asarray(0 if bias is None else bias)
        if steps.dtype.kind not in "iu" or np.any(steps != steps.astype(np.int32)):
            raise QtoolError("A bias must be int32, in steps of the product of the two scales.")
        window = Window(weights.shape[2:], tuple(strides), tuple(dilations), tuple(pads))
        constant = IntegerWeights(weights.values, weights.scale, weights.zero_point, steps)
        layer = self._kernels.conv(self._quant, constant, ToInt32(), window, groups)
        spatial = window.output_shape(self.shape[2:])
        sums = np.empty((self.shape[0], weights.shape[0], *spatial), np.int32)
        layer.bind(_channels_last(self.values), _channels_last(sums))()
        axis = None if weights.axis is None else 1
        return QTensor(sums, self.scale * weights.scale, 0, axis, self.backend)

    def add(
        self, other: "QTensor", scale: float, zero_point: int = 0, dtype: DTypeLike = np.uint8
    ) -> "QTensor":
        """The broadcast sum, in the given quantization."""
        out = self._empty(self._broadcast(other), scale, zero_point, dtype)
        quants = self._quant, other._quant, out._quant
        self._kernels.add(self.values, other.values, out.values, *quants)()
        return out

    def multiply(
        self, other: "QTensor", scale: float, zero_point: int = 0, dtype: DTypeLike = np.uint8
    ) -> "QTensor":
        """The broadcast product, in the given quantization."""
        out = self._empty(self._broadcast(other), scale, zero_point, dtype)
        quants = self._quant, other._quant, out._quant
        self._kernels.multiply(self.values, other.values, out.values, *quants)()
        return out

    def max_pool(
        self, kernel: Sequence[int], *, strides: Sequence[int] = (), pads: Sequence[int] = ()
    ) -> "QTensor":
        window = Window(tuple(kernel), tuple(strides), (), tuple(pads))
        out = self._pooled(window)
        self._kernels.max_pool(_channels_last(self.values), _channels_last(out.values), window)()
        return out

    def average_pool(
        self,
        kernel: Sequence[int] | None = None,
        *,
        strides: Sequence[int] = (),
        pads: Sequence[int] = (),
        count_padding: bool = False,
    ) -> "QTensor":
        """The mean of each window, or with no `kernel` of each whole channel."""
        window = Window(tuple(kernel or self.shape[2:]), tuple(strides), (), tuple(pads))
        out = self._pooled(window)
        x, codes, quant = _channels_last(self.values), _channels_last(out.values), self._quant
        self._kernels.average_pool(x, codes, window, quant, quant, count_padding=count_padding)()
        return out

    def lookup(
        self,
        function: Callable[[Array], ArrayLike],
        scale: float,
        zero_point: int = 0,
        dtype: DTypeLike = np.uint8,
    ) -> "QTensor":
        """An element-wise function of the reals, through a table of its 256 results."""
        self._require_bytes("The input of a lookup")
        out = self._empty(self.shape, scale, zero_point, dtype)
        reals = integer.dequantize(np.arange(256, dtype=np.uint8).view(self.dtype), self._quant)
        table = integer.quantize(np.asarray(function(reals), np.float32), Quantize(out._quant))
        self._kernels.lookup(self.values, out.values, table)()
        return out

    @property
    def _kernels(self) -> Backend:
        return get_backend(self.backend)

    @property
    def _quant(self) -> Quant:
        return Quant(self.scale, self.zero_point, self.dtype)

    def _last(self, array: Array) -> Array:
        return array if self.axis is None else np.moveaxis(array, self.axis, -1)

    def _empty(
        self, shape: tuple[int, ...], scale: ArrayLike, zero_point: ArrayLike, dtype: DTypeLike
    ) -> "QTensor":
        out = QTensor(np.empty(shape, dtype), scale, zero_point, None, self.backend)
        out._require_bytes("The result")
        return out

    def _pooled(self, window: Window) -> "QTensor":
        self._require_bytes("The input of pooling")
        shape = (*self.shape[:2], *window.output_shape(self.shape[2:]))
        return self._empty(shape, self.scale, self.zero_point, self.dtype)

    def _broadcast(self, other: "QTensor") -> tuple[int, ...]:
        for side in (self, other):
            side._require_bytes("An element-wise operand")
        try:
            return np.broadcast_shapes(self.shape, other.shape)
        except ValueError:
            raise QtoolError(f"Shapes {self.shape} and {other.shape} do not broadcast.") from None

    def _require_bytes(self, role: str, axis: int | None = None) -> None:
        if self.dtype not in BYTES or self.axis not in (None, axis):
            per = "tensor" if axis is None else f"tensor or along axis {axis}"
            raise QtoolError(f"{role} must be uint8 or int8, quantized per {per}; requantize it.")


def _axis(axis: int | None, rank: int) -> int | None:
    if axis is not None and not -rank <= axis < rank:
        raise QtoolError(f"An array of rank {rank} has no axis {axis}.")
    return None if axis is None else axis % rank


def _channels_last(image: Array) -> Array:
    return np.moveaxis(image, 1, -1)
