"""The sentences and numbers that every format of the report shares."""

import re
from dataclasses import dataclass
from typing import Literal

from qtool.errors import printable as printable
from qtool.errors import some_of
from qtool.evaluation.gates import COLLAPSE
from qtool.evaluation.results import SIMULATOR, GateResult, Interval, Measurements, NpuPlacement
from qtool.report.schema import Report

Tone = Literal["good", "bad", "doubt", "plain"]

_SIGNS_SHOWN = 3


@dataclass(frozen=True)
class Verdict:
    word: str
    tone: Tone
    reason: str


def verdict(report: Report) -> Verdict:
    gates = [gate for gate in report.gates if gate.name != COLLAPSE]
    failed = [gate for gate in gates if not gate.passed]
    if not report.passed:
        count = f"{len(failed)} of {len(gates)} gates failed." if failed and len(gates) > 1 else ""
        reasons = (collapse_sentence(report), count, *map(gate_sentence, failed))
        return Verdict("FAILED", "bad", " ".join(filter(None, reasons)))
    if report.collapsed:
        return Verdict("COLLAPSED", "bad", f"{collapse_sentence(report)} This was allowed.")
    held = {1: "The gate holds", 2: "Both gates hold"}.get(
        len(gates), f"All {len(gates)} gates hold"
    )
    unmeasured = report.data.measured_on == "unmeasured"
    if not gates and unmeasured:
        return Verdict("UNMEASURED", "doubt", "There was no data, so accuracy is unknown.")
    if not gates:
        return Verdict(
            "MEASURED",
            "plain",
            f"{_headline(report)} It has not collapsed, and no other gate was set.",
        )
    if unmeasured:
        return Verdict("PASSED", "doubt", f"{held}, but accuracy is unmeasured.")
    if unsure := [gate.name for gate in gates if not gate.decided]:
        return Verdict(
            "PASSED", "doubt", f"{held}, but more data could overturn {', '.join(unsure)}."
        )
    return Verdict("PASSED", "good", f"{held}.")


def collapse_sentence(report: Report) -> str:
    if not report.collapse_signs:
        return "The quantized model has collapsed." * report.collapsed
    more = len(report.collapse_signs) - _SIGNS_SHOWN
    signs = [*report.collapse_signs[:_SIGNS_SHOWN], *[f"and {more} more"] * (more > 0)]
    return f"The quantized model has collapsed: {'; '.join(signs)}."


def basis(report: Report) -> str:
    """What accuracy was measured on."""
    data = report.data
    if data.measured_on == "unmeasured":
        return "Accuracy was not measured."
    held_out = "held-out sample" if report.command == "quantize" else "sample"
    samples = plural(data.samples, held_out if data.measured_on == "held_out" else "sample")
    source = f" of {data.source}" if data.source else ""
    seen = ", which calibration has seen" * (data.measured_on == "calibration")
    where = (
        engine(report)
        if report.judged_in in (None, report.engine.name)
        else runtime(report.judged_in)
    )
    return f"Measured on {samples}{source}{seen}, with {where}."


def runtimes_sentence(report: Report) -> str:
    """How the file did in the runtime that the tables do not show."""
    metric, found = report.metrics.get(report.primary_metric or ""), []
    for name, result in report.runtimes.items():
        figures = [f"SQNR is {quantity(result.sqnr_db, 'dB')}"] * (result.sqnr_db is not None)
        if metric and result.primary_metric is not None:
            value = quantity(result.primary_metric * metric.scale, "%" * metric.fraction)
            figures.insert(0, f"{report.primary_metric} is {value}")
        if name != report.judged_in and figures:
            found.append(f"With {runtime(name)}, {' and '.join(figures)}.")
    return " ".join(found)


def engine(report: Measurements) -> str:
    info = report.engine
    if info.isa == SIMULATOR:
        return "Qualcomm's simulator of its NPU"
    if info.name != "qtool":
        return runtime(info.name)
    return f"qtool's {info.backend} backend ({info.isa})"


def npu_sentences(found: NpuPlacement) -> list[str]:
    count = len(found.fallbacks)
    where = (
        f"{found.nodes - count:,} of {plural(found.nodes, 'node')} run on the NPU, with "
        f"{percent(found.mac_fraction)} of the multiply-accumulates"
        if count
        else "Every node runs on the NPU"
    )
    source = "qtool's rules" if found.source == "rules" else "Qualcomm's library"
    sentences = [f"{where}, according to {source}."]
    if found.eight_bit_fraction:
        sentences.append(
            f"{percent(found.eight_bit_fraction)} of the activation values have 8 bits."
        )
    if found.in_float16:
        sentences.append(f"In float16 there: {some_of(found.in_float16)}.")
    return sentences


def runtime(name: str) -> str:
    names = {"qtool": "qtool's engine", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
    names["qnn"] = "Qualcomm's NPU"
    return names.get(name, name)


def gate_sentence(gate: GateResult) -> str:
    subject = gate.subject[0].upper() + gate.subject[1:] if " " not in gate.name else gate.subject
    return f"{subject} is {gate_value(gate)}; the limit is {gate_limit(gate)}."


def gate_value(gate: GateResult) -> str:
    """With enough digits that a near miss does not read as a tie."""
    digits = 0
    while digits < 6 and gate.value != gate.limit:
        if quantity(gate.value, gate.unit, digits) != quantity(gate.limit, gate.unit, digits):
            break
        digits += 1
    return quantity(gate.value, gate.unit, digits if digits < 6 else 0)


def gate_limit(gate: GateResult) -> str:
    amount = (
        size(gate.limit) if gate.unit == "bytes" else _with_unit(f"{gate.limit:.10g}", gate.unit)
    )
    return f"{'at least' if gate.bound == 'min' else 'at most'} {amount}"


def doubt(gate: GateResult, measured: Measurements) -> str:
    if gate.name == "min-speedup":
        start = "Timings vary too much to decide min-speedup"
    else:
        samples = plural(measured.data.samples, "sample")
        start = f"The data ({samples}) is too small to decide {gate.name}"
    if gate.interval is None:
        return f"{start}."
    more = f" About {gate.samples_to_decide:,} samples would." if gate.samples_to_decide else ""
    return (
        f"{start}: the {level(measured)} interval, {span(gate.interval, gate.unit)}, "
        f"includes the limit.{more}"
    )


def level(measured: Measurements) -> str:
    return f"{100 * measured.confidence:g}%"


def quantity(value: float | None, unit: str, more_digits: int = 0) -> str:
    if value is None:
        return "-"
    if unit == "bytes":
        return size(value) if not more_digits else f"{value:,.0f} B"
    return _with_unit(_digits(value, unit, more_digits), unit)


def span(bounds: Interval | None, unit: str) -> str:
    return "-" if bounds is None else f"{_digits(bounds[0], unit)} to {quantity(bounds[1], unit)}"


def percent(fraction: float | None) -> str:
    return quantity(None if fraction is None else 100 * fraction, "%")


def size(count: float) -> str:
    for unit, step in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= step:
            return f"{count / step:.{2 if count < 10 * step else 1}f} {unit}"
    return f"{count:.0f} B"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _digits(value: float, unit: str, more: int = 0) -> str:
    if unit in ("", "ms") or abs(value) >= 1e6:
        return f"{value:z.{(3 if unit == 'ms' and value < 999 else 4) + more}g}"
    return f"{value:z.{(1 if unit == 'dB' else 2) + more}f}"


def _with_unit(digits: str, unit: str) -> str:
    if unit == "points" and digits == "1":
        return "1 point"
    return digits + unit if unit in ("", "%", "x") else f"{digits} {unit}"


def _headline(report: Report) -> str:
    if metric := report.metrics.get(report.primary_metric or ""):
        unit = "%" if metric.fraction else ""
        before, after = (quantity(x * metric.scale, unit) for x in (metric.float, metric.quantized))
        return f"{report.primary_metric} goes from {before} to {after}."
    if report.lowest_sqnr_db is not None:
        return f"Output SQNR is {quantity(report.lowest_sqnr_db, 'dB')}."
    agreements = [o.agreement for o in report.outputs.values() if o.agreement is not None]
    return f"Agreement is {percent(min(agreements))}." if agreements else "The outputs are empty."


def code_spans(text: str) -> list[tuple[str, bool]]:
    """The parts of a next step, and whether each is a command or an option."""
    parts = re.split(r"`((?:qtool |--)[^`]*)`", text)
    return [(part, index % 2 == 1) for index, part in enumerate(parts)]


def precision(report: Report) -> str:
    layers = report.quantization.layers if report.quantization else []
    return "int4" if any(layer.treatment == "int4_blocks" for layer in layers) else "int8"
