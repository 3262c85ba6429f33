"""Integer arithmetic on arrays, behind one backend interface."""

from qtool.kernels.backend import Backend, Kernel, Layer
from qtool.kernels.registry import BACKENDS, get_backend, native_problem
from qtool.kernels.specs import (
    Epilogue,
    Gelu,
    LayerNorm,
    Quant,
    Quantize,
    Residual,
    ToCodes,
    ToFloat,
    ToInt32,
    Weights,
    Window,
)

__all__ = [
    "BACKENDS",
    "Backend",
    "Epilogue",
    "Gelu",
    "Kernel",
    "Layer",
    "LayerNorm",
    "Quant",
    "Quantize",
    "Residual",
    "ToCodes",
    "ToFloat",
    "ToInt32",
    "Weights",
    "Window",
    "get_backend",
    "native_problem",
]
