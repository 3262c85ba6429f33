"""A report for the terminal. Every string is `Text`, so no name can act as markup."""

from collections.abc import Iterator

from rich import box
from rich.console import Console, ConsoleOptions
from rich.table import Table as RichTable
from rich.text import Text

from qtool.report import tables, wording
from qtool.report.schema import Report
from qtool.report.wording import printable

_STYLES = {"good": "bold green", "bad": "bold red", "doubt": "bold yellow", "plain": "bold"}


class Summary:
    """Print one with `crop=False`. The verdict comes last, where a log is read."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        report, models = self._report, self._report.models
        narrow = options.max_width < 100
        yield _line(f"{models.float.path} -> {models.quantized.path}", "bold")
        yield _line(wording.basis(report), "dim")
        if report.inferred:
            yield _line(f"Inferred: {' '.join(report.inferred)}", "dim")
        for table in (
            tables.metrics(report),
            tables.outputs(report).first(8),
            tables.baseline(report).first(16),
            tables.layer_costs(report).without("Operator", *["Accumulated"] * narrow).first(15),
            tables.left_in_float(report, names=1).without("Operator").first(5),
            tables.off_npu(report.npu, names=1).first(5),
            tables.moved_layers(report).first(10),
            tables.interface(report),
            tables.gates(report).without("Measures"),
        ):
            if table.rows:
                yield Text()
                yield from _drawn(table, console, options)
        facts = [tables.changes_sentence(report), *tables.plan_sentences(report)]
        if any(facts):
            yield Text()
            yield from map(_line, filter(None, facts))
        if report.next_steps:
            yield Text("\nNext", "bold")
            yield from (_line(f"- {step}") for step in report.next_steps)
        verdict = wording.verdict(report)
        last = _line(f"{verdict.word}: {verdict.reason}")
        last.stylize(_STYLES[verdict.tone], 0, len(verdict.word))
        yield from (Text(), last)


def _line(text: str, style: str = "") -> Text:
    """Unwrapped, so that a command can be copied and a log searched."""
    return Text(printable(text), style, no_wrap=True, overflow="ignore")


def _drawn(table: tables.Table, console: Console, options: ConsoleOptions) -> Iterator[Text]:
    ruled = console.is_terminal and not options.ascii_only
    drawn = RichTable(box=box.SIMPLE_HEAD if ruled else None, show_edge=False, pad_edge=False)
    for name, numbers in table.headings:
        heading = Text(table.title if name in ("Layers", "Layer") else name)
        drawn.add_column(heading, justify="right" if numbers else "left", overflow="fold")
    for row, cells in enumerate(table.rows):
        styles = (_STYLES.get(table.tones.get((row, at), ""), "") for at in range(len(cells)))
        drawn.add_row(*map(Text, map(printable, cells), styles))
    for segments in console.render_lines(drawn, options, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        yield line
    if table.note:
        yield _line(table.note, "dim")
