"""What the parts of a program have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from qtool.engine.coverage import Tally
from qtool.kernels import Backend


class Timing(NamedTuple):
    """One call of one kernel or island."""

    name: str
    kernel: str
    macs: int
    seconds: float


@dataclass(frozen=True)
class Context:
    """What every stage of one session shares."""

    backend: Backend
    opsets: Mapping[str, int]
    op_libraries: Sequence[Path]
    tally: Tally


class Stage(Protocol):
    def run(self, values: dict[str, Any], timings: list[Timing] | None) -> None:
        """Read inputs from `values` and add new arrays to it."""
