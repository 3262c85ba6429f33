"""A report for the terminal. Every string is `Text`, so no name can act as markup."""

from collections.abc import Iterator

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from qtool.report import tables, wording
from qtool.report.schema import Report
from qtool.report.wording import printable

_STYLES = {"good": "bold green", "bad": "bold red", "doubt": "bold yellow", "plain": "bold"}


class Summary:
    """Print one with a rich console. The verdict comes last, where a log is read."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        report, fancy = self._report, console.is_terminal and not options.ascii_only
        models = report.models
        yield Text(printable(f"{models.float.path} -> {models.quantized.path}"), "bold")
        yield Text(printable(wording.basis(report)), "dim")
        for table in (
            tables.metrics(report),
            tables.outputs(report).first(8),
            tables.layer_costs(report).first(15),
            tables.left_in_float(report).first(5),
            tables.moved_layers(report).first(10),
            tables.interface(report),
            tables.gates(report),
        ):
            if table.rows:
                yield Text()
                yield from _drawn(table, fancy)
        if facts := list(
            filter(None, [tables.changes_sentence(report), *tables.plan_sentences(report)])
        ):
            yield Text()
            yield from (Text(printable(fact)) for fact in facts)
        if report.next_steps:
            yield Text("\nNext", "bold")
            yield from (Text(f"- {printable(step)}") for step in report.next_steps)
        verdict = wording.verdict(report)
        yield Text.assemble(
            "\n", (verdict.word, _STYLES[verdict.tone]), ": ", printable(verdict.reason)
        )


def _drawn(table: tables.Table, fancy: bool) -> Iterator[RenderableType]:
    drawn = RichTable(box=box.SIMPLE_HEAD if fancy else None, show_edge=False, pad_edge=False)
    for index, (name, numbers) in enumerate(table.headings):
        # The first heading stands in for a title.
        heading = Text(name if index or name not in ("Layers", "Layer") else table.title)
        drawn.add_column(heading, justify="right" if numbers else "left", overflow="fold")
    for row, cells in enumerate(table.rows):
        tones = (table.tones.get((row, column), "") for column in range(len(cells)))
        drawn.add_row(
            *(Text(printable(c), _STYLES.get(t, "")) for c, t in zip(cells, tones, strict=True))
        )
    yield drawn
    if table.note:
        yield Text(table.note, "dim")
