import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from qtool import QtoolError
from qtool.report import html, junit, markdown, wording
from qtool.report.schema import Report
from qtool.report.terminal import Summary
from qtool.report.write import check_report_paths, json_schema, write_report
from tests.report.sample import SAMPLE, sample_report

SCHEMA = Path(__file__).parents[2] / "docs" / "report.schema.json"
ODD = '<img src=x> [red]a[/] |*b*| `c` "&amp;" @team www.a.test'


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data


def renamed(name):
    """The sample with `name` added to every file, layer, tensor, output and sample name."""
    document = json.loads(SAMPLE.read_text())
    changed = {
        "position": 0,
        "name": "logits",
        "label": "logits",
        "float": "logits",
        "effect": "broke",
    }
    document["changes"] |= {"total": 1, "listed": [changed]}
    document["gates"][2] |= {"name": "min-sqnr logits", "subject": "logits"}
    document["warnings"] = document["next_steps"] = ["about logits"]
    escaped = json.dumps(name)[1:-1]
    text = re.sub(
        r"logits|image|MatMul|\.onnx|\.npz", lambda m: m[0] + escaped, json.dumps(document)
    )
    return Report.model_validate_json(text)


def on_terminal(report, **options):
    console = Console(file=io.StringIO(), **{"width": 400, **options})
    console.print(Summary(report), crop=False)
    return console.file.getvalue()


def as_html(markdown_text):
    return MarkdownIt("commonmark").enable("table").render(markdown_text)


def test_the_published_schema_is_current_and_fits_old_and_new_reports(tmp_path):
    published = json.loads(SCHEMA.read_text())
    assert published == json.loads(json_schema()), "docs/reports.md says how to generate it again"
    write_report(sample_report(), tmp_path / "r.JSON")
    for path in (SAMPLE, tmp_path / "r.JSON"):
        jsonschema.validate(json.loads(path.read_text()), published)


def test_the_page_is_self_contained_and_in_order():
    markup = html.render(sample_report())
    page = Page(markup)
    assert not any(tag in ("script", "link") or {"src", "href"} & set(a) for tag, a in page.tags)
    assert not re.search(r"url\(|@import", markup)
    headings = re.findall(r"<h[12]>(.*?)</h", markup)
    assert headings[:3] == ["Failed", "Gates", "Float against int8"]
    assert set(headings) >= {
        "Layer sensitivity",
        "Activation ranges",
        "What stayed float",
        "Samples that changed",
        "What to try next",
        "To reproduce this run",
    }
    assert sample_report().models.quantized.sha256 in page.text


@pytest.mark.parametrize("render", [html.render, lambda r: as_html(markdown.render(r))])
def test_names_stay_text_in_html_and_markdown(render):
    plain, odd = Page(render(renamed("NAME"))), Page(render(renamed(ODD + "\n# x")))
    assert [t for t in odd.tags if t[0] != "wbr"] == [t for t in plain.tags if t[0] != "wbr"]
    assert odd.text.count("<img src=x>") == plain.text.count("NAME") > 10
    assert ODD in odd.text


def test_markdown_mentions_nobody():
    assert not re.search(r"@team|www\.a", markdown.render(renamed(ODD)))


def test_names_stay_text_on_the_terminal():
    text = on_terminal(renamed(ODD + "\x1b[2J"))
    assert ODD + r"\x1b[2J" in text
    assert "\x1b" not in text


def test_logs_get_plain_ascii_lines_with_the_verdict_last():
    text = on_terminal(sample_report(), width=80)
    assert text.isascii()
    assert " \n" not in text
    assert text.splitlines()[-1].startswith("FAILED: 1 of 4 gates failed. Size against float is")


def test_junit_has_one_case_for_each_gate():
    report = renamed(ODD + "\x00")
    suite = ElementTree.fromstring(junit.render(report).encode()).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "1")
    assert [case.find("failure") is None for case in suite.iter("testcase")] == [
        gate.passed for gate in report.gates
    ]
    assert ODD in suite.find("testcase/failure").get("message")


def test_a_near_miss_shows_the_digits_that_decide_it():
    gate = sample_report().gates[2].model_copy(update={"value": 30.0004})
    assert wording.gate_sentence(gate).endswith("is 30.0004%; the limit is at most 30%.")


def test_reports_that_cannot_be_written_are_refused_early(tmp_path):
    (tmp_path / "old.json").touch()
    for name, message in (("r.txt", "no known extension"), ("old.json", "also an input")):
        with pytest.raises(QtoolError, match=message):
            check_report_paths([tmp_path / name], [tmp_path / "old.json"])
