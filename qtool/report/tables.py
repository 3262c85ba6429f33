"""A report as tables of plain text, which each format escapes and draws in its own way."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from qtool.errors import some_of
from qtool.evaluation.results import GateResult, NpuFallback, NpuPlacement, OutputResult
from qtool.report import wording
from qtool.report.schema import PlannedLayer, Report
from qtool.report.wording import Tone, percent, plural, quantity, span

EFFECT_TONES: dict[str | None, Tone] = {"broke": "bad", "fixed": "good"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    """A name that starts with > heads a column of numbers."""
    rows: Sequence[Sequence[str]]
    tones: dict[tuple[int, int], Tone] = field(default_factory=dict)
    """By row and column."""
    note: str = ""

    @property
    def headings(self) -> list[tuple[str, bool]]:
        """Each column's name, and whether it holds numbers."""
        return [(name.removeprefix(">"), name.startswith(">")) for name in self.columns]

    def without(self, *names: str) -> "Table":
        """Drops columns to the right of those that have a tone."""
        kept = [index for index, (name, _) in enumerate(self.headings) if name not in names]
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in kept], rows=rows)

    def part(self, start: int, stop: int | None) -> "Table":
        """For a table without tones. The note stays with the first rows."""
        return replace(self, rows=self.rows[start:stop], note="" if start else self.note)

    def first(self, count: int) -> "Table":
        if len(self.rows) <= count:
            return self
        note = f"{self.note} The JSON report lists {len(self.rows) - count:,} more.".strip()
        return replace(self, rows=self.rows[:count], note=note)


def gates(report: Report) -> Table:
    rows = [
        (
            _outcome(g)[0],
            g.name,
            g.subject,
            wording.gate_value(g),
            wording.gate_limit(g),
            span(g.interval, g.unit),
        )
        for g in report.gates
    ]
    columns = (
        "Result",
        "Gate",
        "Measures",
        ">Value",
        ">Limit",
        f">{wording.level(report)} interval",
    )
    tones = {(row, 0): _outcome(gate)[1] for row, gate in enumerate(report.gates)}
    note = "A gate fails only if its whole interval is past the limit." * report.significant_only
    return Table("Gates", columns, rows, tones, note)


def metrics(report: Report) -> Table:
    rows = []
    for name, metric in report.metrics.items():
        unit, step = ("%", "points") if metric.fraction else ("", "")
        ends = [metric.scale * end for end in metric.drop_interval or ()]
        rows.append((
            name,
            quantity(metric.float * metric.scale, unit),
            quantity(metric.quantized * metric.scale, unit),
            quantity(metric.scale * metric.drop, step),
            span((ends[0], ends[1]) if ends else None, step),
        ))  # fmt: skip
    models, latency = report.models, report.latency
    sizes = wording.size(models.float.size_bytes), wording.size(models.quantized.size_bytes)
    rows.append(("size", *sizes, f"{models.size_ratio:.2f} of float", ""))
    note = ""
    if latency:
        times = quantity(latency.float_ms, "ms"), quantity(latency.quantized_ms, "ms")
        rows.append(("latency", *times, f"{quantity(latency.speedup, 'x')} the speed", ""))
        note = (
            f"Latency is for one call, against float in {wording.runtime(latency.float_runtime)}."
        )
        note += " It is the CPU's, and not the NPU's." * bool(
            report.npu and report.engine.name != "qnn"
        )
    if latency and (stock_ms := latency.onnxruntime_ms) is not None:
        speedup = quantity(latency.float_ms / stock_ms, "x")
        rows[-1] = ("latency in qtool", *rows[-1][1:])
        rows.append(
            ("in ONNX Runtime", times[0], quantity(stock_ms, "ms"), f"{speedup} the speed", "")
        )
    rows.append(("int8 share", "", percent(report.coverage.int8_mac_fraction), "", ""))
    planned = ", as planned" * (report.coverage.source == "plan")
    note = f"{note} The int8 share is of multiply-accumulates{planned}.".strip()
    note = "A positive drop is a loss. " * bool(report.metrics) + note
    columns = [
        "",
        ">Float",
        f">{wording.precision(report).title()}",
        ">Drop" if report.metrics else ">Ratio",
        f">{wording.level(report)} interval",
    ]
    width = 5 if report.metrics else 4
    return Table(
        f"Float against {wording.precision(report)}",
        columns[:width],
        [row[:width] for row in rows],
        note=note,
    )


def baseline(report: Report) -> Table:
    earlier, rows = report.baseline, []
    if earlier is None:
        return Table("Against the baseline", (), ())
    for name in filter(report.metrics.__contains__, earlier.metrics):
        runs = earlier.metrics[name], report.metrics[name]
        unit, step = ("%", "points") if runs[1].fraction else ("", "")
        rows += [
            (f"{name} in float", *(quantity(m.float * m.scale, unit) for m in runs)),
            (f"{name} in int8", *(quantity(m.quantized * m.scale, unit) for m in runs)),
            (f"{name} drop", *(quantity(m.drop * m.scale, step) for m in runs)),
        ]
    for name in filter(report.outputs.__contains__, earlier.outputs):
        both = earlier.outputs[name], report.outputs[name]
        if both[1].sqnr_db is None:
            rows.append((f"agreement of {name}", *(percent(o.agreement) for o in both)))
        else:
            rows.append((f"SQNR of {name}", *(quantity(o.sqnr_db, "dB") for o in both)))
    note = f"The baseline is {earlier.path}."
    return Table("Against the baseline", ("", ">Baseline", ">Now"), rows, note=note)


def outputs(report: Report) -> Table:
    ranked = sorted(
        report.outputs.items(),
        key=lambda item: (item[0] != report.task_output, item[1].sqnr_db or 0),
    )
    rows = [
        (
            name,
            quantity(o.sqnr_db, "dB"),
            _channel(o),
            "-" if o.cosine is None else f"{o.cosine:.5f}",
            _agreement(o),
        )
        for name, o in ranked
    ]
    columns = ("Output", ">SQNR", ">Worst channel", ">Cosine", ">Agreement")
    return Table("Outputs", columns, rows, note=wording.runtimes_sentence(report))


def classes(report: Report) -> Table:
    ranked = sorted(report.classes, key=lambda each: (each.quantized - each.float, -each.objects))
    rows = [
        (
            each.name,
            f"{each.objects:,}",
            percent(each.float),
            percent(each.quantized),
            quantity(100 * (each.float - each.quantized), "points"),
        )
        for each in ranked
    ]
    note = "The largest drop comes first. A class with few objects moves a lot by chance."
    columns = ("Class", ">Objects", ">Float", f">{wording.precision(report).title()}", ">Drop")
    return Table("Average precision by class", columns, rows, note=note)


def layer_costs(report: Report) -> Table:
    rows = [
        (
            layer.name,
            layer.op_type,
            *(
                quantity(db, "dB")
                for db in (layer.output_sqnr_db, layer.local_sqnr_db, layer.accumulated_sqnr_db)
            ),
            percent(layer.clipping_rate),
            layer.blame or "-",
        )
        for layer in report.layers or ()
    ]
    columns = ("Layer", "Operator", ">At output", ">Local", ">Accumulated", ">Clipped", "Blame")
    note = "At output: the model's SQNR with only this layer quantized. Lower costs more."
    if report.layer_samples:
        note += f" From {plural(report.layer_samples, 'sample')}."
    return Table("Costliest layers", columns, rows, note=note)


def left_in_float(report: Report, names: int = 12) -> Table:
    """One row for each reason, the most work first."""
    layers = report.quantization.layers if report.quantization else []
    groups: dict[tuple[str, str], list[PlannedLayer]] = {}
    for layer in sorted(layers, key=lambda layer: -(layer.macs or 0)):
        if layer.treatment in ("float", "weight_only"):
            groups.setdefault((layer.treatment, layer.reason), []).append(layer)
    work = {key: float(sum(layer.macs or 0 for layer in group)) for key, group in groups.items()}
    total = float(sum(layer.macs or 0 for layer in layers))
    # The plan counts weighted layers only. What else the engine ran is in the other layers.
    uncounted = [
        key for key, group in groups.items() if not work[key] and group[0].op_type != "Gather"
    ]
    int8, share = total - sum(work.values()), report.coverage.int8_mac_fraction
    if len(uncounted) == 1 and int8 > share * total > 0:
        work[uncounted[0]], total = int8 / share - total, int8 / share
    rows = [
        (
            some_of([layer.name for layer in group], names),
            some_of(list(dict.fromkeys(layer.op_type for layer in group)), 3),
            treatment_name(treatment),
            reason,
            percent(work[treatment, reason] / max(total, 1) or None),
        )[: 5 if total else 4]
        for (treatment, reason), group in sorted(groups.items(), key=lambda item: -work[item[0]])
    ]
    columns = ("Layers", "Operator", "Treatment", "Reason", ">Of the work")[: 5 if total else 4]
    return Table("What stayed float", columns, rows)


def off_npu(found: NpuPlacement | None, names: int = 12) -> Table:
    """One row for each reason."""
    groups: dict[str, list[NpuFallback]] = {}
    for fallback in found.fallbacks if found else ():
        groups.setdefault(fallback.reason, []).append(fallback)
    rows = [
        (some_of([x.name for x in group], names), reason, f"{len(group):,}")
        for reason, group in groups.items()
    ]
    return Table("Not on the NPU", ("Not on the NPU", "Reason", ">Nodes"), rows)


def moved_layers(report: Report) -> Table:
    budget = report.quantization.budget if report.quantization else None
    moved = budget.moved if budget else []
    rows = [(m.name, treatment_name(m.before), treatment_name(m.after)) for m in moved]
    return Table("Moved to meet the budget", ("Layer", "From", "To"), rows)


def interface(report: Report) -> Table:
    coded = report.quantization.interface if report.quantization else None
    sides = {"input": coded.inputs, "output": coded.outputs} if coded else {}
    rows = [
        (name, side, codes.dtype, f"{codes.scale:.9g}", str(codes.zero_point))
        for side, tensors in sides.items()
        for name, codes in tensors.items()
    ]
    columns = ("Tensor", "Role", "Type", ">Scale", ">Zero point")
    return Table("Quantized interface", columns, rows, note="value = (code - zero point) * scale")


def changed_samples(report: Report) -> Table:
    changes = report.changes
    if changes.total is None:
        rows = [(sample.name, quantity(sample.sqnr_db, "dB")) for sample in changes.listed[:10]]
        return Table("Samples furthest from float", ("Sample", ">SQNR"), rows)
    labelled = any(sample.label is not None for sample in changes.listed)
    answers = [
        (
            sample.name,
            *([sample.effect or "", sample.label or ""] if labelled else []),
            sample.float or "",
            sample.quantized or "",
            quantity(sample.sqnr_db, "dB"),
        )
        for sample in changes.listed
    ]
    columns = (
        "Sample",
        *(["Effect", "Label"] if labelled else []),
        "Float",
        wording.precision(report).title(),
        ">SQNR",
    )
    tones = {(row, 1): EFFECT_TONES.get(s.effect, "plain") for row, s in enumerate(changes.listed)}
    shown = f" The worst {len(answers)} are listed." * (changes.total > len(answers))
    table = Table("Samples that changed", columns, answers, tones, changes_sentence(report) + shown)
    return table if any(x.sqnr_db is not None for x in changes.listed) else table.without("SQNR")


def changes_sentence(report: Report) -> str:
    changes = report.changes
    if changes.total is None:
        return ""
    bad, good = ("worse", "better") if "words_changed" in report.metrics else ("wrong", "right")
    effects = f": {changes.broke} became {bad}, {changes.fixed} became {good}"
    return (
        f"{changes.total:,} of {plural(changes.answers or report.data.samples, 'answer')} changed"
        f"{effects if changes.broke or changes.fixed else ''}."
    )


def plan_sentences(report: Report) -> list[str]:
    made, found = report.quantization, []
    if made and made.layers:
        counts = Counter(layer.treatment for layer in made.layers).most_common()
        found.append(f"Layers: {', '.join(f'{n} {treatment_name(t)}' for t, n in counts)}.")
    latency = report.latency
    if report.npu:
        found += wording.npu_sentences(report.npu)
    elif latency and (latency.onnxruntime_ms or 0) > latency.float_ms:
        found.append("In ONNX Runtime on this machine, this file is slower than the float model.")
    budget = made.budget if made else None
    if budget and not budget.samples_searched:
        outcome = "holds, so nothing was searched" if budget.met else "was not met"
        found.append(f"The budget ({budget.target}) {outcome}.")
    elif budget:
        found.append(
            f"The budget ({budget.target}) was {'met' if budget.met else 'not met'} with "
            f"{plural(len(budget.moved), 'layer')} moved; the search used "
            f"{plural(budget.samples_searched, 'sample')} and the report "
            f"{budget.samples_reported:,} others."
        )
    return found


def provenance(report: Report) -> Table:
    made, data = report.quantization, report.data
    rows = [
        (f"{role} model", f"{model.path}  sha256:{model.sha256}")
        for role, model in (("Float", report.models.float), ("Quantized", report.models.quantized))
    ]
    if data.fingerprint:
        rows.append(("Data", f"{data.source or 'arrays'}  fingerprint:{data.fingerprint}"))
    if made and (calibration := made.calibration):
        digest = f"  sha256:{calibration.sha256}" if calibration.sha256 else ""
        rows.append(("Calibration", plural(calibration.samples, "sample") + digest))
    for title, options in (
        ("Quantization", made.options if made else {}),
        ("Options", report.options),
    ):
        if options:
            rows.append((title, _settings(options)))
    batch = f", batch size {data.batch_size}" if data.batch_size else ""
    rows.append(("Engine", wording.engine(report) + batch))
    rows.append(("Versions", ", ".join(f"{name} {v}" for name, v in report.versions.items())))
    return Table("To reproduce this run", ("", ""), rows)


def treatment_name(treatment: str) -> str:
    names = {"static": "static int8", "dynamic": "dynamic int8", "weight_only": "weight-only"}
    names["static16"] = "static 16-bit"
    return names.get(treatment, treatment.replace("_", " "))


def _settings(options: Mapping[str, object]) -> str:
    given = {name: value for name, value in options.items() if value not in (None, [])}
    return ", ".join(f"{name}={json.dumps(v, ensure_ascii=False)}" for name, v in given.items())


def _outcome(gate: GateResult) -> tuple[str, Tone]:
    if not gate.passed:
        return "FAIL" if gate.decided else "FAIL?", "bad"
    return ("pass", "good") if gate.decided else ("pass?", "doubt")


def _channel(output: OutputResult) -> str:
    index = "" if output.worst_channel is None else f" (at {output.worst_channel})"
    return quantity(output.worst_channel_sqnr_db, "dB") + index


def _agreement(output: OutputResult) -> str:
    return (
        "-"
        if output.agreement is None
        else f"{percent(output.agreement)} ({output.agreement_kind})"
    )
