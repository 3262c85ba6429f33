"""How `eval` and `quantize` end."""

from typing import TYPE_CHECKING

import click

from qtool.cli import console

if TYPE_CHECKING:
    from qtool.report.schema import Report

GATE_FAILED = 1

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the JSON report in place of the summary."
)


def conclude(report: "Report", as_json: bool) -> None:
    """Print the report, and exit with its verdict."""
    from qtool.report.terminal import Summary
    from qtool.report.write import as_document

    if as_json:
        console.print_json(as_document(report))
    else:
        console.out.print(Summary(report), crop=False)
    if not report.passed:
        click.get_current_context().exit(GATE_FAILED)
