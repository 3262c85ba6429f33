"""Measurements, gates and what is known of the quantization, put together as one report."""

import dataclasses
import os
import platform
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, Literal

from pydantic import JsonValue

from qtool import __version__, notices
from qtool.evaluation.baseline import float_regressions, summary_of
from qtool.evaluation.gates import judge
from qtool.evaluation.options import Gates
from qtool.evaluation.results import Coverage, Measurements, Models, Ranking
from qtool.report.advice import advice
from qtool.report.schema import PlannedLayer, Quantization, Report
from qtool.report.wording import doubt


def build_report(
    command: Literal["eval", "quantize"],
    measured: Measurements,
    gates: Gates,
    *,
    started: float,
    recorded: Mapping[str, Any] | None = None,
    options: Sequence[Any] = (),
    quantization: Quantization | None = None,
    ranking: Ranking | None = None,
) -> Report:
    """`started` is a monotonic time. The report lists `recorded` and the changed `options`."""
    results = judge(gates, measured)
    baseline = None if gates.baseline is None else summary_of(gates.baseline)
    for warning in (
        *measured.warnings,
        *(float_regressions(baseline, measured) if baseline else ()),
        *(doubt(gate, measured) for gate in results if not gate.decided),
        *(ranking.warnings if ranking else ()),
    ):
        notices.warn(warning)
    given = {k: v for group in (*options, gates) for k, v in given_options(group).items()}
    fields: dict[str, Any] = dict(measured, warnings=notices.so_far())
    report = Report(
        **fields,
        command=command,
        passed=all(gate.passed for gate in results),
        gates=results,
        significant_only=gates.confidence is not None,
        quantization=quantization,
        layers=ranking.layers if ranking else None,
        layer_samples=ranking.samples if ranking else None,
        baseline=baseline,
        seconds=round(time.monotonic() - started, 3),
        options={name: _plain(value) for name, value in (recorded or {}).items()} | given,
        versions=_versions(measured.engine.name),
    )
    return _advised(report)


def with_quantized_path(report: Report, path: os.PathLike[str]) -> Report:
    """For a model that was measured under a scratch name."""
    moved = report.models.quantized.model_copy(update={"path": os.fspath(path)})
    models = Models(float=report.models.float, quantized=moved)
    return _advised(report.model_copy(update={"models": models}))


def _advised(report: Report) -> Report:
    return report.model_copy(update={"next_steps": list(advice(report))})


def planned_coverage(layers: Sequence[PlannedLayer]) -> Coverage:
    total = sum(layer.macs or 0 for layer in layers)
    int8 = sum(
        layer.macs or 0
        for layer in layers
        if layer.treatment not in ("float", "weight_only", "static16")
    )
    return Coverage(
        int8_mac_fraction=int8 / max(total, 1), int8_macs=int8, total_macs=total, source="plan"
    )


def given_options(group: Any) -> dict[str, JsonValue]:
    """The fields of a dataclass of options that differ from their defaults."""
    fields = [field for field in dataclasses.fields(group) if field.init]
    values = {f.name: (_plain(getattr(group, f.name)), _plain(f.default)) for f in fields}
    return {name: value for name, (value, default) in values.items() if value not in (default, [])}


def _plain(value: Any) -> JsonValue:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    return str(getattr(value, "__qualname__", value))


def _versions(engine: str) -> dict[str, str]:
    import numpy
    import onnx
    import onnxruntime

    libraries = {module.__name__: module.__version__ for module in (numpy, onnx, onnxruntime)}
    if engine == "openvino":
        libraries[engine] = metadata.version(engine)
    if engine == "qnn":
        libraries["onnxruntime-qnn"] = metadata.version("onnxruntime-qnn")
    system = f"{platform.system()} {platform.machine()}"
    return {
        "qtool": __version__,
        **libraries,
        "python": platform.python_version(),
        "system": system,
    }
