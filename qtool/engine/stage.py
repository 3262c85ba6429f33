"""What the parts of a program have in common."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from qtool.engine.coverage import CoverageCounter
from qtool.kernels import Backend
from qtool.resources import Resources


class Timing(NamedTuple):
    """One call of one kernel or island."""

    name: str
    kernel: str
    macs: int
    seconds: float


@dataclass(frozen=True)
class SessionContext:
    """What every stage of one session shares."""

    backend: Backend
    resources: Resources
    """For the float parts, which run in ONNX Runtime."""
    counter: CoverageCounter


class Stage(Protocol):
    def run(self, values: dict[str, Any], timings: list[Timing] | None) -> None:
        """Read inputs from `values` and add new arrays to it."""
