"""Commands for a report's advice. They repeat the run's own options, so they run as printed."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from qtool.data.options import DataOptions
from qtool.evaluation.metrics.registry import canonical, find
from qtool.evaluation.options import EvalOptions
from qtool.options import Options, options_of
from qtool.quantization.options import PlanOptions, QuantizeOptions
from qtool.report.schema import Report

Given = Mapping[str, JsonValue]

_GROUPS = (DataOptions, EvalOptions, PlanOptions, QuantizeOptions)
_DECLARED = {name: x for group in _GROUPS for name, x in options_of(group).items()}


def quantize_again(report: Report, **changes: JsonValue) -> str | None:
    """The run's own command with these changes. None if the run was no `quantize` of files."""
    if "output" not in report.options:
        return None
    return _command(["quantize", report.models.float.path], {**report.options, **changes})


def evaluate(report: Report, **more: JsonValue) -> str | None:
    """`eval` of the file that was written, on the same data. None if that was in memory."""
    if report.data.source is None:
        return None
    kept = _options_of(report, DataOptions, EvalOptions)
    if "eval_data" in report.options or "eval_samples" in kept:
        kept.pop("samples", None)  # it did not count the samples that were measured
    models = [report.models.float.path, report.models.quantized.path]
    return _command(["eval", *models], {"data": report.data.source, **kept, **more})


def profile(report: Report) -> str | None:
    kept = _options_of(report, DataOptions) if report.data.source else {}
    shared = {name: report.options.get(name) for name in ("threads", "backend", "op_libraries")}
    options = {"data": report.data.source, **kept, **shared, "profile": True}
    return _command(["bench", report.models.quantized.path], options)


def inspect(report: Report) -> str | None:
    libraries = {"op_libraries": report.options.get("op_libraries")}
    return _command(["inspect", report.models.quantized.path], libraries)


def as_flags(options: Given) -> str:
    return joined([word for item in options.items() for word in _words(*item)])


def _options_of(report: Report, *groups: type[Options]) -> dict[str, JsonValue]:
    return {k: x for k, x in report.options.items() if any(k in options_of(g) for g in groups)}


def _command(start: list[str], options: Given) -> str | None:
    metrics = list(_words("metric", options.get("metric")))[1::2]
    if not all(":" in name or find(canonical(name)) for name in metrics):
        return None  # a function that was passed in Python has no name on a command line
    return f"qtool {joined(start)} {as_flags(options)}".rstrip()


def _words(name: str, value: JsonValue) -> Iterator[str]:
    declared = _DECLARED.get(name)
    flag = (
        "-o" if name == "output" else declared.flag if declared else "--" + name.replace("_", "-")
    )
    if isinstance(value, bool):
        yield flag.split("/")[0 if value else 1]
    elif isinstance(value, list) and declared and declared.separators:
        yield from (flag, declared.separators[0].join(map(str, value)))
    elif isinstance(value, list):
        yield from (word for item in value for word in _words(name, item))
    elif value is not None:
        yield from (flag, str(value))


def joined(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
