"""Turn a float ONNX model into an int8 one, and prove what that cost."""

import os
from importlib import import_module

TYPE_CHECKING = False  # this file runs before the program can handle Ctrl-C, so it must be quick
if TYPE_CHECKING:
    from typing import Any

    from qtool.api.calibrate import calibrate
    from qtool.api.evaluate import evaluate
    from qtool.api.quantize import quantize
    from qtool.engine.decoder import Decoder
    from qtool.engine.session import Session
    from qtool.errors import QtoolError
    from qtool.kernels.qtensor import QTensor

# ONNX Runtime would send its maker usage data. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = ["Decoder", "QTensor", "QtoolError", "Session", "calibrate", "evaluate", "quantize"]

# Resolved on first use, so that `qtool --help` does not wait for numpy and onnx.
_HOMES = {
    "Decoder": "qtool.engine.decoder",
    "QTensor": "qtool.kernels.qtensor",
    "QtoolError": "qtool.errors",
    "Session": "qtool.engine.session",
    "calibrate": "qtool.api.calibrate",
    "evaluate": "qtool.api.evaluate",
    "quantize": "qtool.api.quantize",
}


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module 'qtool' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
