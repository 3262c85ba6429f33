"""What a model runs on. Every function that opens a model takes this one value."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Resources:
    threads: int | None = None
    device: str = "cpu"
    op_libraries: Sequence[Path] = ()

    def on(self, device: str) -> "Resources":
        """The same threads and libraries on this device."""
        return Resources(threads=self.threads, device=device, op_libraries=self.op_libraries)


ALL_CORES = Resources()
ONE_THREAD = Resources(threads=1)
