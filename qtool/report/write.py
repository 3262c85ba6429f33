"""Writing a report in the format that its file's extension names."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from qtool.errors import QtoolError
from qtool.files import check_output, write_atomically
from qtool.report import html, junit, markdown
from qtool.report.gallery import Card
from qtool.report.schema import Report


def as_document(report: Report) -> dict[str, Any]:
    """Plain data for JSON, with the verdict first."""
    document = report.model_dump()
    return {key: document[key] for key in ("schema_version", "passed", "gates")} | document


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema = Report.model_json_schema(mode="serialization")
    schema["required"] += ["schema_version", "gates", "metrics", "outputs"]
    return json.dumps(dialect | schema, indent=2)


def _json(report: Report) -> str:
    return json.dumps(as_document(report), indent=2, allow_nan=False) + "\n"


_FORMATS: dict[str, Callable[[Report], str]] = {
    ".json": _json,
    ".html": html.render,
    ".md": markdown.render,
    ".xml": junit.render,
}


def check_report_paths(paths: Iterable[Path], inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, a report that could not be written."""
    for path in paths:
        _renderer(path)
        check_output(path, inputs)


def write_report(report: Report, path: Path, gallery: Sequence[Card] = ()) -> None:
    """Only an HTML page shows the samples of the `gallery`."""
    render = _renderer(path)
    write_atomically(
        path, html.render(report, gallery) if render is html.render else render(report)
    )


def _renderer(path: Path) -> Callable[[Report], str]:
    if path.suffix.lower() not in _FORMATS:
        raise QtoolError(
            f"The report {path} has no known extension. Use .json, .html, .md or .xml (JUnit)."
        )
    return _FORMATS[path.suffix.lower()]
