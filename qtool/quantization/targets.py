"""The formats that each kind of runtime allows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from qtool.quantization.formats import FLOAT, Format, Granularity, RangeSource

INT8_WEIGHTS = Format("int8", Granularity.CHANNEL, symmetric=True)
CALIBRATED = Format("uint8", source=RangeSource.CALIBRATION)
BY_ROW = Format("uint8", Granularity.ROW, RangeSource.RUN)
BY_CALL = Format("uint8", source=RangeSource.RUN)

_SYMMETRIC = replace(CALIBRATED, dtype="int8", symmetric=True)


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


_ON_CPUS = {
    "Conv": (CALIBRATED,),
    "Gemm": (CALIBRATED, BY_ROW, BY_CALL),
    "MatMul": (CALIBRATED, BY_ROW, BY_CALL),
}

TARGETS = {
    "cpu": Target(inputs=_ON_CPUS, integer_weights=replace(INT8_WEIGHTS, pair_safe=True)),
    "vnni": Target(inputs=_ON_CPUS),
    "tensorrt": Target(
        inputs=dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), (_SYMMETRIC,)),
        activations=_SYMMETRIC,
        other_weights=FLOAT,
        int32_bias=False,
        integer_operators=False,
        quantizes_results=False,
    ),
}
