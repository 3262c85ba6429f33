"""A report as JUnit XML, with one test case for each gate."""

from pathlib import PurePath
from xml.etree import ElementTree

from qtool.report import wording
from qtool.report.schema import Report
from qtool.report.wording import printable


def render(report: Report) -> str:
    failures = sum(not gate.passed for gate in report.gates)
    counts = {"tests": str(len(report.gates)), "failures": str(failures), "errors": "0"}
    # Named after the float model, which keeps its name when the result is rejected.
    name = printable(f"qtool.{PurePath(report.models.float.path).stem}")
    root = ElementTree.Element("testsuites", counts, name="qtool")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, skipped="0")
    properties = ElementTree.SubElement(suite, "properties")
    for role, model in report.models:
        ElementTree.SubElement(properties, "property", name=f"{role}_sha256", value=model.sha256)
    for gate in report.gates:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(gate.name))
        lines = [wording.gate_sentence(gate)] + [wording.doubt(gate, report)] * (not gate.decided)
        text = "\n".join(map(printable, lines))
        if gate.passed:
            ElementTree.SubElement(case, "system-out").text = text
        else:
            ElementTree.SubElement(case, "failure", message=printable(lines[0])).text = text
    ElementTree.SubElement(suite, "system-out").text = printable(wording.basis(report))
    ElementTree.SubElement(suite, "system-err").text = "\n".join(map(printable, report.warnings))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
