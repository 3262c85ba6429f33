"""The compiled backend: SIMD kernels chosen at run time, on a thread pool."""

import functools
import os

from qtool.errors import QtoolError, suggestion
from qtool.kernels.backend import Backend
from qtool.kernels.cpus import available_cpus
from qtool.kernels.registry import native_problem

MOST_THREADS = 1024


def create(threads: int | None, device: str | None) -> Backend:
    if problem := native_problem():
        raise QtoolError(
            f"The native backend is not available: {problem}. Install a C++17 compiler and "
            "reinstall qtool, or use the reference backend."
        )
    return native_backend(_chosen_isa(), min(threads or available_cpus(), MOST_THREADS))


def isa_support() -> dict[str, bool]:
    """Each compiled path, slowest first, and whether this CPU and system can run it."""
    if native_problem():
        return {}
    from qtool.kernels import _native

    return _native.paths()


def cpu_features() -> list[str] | None:
    """The instruction sets that this CPU and system have, whether or not they were compiled."""
    if native_problem():
        return None
    from qtool.kernels import _native

    return [name for name, present in _native.cpu_features().items() if present]


@functools.cache
def native_backend(isa: str, threads: int) -> Backend:
    """Cached, so that sessions share threads instead of fighting over the cores."""
    from qtool.kernels.native.backend import NativeBackend

    return NativeBackend(isa, threads)


def _chosen_isa() -> str:
    support = isa_support()
    usable = [name for name, supported in support.items() if supported]
    wanted = os.environ.get("QTOOL_ISA", "").strip().lower() or usable[-1]
    if wanted not in usable:
        cause = "this CPU cannot run" if wanted in support else "this build of qtool does not have"
        hint = "" if wanted in support else suggestion(wanted, usable)
        raise QtoolError(
            f"QTOOL_ISA names {wanted!r}, a path that {cause}. "
            f"Unset it, or choose one of {', '.join(usable)}.{hint}"
        )
    return wanted
