"""A report as JUnit XML, with one test case for each gate."""

from collections import Counter
from pathlib import PurePath
from xml.etree import ElementTree

from qtool.evaluation.gates import COLLAPSE
from qtool.report import wording
from qtool.report.schema import Report
from qtool.report.wording import printable


def render(report: Report) -> str:
    failures = sum(not gate.passed for gate in report.gates)
    counts = {"tests": str(len(report.gates)), "failures": str(failures), "errors": "0"}
    counts["time"] = f"{report.seconds:.3f}"
    # A rejected model keeps its cases' names, so that a CI system can follow them between runs.
    model = PurePath(report.models.quantized.path).with_suffix("").as_posix()
    name = printable(f"qtool.{report.command}.{model.removesuffix('.rejected')}")
    root = ElementTree.Element("testsuites", counts, name="qtool")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, skipped="0")
    properties = ElementTree.SubElement(suite, "properties")
    for role, file in report.models:
        ElementTree.SubElement(properties, "property", name=f"{role}_sha256", value=file.sha256)
    seen: Counter[str] = Counter()
    for gate in report.gates:
        seen[gate.name] += 1
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname=name,
            name=printable(gate.name + f" ({seen[gate.name]})" * (seen[gate.name] > 1)),
            time=f"{report.seconds / len(report.gates):.3f}",  # one run serves them all
        )
        finding = wording.collapse_sentence(report) if gate.name == COLLAPSE else ""
        lines = [finding or wording.gate_sentence(gate)]
        lines += [wording.doubt(gate, report)] * (not gate.decided)
        text = "\n".join(map(printable, lines))
        if gate.passed:
            ElementTree.SubElement(case, "system-out").text = text
        else:
            ElementTree.SubElement(case, "failure", message=printable(lines[0])).text = text
    facts = (wording.basis(report), *report.inferred)
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, facts))
    ElementTree.SubElement(suite, "system-err").text = "\n".join(map(printable, report.warnings))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
