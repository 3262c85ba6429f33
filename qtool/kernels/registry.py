"""Chooses a backend by name."""

import functools
import os
from importlib import import_module

from qtool.errors import QtoolError, suggestion
from qtool.kernels.backend import Backend
from qtool.notices import warn

# Each module has `create(threads, device) -> Backend`, which raises QtoolError if it is unusable.
BACKENDS = {
    "native": "qtool.kernels.native",
    "reference": "qtool.kernels.backend",
    "mkl": "qtool.kernels.mkl",
    "xla": "qtool.kernels.xla",
}


def get_backend(
    name: str | None = None, threads: int | None = None, device: str | None = None
) -> Backend:
    """The backend named here or in QTOOL_BACKEND; by default the native one, if it was built."""
    name = name or os.environ.get("QTOOL_BACKEND") or _default()
    if name not in BACKENDS:
        raise QtoolError(
            f"There is no backend {name!r}; choose one of {', '.join(BACKENDS)}."
            + suggestion(name, BACKENDS)
        )
    if threads is not None and threads < 1:
        raise QtoolError(f"The number of threads must be at least 1, not {threads}.")
    if device not in (None, "cpu") and name != "xla":
        raise QtoolError(f"The {name} backend runs on the CPU only; use --backend xla for a GPU.")
    backend: Backend = import_module(BACKENDS[name]).create(threads, device)
    return backend


def native_problem() -> str | None:
    """Why the compiled kernels cannot be used, or None if they can."""
    try:
        import_module("qtool.kernels._native")
    except ModuleNotFoundError:
        return "qtool was installed without its compiled kernels"
    except ImportError as error:
        return f"qtool's compiled kernels do not load ({error})"
    return None


@functools.cache
def _default() -> str:
    problem = native_problem()
    if problem is None:
        return "native"
    warn(
        f"{problem}, so int8 layers run on the NumPy reference backend: the same results, much "
        "slower. Install a C++17 compiler and reinstall qtool to fix this."
    )
    return "reference"
