"""Every backend and path that can run here, for tests to be parametrised over."""

import os

import pytest

from qtool.errors import QtoolError
from qtool.kernels import BACKENDS, get_backend, native_problem
from qtool.kernels.native import isa_support, native_backend

ISAS = [isa for isa, supported in isa_support().items() if supported]
# Three threads: more than one, and dividing few sizes evenly.
NATIVE = [f"native-{isa}-{threads}" for isa in ISAS for threads in (1, 3)]
OTHERS = [name for name in BACKENDS if name not in ("native", "reference")]

DEVICE = os.environ.get("QTOOL_TEST_DEVICE")
# CI asks for every backend, and a missing one then fails instead of being skipped.
STRICT = bool(os.environ.get("QTOOL_TEST_ALL_BACKENDS") or DEVICE)

needs_native = pytest.mark.skipif(
    native_problem() is not None and not STRICT, reason="no compiled kernels"
)


def open_backend(label):
    name, *path = label.split("-")
    if path:
        return native_backend(path[0], int(path[1]))
    try:
        return get_backend(name, device=DEVICE if name == "xla" else None)
    except QtoolError as error:
        if STRICT:
            raise
        pytest.skip(str(error))
