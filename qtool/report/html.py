"""A report as one page that needs no script and no network."""

from collections.abc import Sequence
from typing import Any

from qtool.report import charts, tables, wording
from qtool.report.gallery import Card
from qtool.report.schema import Report


def render(report: Report, gallery: Sequence[Card] = ()) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qtool.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    page = environment.get_template("report.html")
    modules = {"charts": charts, "tables": tables, "wording": wording}
    return page.render(report=report, gallery=gallery, **modules) + "\n"


def _shown(value: Any) -> Any:
    if type(value) is str:
        return wording.printable(value)
    return round(value, 2) if isinstance(value, float) else value
