"""What this installation can do on this machine."""

import os
import platform
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

from qtool import qnn
from qtool.errors import QtoolError
from qtool.evaluation.results import SIMULATOR
from qtool.kernels import BACKENDS, get_backend, native_problem
from qtool.kernels.cpus import available_cpus, cpu_name
from qtool.kernels.native import cpu_features, isa_support
from qtool.runtime import gpu_problem


@dataclass(frozen=True)
class Usability:
    name: str
    device: str
    usable: bool
    detail: str
    """What it runs on, or why it cannot run and how to fix that."""


@dataclass(frozen=True)
class Info:
    versions: dict[str, str]
    system: str
    cpu: str
    threads: int
    features: list[str] | None
    """Those that qtool has kernels for. Unknown without the compiled extension."""
    paths: dict[str, bool]
    """Each compiled path, slowest first, and whether it can run here."""
    isa: str | None
    backend: str
    backends: list[Usability]
    float_runtime: list[Usability]
    engines: list[Usability]
    """Those that `--engine` can name beside qtool's own and ONNX Runtime."""


def info() -> Info:
    from qtool import __version__

    versions = {"qtool": __version__, "python": platform.python_version()}
    owners = metadata.packages_distributions()
    for module in ("numpy", "onnx", "onnxruntime"):
        versions.update({name: metadata.version(name) for name in owners.get(module, ())})
    backends = [*(_try_backend(name, "cpu") for name in BACKENDS), _try_backend("xla", "gpu")]
    native = next(backend for backend in backends if backend.name == "native")
    no_gpu = gpu_problem()
    return Info(
        versions=versions,
        system=f"{platform.system()} {platform.machine()}",
        cpu=cpu_name(),
        threads=available_cpus(),
        features=cpu_features(),
        paths=isa_support(),
        isa=native.detail if native.usable else None,
        backend=os.environ.get("QTOOL_BACKEND") or ("reference" if native_problem() else "native"),
        backends=backends,
        float_runtime=[
            Usability("onnxruntime", "cpu", True, "cpu"),
            Usability("onnxruntime", "gpu", no_gpu is None, no_gpu or "cuda"),
        ],
        engines=[_try_openvino(), _try_npu()],
    )


def _try_openvino() -> Usability:
    is_installed = find_spec("openvino") is not None
    return Usability(
        "openvino", "cpu", is_installed, "cpu" if is_installed else "pip install openvino"
    )


def _try_npu() -> Usability:
    try:
        device = SIMULATOR if qnn.is_simulated() else "npu"
    except QtoolError as error:
        return Usability("qnn", "npu", False, str(error))
    return Usability("qnn", device, True, device)


def _try_backend(name: str, device: str) -> Usability:
    try:
        return Usability(name, device, True, get_backend(name, device=device).isa)
    except QtoolError as error:
        return Usability(name, device, False, str(error))
