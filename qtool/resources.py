"""What a model runs on. Every function that opens a model takes one `Resources`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from qtool.options import Options, option

Device = Literal["cpu", "gpu"]


@dataclass(frozen=True, kw_only=True)
class Resources(Options):
    threads: int | None = option(
        None,
        "Threads to compute on. Default: the cores this process may use.",
        at_least=1,
        at_most=1024,
    )
    device: Device = option("cpu", "Where the float model and the xla backend run.")
    op_libraries: tuple[Path, ...] = option(
        (),
        "A shared library of custom ONNX Runtime operators. Repeatable.",
        "FILE",
        flag="--op-library",
    )

    def on(self, device: Device) -> "Resources":
        """The same threads and libraries on this device."""
        return Resources(threads=self.threads, device=device, op_libraries=self.op_libraries)


ALL_CORES = Resources()
ONE_THREAD = Resources(threads=1)
