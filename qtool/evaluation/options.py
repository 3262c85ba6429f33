"""What to measure and what to demand. This module stays light, since `--help` imports it."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qtool.errors import QtoolError, check_choice
from qtool.files import StrPath
from qtool.notices import warn
from qtool.resources import Resources

ENGINES = ("qtool", "onnxruntime", "openvino")
POOLINGS = ("mean", "cls", "last", "max")
YOLO_HEADS = ("v5", "v8", "v10")
DEFAULT_CONFIDENCE = 0.95

MetricChoice = str | Callable[..., Any]
Limits = float | str | Sequence[float | str] | Mapping[str, float | str] | None

_BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Resources):
    """Each field is the command-line option of the same name."""

    metric: MetricChoice | Sequence[MetricChoice] = ()
    metric_output: str | None = None
    eval_samples: int | None = None
    pooling: str = "mean"
    yolo_head: str | None = None
    score_threshold: float = 0.25
    engine: str = "qtool"
    backend: str | None = None
    cluster: str | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_choice("--engine", self.engine, ENGINES)
        check_choice("--device", self.device, ("cpu", "gpu"))
        check_choice("--pooling", self.pooling, POOLINGS)
        if self.yolo_head is not None:
            check_choice("--yolo-head", self.yolo_head, YOLO_HEADS)
        if not 0 < self.score_threshold < 1:
            raise QtoolError(f"--score-threshold lies between 0 and 1, not {self.score_threshold}.")
        for flag, count in (
            ("--batch-size", self.batch_size),
            ("--eval-samples", self.eval_samples),
        ):
            if count is not None and count < 1:
                raise QtoolError(f"{flag} must be at least 1, not {count}.")

    @property
    def metrics(self) -> tuple[MetricChoice, ...]:
        if isinstance(self.metric, str) or callable(self.metric):
            return (self.metric,)
        return tuple(self.metric)

    @property
    def int8_device(self) -> str:
        """Only the xla backend follows `device`."""
        backend = self.backend or os.environ.get("QTOOL_BACKEND")
        return self.device if (self.engine, backend) == ("qtool", "xla") else "cpu"

    @property
    def float_device(self) -> str:
        """If the int8 model has the GPU, the float model may do without."""
        from qtool.runtime import gpu_problem

        if self.int8_device == "gpu" and (problem := gpu_problem()):
            warn(f"The float model runs on the CPU. {problem}")
            return "cpu"
        return self.device


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    layers: bool = False
    layer_samples: int | None = None

    def __post_init__(self) -> None:
        if self.layer_samples is not None and self.layer_samples < 1:
            raise QtoolError(f"--layer-samples must be at least 1, not {self.layer_samples}.")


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


@dataclass(frozen=True, kw_only=True)
class Gates:
    """Each field is the command-line option of the same name, as a number or as its text."""

    max_drop: Limits = None
    min_metric: Limits = None
    min_sqnr: float | None = None
    min_channel_sqnr: float | None = None
    min_agreement: float | str | None = None
    min_int8_share: float | str | None = None
    max_size: float | str | None = None
    min_speedup: float | None = None
    baseline: StrPath | None = None
    baseline_tolerance: Limits = None
    confidence: float | None = None
    allow_collapse: bool = False

    floors: tuple[MetricLimit, ...] = field(init=False, repr=False)
    drops: tuple[MetricLimit, ...] = field(init=False, repr=False)
    tolerances: tuple[MetricLimit, ...] = field(init=False, repr=False)
    agreement: float | None = field(init=False, repr=False)
    int8_share: float | None = field(init=False, repr=False)
    size: SizeLimit | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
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
        for name in ("min_sqnr", "min_channel_sqnr", "min_speedup"):
            if getattr(self, name) is not None:
                _number("--" + name.replace("_", "-"), getattr(self, name), "a number")
        if self.confidence is not None and not 0.5 <= self.confidence < 1:
            raise QtoolError(
                f"--confidence takes a level from 0.5 to below 1, such as 0.95, "
                f"not {self.confidence}."
            )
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
        return [option for option, value in given.items() if value is not None]


def _number(option: str, given: object, form: str, text: str | None = None) -> float:
    try:
        number = float(str(given) if text is None else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise QtoolError(f"{option} takes {form}, not {given!r}.")
    return number


def _metric_limits(option: str, given: Limits) -> tuple[MetricLimit, ...]:
    if given is None:
        return ()
    if isinstance(given, Mapping):
        given = [f"{name}={amount}" for name, amount in given.items()]
    limits = []
    for item in given if isinstance(given, Sequence) and not isinstance(given, str) else [given]:
        name, _, amount = (part.strip() for part in str(item).rpartition("="))
        form = "[METRIC=]N[%], such as 1, 2% or top5=0.5"
        number = _number(option, item, form, amount.removesuffix("%"))
        limits.append(MetricLimit(name or None, number, amount.endswith("%")))
    return tuple(limits)


def _fraction(option: str, given: float | str | None) -> float | None:
    if given is None:
        return None
    text, form = str(given).strip(), "a fraction such as 0.99, or a percentage such as 99%"
    number = _number(option, given, form, text.removesuffix("%"))
    fraction = number / 100 if text.endswith("%") else number
    if not 0 <= fraction <= 1:
        raise QtoolError(f"{option} takes {form}, not {given!r}.")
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
