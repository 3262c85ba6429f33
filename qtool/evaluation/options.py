"""What to measure and what to demand."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from qtool.errors import QtoolError
from qtool.evaluation.metrics.registry import listed_names
from qtool.notices import warn
from qtool.options import Options, option
from qtool.resources import Device, Resources

DEFAULT_CONFIDENCE = 0.95

Runtime = Literal["qtool", "onnxruntime", "openvino"]
Amount = str | float
"""A number, or its text with a unit or a name, as on the command line."""

_BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(Resources):
    cluster: str | None = option(
        None,
        "Spread the samples over the workers of this Dask scheduler, or over local processes.",
        "ADDRESS|local",
    )

    @property
    def float_device(self) -> Device:
        return self.device


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Resources):
    batch_size: int | None = option(
        None, "Samples in each call of the model, unless the model fixes that.", at_least=1
    )
    backend: Literal["native", "reference", "mkl", "xla"] | None = option(
        None, "Kernels for the int8 layers. Default: native.", envvar="QTOOL_BACKEND"
    )


@dataclass(frozen=True, kw_only=True)
class EvalOptions(EngineOptions, ClusterOptions):
    metric: tuple[str | Callable[..., Any], ...] = option(
        (),
        f"{', '.join(listed_names())} or module:function. "
        "Repeatable. Default: from the outputs and the labels.",
        "NAME",
    )
    eval_samples: int | None = option(
        None, "Measure on a seeded subset of N samples. Default: all of them.", at_least=1
    )
    metric_output: str | None = option(None, "The output that the metrics read.", "NAME")
    pooling: Literal["mean", "cls", "last", "max"] | None = option(
        None,
        "How token outputs become one embedding. Default: as the model's folder says, or mean.",
    )
    yolo_head: Literal["v5", "v8", "v10", "detr"] | None = option(
        None, "A detector's output layout. Default: from its metadata or its shape."
    )
    score_threshold: float = option(
        0.25,
        "The least score of a detection that counts in detection_agreement.",
        "SCORE",
        above=0,
        below=1,
    )
    engine: Literal[Runtime, "qnn"] = option(
        "qtool",
        "Where the quantized model runs. With qtool it also runs in ONNX Runtime, and the "
        "worse result is judged. qnn is Qualcomm's NPU, or else its simulator.",
    )

    @property
    def int8_device(self) -> Device:
        """Only the xla backend follows `device`."""
        backend = self.backend or os.environ.get("QTOOL_BACKEND")
        return self.device if (self.engine, backend) == ("qtool", "xla") else "cpu"

    @property
    def float_device(self) -> Device:
        """If the int8 model has the GPU, the float model may do without."""
        from qtool.runtime import gpu_problem

        if self.int8_device == "gpu" and (problem := gpu_problem()):
            warn(f"The float model runs on the CPU. {problem}")
            return "cpu"
        return self.device


@dataclass(frozen=True, kw_only=True)
class LayerOptions(Options):
    layers: bool = option(False, "Rank the layers by what each costs at the output.")
    layer_samples: int | None = option(
        None, "Samples for --layers. Default: 32, and down to 4 for a large model.", at_least=1
    )


@dataclass(frozen=True)
class MetricLimit:
    """`[METRIC=]N[%]`, as written. With no metric, it is for the primary one."""

    metric: str | None
    amount: float
    in_percent: bool = False


@dataclass(frozen=True)
class SizeLimit:
    amount: float
    in_bytes: bool


def _as_assignments(given: Any) -> Any:
    return [f"{name}={x}" for name, x in given.items()] if isinstance(given, Mapping) else given


_by_metric = partial(option, (), prepare=_as_assignments)


@dataclass(frozen=True, kw_only=True)
class Gates(Options):
    max_drop: tuple[Amount, ...] = _by_metric(
        "Gate: the metric may worsen by N points (its own units, if it is no percentage), "
        "or by N% of its float value. Repeatable.",
        "[METRIC=]N[%]",
    )
    min_metric: tuple[Amount, ...] = _by_metric(
        "Gate: the quantized model's metric is at least VALUE, as in top1=90%, or at most "
        "VALUE for an error or perplexity. Repeatable.",
        "NAME=VALUE",
    )
    min_sqnr: float | None = option(None, "Gate: the least SQNR of any float output.", "DB")
    min_channel_sqnr: float | None = option(
        None, "Gate: the least SQNR of any channel of any float output.", "DB"
    )
    min_agreement: Amount | None = option(
        None,
        "Gate: the share of answers that stay the same, as 0.99 or 99%. Needs no labels.",
        "SHARE",
    )
    min_int8_share: Amount | None = option(
        None, "Gate: the share of multiply-accumulates run in int8, as 0.9 or 90%.", "SHARE"
    )
    max_size: Amount | None = option(
        None, "Gate: 12MB, or a share of the float size such as 0.3.", "SIZE"
    )
    min_speedup: float | None = option(None, "Gate: float latency over int8 latency.", "X")
    baseline: Path | None = option(
        None, "Gate: lose no more than in this earlier report, on the same data.", "REPORT.json"
    )
    baseline_tolerance: tuple[Amount, ...] = _by_metric(
        "How much more may be lost; sqnr=DB for SQNR. Default: 0.5 points or 1%, and 3 dB.",
        "[METRIC=]N[%]",
    )
    confidence: float | None = option(
        None,
        "Fail a gate only if its whole interval at this level, such as 0.95, is past it.",
        "LEVEL",
        at_least=0.5,
        below=1,
    )
    allow_collapse: bool = option(
        False, "Accept a model that has lost most of its use, which otherwise always fails."
    )

    floors: tuple[MetricLimit, ...] = field(init=False, repr=False)
    drops: tuple[MetricLimit, ...] = field(init=False, repr=False)
    tolerances: tuple[MetricLimit, ...] = field(init=False, repr=False)
    agreement: float | None = field(init=False, repr=False)
    int8_share: float | None = field(init=False, repr=False)
    size: SizeLimit | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        parsed = {
            "floors": _metric_limits("--min-metric", self.min_metric),
            "drops": _metric_limits("--max-drop", self.max_drop),
            "tolerances": _metric_limits("--baseline-tolerance", self.baseline_tolerance),
            "agreement": _fraction("--min-agreement", self.min_agreement),
            "int8_share": _fraction("--min-int8-share", self.min_int8_share),
            "size": _size_limit(self.max_size),
        }
        for name, value in parsed.items():
            object.__setattr__(self, name, value)
        if self.tolerances and self.baseline is None:
            raise QtoolError("--baseline-tolerance needs --baseline, an earlier JSON report.")

    @property
    def level(self) -> float:
        """The level of every interval in the report."""
        return self.confidence or DEFAULT_CONFIDENCE

    @property
    def metric_names(self) -> list[str]:
        """The metrics that the gates name."""
        return [x.metric for x in (*self.drops, *self.floors, *self.tolerances) if x.metric]

    @property
    def needing_data(self) -> list[str]:
        """The options given that only a measurement can decide."""
        given = {
            "--max-drop": self.drops or None,
            "--min-metric": self.floors or None,
            "--min-sqnr": self.min_sqnr,
            "--min-channel-sqnr": self.min_channel_sqnr,
            "--min-agreement": self.agreement,
            "--min-speedup": self.min_speedup,
            "--baseline": self.baseline,
        }
        return [flag for flag, value in given.items() if value is not None]


def _number(flag: str, given: object, form: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise QtoolError(f"{flag} takes {form}, not {given!r}.")
    return number


def _metric_limits(flag: str, given: tuple[Amount, ...]) -> tuple[MetricLimit, ...]:
    limits = []
    for item in given:
        name, _, amount = (part.strip() for part in str(item).rpartition("="))
        form = "[METRIC=]N[%], such as 1, 2% or top5=0.5"
        number = _number(flag, item, form, amount.removesuffix("%"))
        limits.append(MetricLimit(name or None, number, amount.endswith("%")))
    return tuple(limits)


def _fraction(flag: str, given: float | str | None) -> float | None:
    if given is None:
        return None
    text, form = str(given).strip(), "a fraction such as 0.99, or a percentage such as 99%"
    number = _number(flag, given, form, text.removesuffix("%"))
    fraction = number / 100 if text.endswith("%") else number
    if not 0 <= fraction <= 1:
        raise QtoolError(f"{flag} takes {form}, not {given!r}.")
    return fraction


def _size_limit(given: float | str | None) -> SizeLimit | None:
    if given is None:
        return None
    form = "a share of the float size such as 0.3 or 30%, or a size such as 12MB"
    found = re.fullmatch(r"(.*?)\s*(%|[kmg]i?b|b)?", str(given).strip().lower(), re.DOTALL)
    assert found is not None
    number, unit = _number("--max-size", given, form, found[1]), found[2]
    # A bare 12 more likely means megabytes than twelve times the float size, which always passes.
    if number <= 0 or (unit is None and number > 1):
        raise QtoolError(f"--max-size takes {form}, not {given!r}.")
    if unit in _BYTES:
        return SizeLimit(number * _BYTES[unit], in_bytes=True)
    return SizeLimit(number / 100 if unit else number, in_bytes=False)
