"""Integer arithmetic on arrays, behind one backend interface."""

from qtool.kernels.backend import Backend
from qtool.kernels.cache import FloatWeights, KeyValueCache
from qtool.kernels.prepared import BlockLayer, Kernel, PreparedLayer
from qtool.kernels.registry import BACKENDS, get_backend, native_problem
from qtool.kernels.specs import (
    BLOCK_SIZES,
    BlockWeights,
    Epilogue,
    Gelu,
    IntegerWeights,
    LayerNorm,
    Quant,
    Quantize,
    Residual,
    RowSteps,
    ToCodes,
    ToFloat,
    ToInt32,
    Window,
)

__all__ = [
    "BACKENDS",
    "BLOCK_SIZES",
    "Backend",
    "BlockLayer",
    "BlockWeights",
    "Epilogue",
    "FloatWeights",
    "Gelu",
    "IntegerWeights",
    "Kernel",
    "KeyValueCache",
    "LayerNorm",
    "PreparedLayer",
    "Quant",
    "Quantize",
    "Residual",
    "RowSteps",
    "ToCodes",
    "ToFloat",
    "ToInt32",
    "Window",
    "get_backend",
    "native_problem",
]
