"""A report as one page that needs no script and no network."""

from typing import Any

from qtool.report import charts, tables, wording
from qtool.report.schema import Report


def render(report: Report) -> str:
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
    return page.render(report=report, charts=charts, tables=tables, wording=wording) + "\n"


def _shown(value: Any) -> Any:
    if type(value) is str:
        return wording.printable(value)
    return round(value, 2) if isinstance(value, float) else value
