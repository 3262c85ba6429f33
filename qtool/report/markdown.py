"""A report for a pull request or a job summary."""

import re

from qtool.report import tables, wording
from qtool.report.schema import Report

_MARKS = {"good": "✅", "bad": "❌", "doubt": "⚠️", "plain": "📏"}
# Markdown's own syntax, and what GitHub and GitLab turn into mentions, emoji, maths and links.
_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
_LINKED = re.compile(r"@(?=\w)|[#!](?=\d)|:(?=//|[\w+-]+:)|(?<=www)\.")


def render(report: Report) -> str:
    verdict, models = wording.verdict(report), report.models
    blocks = [
        f"## {_MARKS[verdict.tone]} qtool: {verdict.word}",
        f"Verdict: {_text(verdict.reason)}",
        _text(
            f"Model {models.quantized.path} against {models.float.path}. {wording.basis(report)}"
        ),
        *(f"> **Warning:** {_text(warning)}" for warning in report.warnings),
    ]
    for table in (
        tables.gates(report),
        tables.metrics(report),
        tables.outputs(report).first(10),
        tables.baseline(report).first(20),
    ):
        if table.rows:
            blocks += [f"### {table.title}", _table(table)]
    blocks += map(_text, tables.plan_sentences(report))
    if report.inferred:
        blocks += ["### What qtool inferred", "\n".join(f"- {_text(s)}" for s in report.inferred)]
    if report.next_steps:
        blocks += ["### What to try next", "\n".join(f"- {_step(s)}" for s in report.next_steps)]
    for table in (
        tables.classes(report).first(20),
        tables.layer_costs(report).first(20),
        tables.left_in_float(report).first(20),
        tables.off_npu(report.npu).first(20),
        tables.moved_layers(report).first(20),
        tables.interface(report),
        tables.changed_samples(report),
        tables.provenance(report),
    ):
        if table.rows:
            blocks.append(
                f"<details><summary>{table.title}</summary>\n\n{_table(table)}\n\n</details>"
            )
    return "\n\n".join(blocks) + "\n"


def _table(table: tables.Table) -> str:
    lines = [
        [name for name, _ in table.headings],
        ["--:" if numbers else "---" for _, numbers in table.headings],
        *([_text(cell) for cell in row] for row in table.rows),
    ]
    note = f"\n\n{_text(table.note)}" if table.note else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + note


def _text(text: str) -> str:
    escaped = _SYNTAX.sub(lambda found: "\\" + found[0], wording.printable(text))
    return _LINKED.sub(lambda found: found[0] + "<!---->", escaped)


def _step(step: str) -> str:
    parts = wording.code_spans(step)
    return "".join(f"`{wording.printable(part)}`" if code else _text(part) for part, code in parts)
