"""Plain descriptions of what a kernel computes. All arithmetic in them is float32."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qtool.errors import QtoolError

Array: TypeAlias = NDArray[Any]
Gelu: TypeAlias = Literal["erf", "tanh"]

BLOCK_SIZES = range(16, 257, 16)


@dataclass(frozen=True, eq=False)
class Quant:
    """How codes stand for reals: `real = (code - zero_point) * scale`.

    Vectors run along the last axis. Only quantize, dequantize, requantize and the right side of
    matmul take them. `low` and `high` narrow the codes that a kernel writes: a fused Relu or Clip.
    """

    scale: float | Array = 1.0
    zero_point: int | Array = 0
    dtype: DTypeLike = np.uint8
    low: int | None = None
    high: int | None = None

    @property
    def limits(self) -> tuple[int, int]:
        """The smallest and the largest code that may be written."""
        whole = np.iinfo(np.dtype(self.dtype).name)
        low = whole.min if self.low is None else min(max(self.low, whole.min), whole.max)
        high = whole.max if self.high is None else min(max(self.high, whole.min), whole.max)
        return int(min(low, high)), int(high)


@dataclass(frozen=True, eq=False)
class Quantize:
    """`code = clamp(rint((x + shift) * multiplier / scale) + zero_point)`; NaN gives the lowest.

    `shift` and `multiplier` are scalars or vectors along the last axis.
    """

    output: Quant
    shift: Array | None = None
    multiplier: Array | None = None


@dataclass(frozen=True)
class RowSteps:
    """A row's step is `max(minimum * per_low, maximum * per_high, least)`; NaN is passed over.

    Its uint8 codes are `clamp(rint(x / step) + zero_point)`. Only `per_low` is negative.
    """

    zero_point: int
    per_low: float
    per_high: float
    least: float


@dataclass(frozen=True, eq=False)
class IntegerWeights:
    """Constant int8 or uint8 weights, with any strides.

    `values` is [K, N] for a GEMM, and [N, channels / groups, *kernel] for a convolution.
    `scale` and `zero_point` are scalars or have N entries. `bias` is int32 [N].
    """

    values: Array
    scale: float | Array = 1.0
    zero_point: int | Array = 0
    bias: Array | None = None


@dataclass(frozen=True, eq=False)
class BlockWeights:
    """Constant [K, N] weights with a scale for every `block_size` rows of each column.

    `values` is uint8, or int8 for signed codes, with any strides. Only a byte's low `bits` are
    read, unless it is `paired`: then it holds two rows, the earlier in its low half.
    `scale` is [ceil(K / block_size), N]. `zero_point` is a scalar or has that shape too.
    """

    values: Array
    scale: Array
    zero_point: int | Array
    bits: int
    block_size: int
    depth: int
    """K, which need not be a whole number of blocks."""
    paired: bool = False


@dataclass(frozen=True, eq=False)
class Residual:
    """A quantized Add of a second tensor of codes, with the bits of `Backend.add`."""

    input: Quant
    output: Quant


@dataclass(frozen=True, eq=False)
class ToInt32:
    """Epilogue: the accumulator plus the int32 bias, wrapping."""


@dataclass(frozen=True, eq=False)
class ToCodes:
    """Epilogue: `clamp(rint(float(acc + bias) * (x_scale * w_scale / scale)) + zero_point)`.

    Then the residual, then the table, as in `Backend.lookup`.
    """

    output: Quant
    residual: Residual | None = None
    table: Array | None = None


@dataclass(frozen=True, eq=False)
class ToFloat:
    """Epilogue: `float(acc + int32 bias) * (x_scale * w_scale) * row step + bias`.

    The row step is 1 unless steps are bound. Then the float residual if one is bound, then GELU,
    then `quantize`.
    """

    bias: Array | None = None
    gelu: Gelu | None = None
    quantize: Quantize | None = None


Epilogue: TypeAlias = ToInt32 | ToCodes | ToFloat


@dataclass(frozen=True)
class Window:
    """A sliding window over one to three axes. Empty tuples mean ones, or no padding.

    `pads` is in ONNX order: every axis's start, then every axis's end.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        rank = len(self.kernel)
        defaults = {"strides": (1,) * rank, "dilations": (1,) * rank, "pads": (0, 0) * rank}
        for name, default in {"kernel": (), **defaults}.items():
            object.__setattr__(self, name, tuple(map(int, getattr(self, name))) or default)
        valid = (
            1 <= rank <= 3
            and all(len(getattr(self, name)) == len(d) for name, d in defaults.items())
            and min(self.kernel + self.strides + self.dilations) >= 1
            and min(self.pads) >= 0
        )
        if not valid:
            raise QtoolError(f"{self} is not a valid window over one to three axes.")

    def output_shape(self, spatial: tuple[int, ...]) -> tuple[int, ...]:
        """The number of window positions along each of the input's spatial axes."""
        rank = len(self.kernel)
        if len(spatial) != rank:
            raise QtoolError(f"A window over {rank} axes does not fit an image of shape {spatial}.")
        shape = []
        for axis, size in enumerate(spatial):
            stride, before = self.strides[axis], self.pads[axis]
            span = (self.kernel[axis] - 1) * self.dilations[axis] + 1
            room = size + before + self.pads[rank + axis] - span
            count = (-(-room // stride) if self.ceil_mode else room // stride) + 1
            if self.ceil_mode and (count - 1) * stride >= size + before:
                count -= 1
            if count < 1:
                raise QtoolError(f"An image of shape {spatial} is smaller than its {self}.")
            shape.append(count)
        return tuple(shape)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta` over the last axis."""

    gamma: Array
    beta: Array | None = None
    epsilon: float = 1e-5
    quantize: Quantize | None = None
    centred: bool = True
    """If not, the mean is taken as zero, which gives RMSNorm."""
