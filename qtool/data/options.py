"""How to read data. This module stays light, since `--help` imports it."""

from dataclasses import dataclass

from qtool.errors import QtoolError


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Each field is the command-line option of the same name."""

    samples: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.samples is not None and self.samples < 1:
            raise QtoolError(f"--samples must be at least 1, not {self.samples}.")
