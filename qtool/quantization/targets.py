"""The formats that each kind of runtime allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from qtool.quantization.formats import FLOAT, Format, Granularity, RangeSource

INT8_WEIGHTS = Format("int8", Granularity.CHANNEL, symmetric=True)
CALIBRATED = Format("uint8", source=RangeSource.CALIBRATION)
WIDE = replace(CALIBRATED, dtype="uint16")
BY_ROW = Format("uint8", Granularity.ROW, RangeSource.RUN)
BY_CALL = Format("uint8", source=RangeSource.RUN)


def by_block(size: int) -> Format:
    """Of the activations that meet weights in blocks of this size."""
    return Format("int8", Granularity.BLOCK, RangeSource.RUN, symmetric=True, block=size)


def _blocks(dtype: str, size: int) -> Format:
    return Format(dtype, Granularity.BLOCK, symmetric=dtype == "int8", block=size)


# For one token in ONNX Runtime 1.32, measured on an AMD EPYC with AVX-512 VNNI.
_BLOCK_TIMES = {
    _blocks("uint4", 64): 0.9,
    _blocks("uint4", 32): 1.0,
    _blocks("int8", 128): 1.4,
    _blocks("int8", 64): 1.6,
    _blocks("int8", 32): 1.7,
    FLOAT: 5.0,
}
_SYMMETRIC = replace(CALIBRATED, dtype="int8", symmetric=True)


@dataclass(frozen=True, kw_only=True)
class Times:
    """In int8 multiply-accumulates, as ONNX Runtime 1.32 spends them on convolutional networks and
    transformers. Measured on an AMD EPYC with AVX-512 VNNI; without VNNI, int8 gains less."""

    mac: tuple[float, float] = 1.0, 2.25
    """In int8 and in float."""
    depthwise_mac: tuple[float, float] = 6.0, 7.0
    value: float = 25.0
    """For each value that an elementwise operator passes over."""
    float_result: float = 0.8
    """The part of a float layer's time that an integer one takes on with a float result."""
    float_layers: float = 0.3
    """Of the model's time, shared out among its layers: the price of leaving int8 at all."""
    island: float = 0.08
    """Of the model's time: a float layer amid integer ones keeps it off integer-only hardware."""
    dynamic: float = 0.1
    """Likewise for a dynamic layer in a convolutional network."""


@dataclass(frozen=True, kw_only=True)
class Target:
    inputs: Mapping[str, tuple[Format, ...]]
    """By operator: the formats in which a layer can take its input, and so run in integers."""
    activations: Format = CALIBRATED
    """Of every tensor with a calibrated range."""
    integer_weights: Format = INT8_WEIGHTS
    float_layer_weights: Format = INT8_WEIGHTS
    other_weights: Format = INT8_WEIGHTS
    """Of embedding tables, and of all other weights that belong to no layer."""
    int32_bias: bool = True
    integer_operators: bool = True
    """The runtime has QLinearConv, MatMulInteger and their kin."""
    quantizes_results: bool = True
    """A Conv runs in integers only if its result is quantized; its neighbours then can, too."""
    is_npu: bool = False
    """It takes fixed shapes, and every operator on codes: see `Operator.npu`."""
    takes_16_bits: bool = True
    times: Times = Times()
    block_times: Mapping[Format, float] = field(default_factory=dict)
    """The formats of a matrix in blocks, the cheapest first, with the time of each weight."""

    def widened(self) -> "Target":
        """With 16 bits for every calibrated activation."""
        return replace(self, inputs=dict.fromkeys(self.inputs, (WIDE,)), activations=WIDE)


_ON_CPUS = {
    "Conv": (CALIBRATED,),
    "Gemm": (CALIBRATED, BY_ROW, BY_CALL),
    "MatMul": (CALIBRATED, BY_ROW, BY_CALL),
}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_PAIR_SAFE = replace(INT8_WEIGHTS, pair_safe=True)

TARGETS = {
    "cpu": Target(inputs=_ON_CPUS, integer_weights=_PAIR_SAFE, block_times=_BLOCK_TIMES),
    "vnni": Target(inputs=_ON_CPUS, block_times=_BLOCK_TIMES),
    "tensorrt": Target(
        inputs=dict.fromkeys(_LAYERS, (_SYMMETRIC,)),
        activations=_SYMMETRIC,
        other_weights=FLOAT,
        int32_bias=False,
        integer_operators=False,
        quantizes_results=False,
        takes_16_bits=False,
    ),
    # Pair-safe weights keep the file right on a CPU too, where it is tested or falls back.
    "qnn": Target(
        inputs=dict.fromkeys(_LAYERS, (CALIBRATED, WIDE)),
        integer_weights=_PAIR_SAFE,
        integer_operators=False,
        is_npu=True,
    ),
}
