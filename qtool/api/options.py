"""The options that belong to no lower package."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from qtool.evaluation.options import ClusterOptions, EngineOptions, Runtime
from qtool.options import Options, option


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(ClusterOptions):
    shard: tuple[int, int] | None = option(
        None,
        "Read only part I of N, from 1/N to N/N. `qtool merge` joins the results.",
        "I/N",
        separators="/",
    )
    weights: Literal["int8", "int4"] = option(
        "int8", "int4 also measures what `quantize --weights int4` rounds by."
    )


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    report: tuple[Path, ...] = option(
        (), "Write a report: .json, .html, .md or .xml (JUnit). Repeatable.", "FILE"
    )
    hide_samples: bool = option(False, "Leave images and texts of the data out of the HTML report.")


@dataclass(frozen=True, kw_only=True)
class BenchOptions(EngineOptions):
    shape: tuple[str, ...] = option(
        (),
        "Fix a symbolic axis (tokens=128) or a whole input (image=1x3x224x224). Repeatable.",
        "NAME=SIZE",
    )
    runtime: tuple[Runtime, ...] = option(
        (), "A runtime to time. Repeatable. Default: all that are installed."
    )
    seconds: float = option(
        2.0, "How long to time each model in each runtime.", "S", at_least=0.01, at_most=3600
    )
    profile: bool = option(False, "Show each layer's kernel, time and GMAC/s.")
