"""What a script and a person are told about a bad model, from the real commands."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from qtool.cli import main
from qtool.evaluation import runners
from qtool.report.wording import code_spans
from tests.fragile import labelled, miss_the_fault, perceptron, samples


def run(line):
    return CliRunner().invoke(main, shlex.split(line))


def report(name="out"):
    return json.loads(Path(f"{name}.report.json").read_text())


def commands_in(steps):
    spans = (span for step in steps for span in code_spans(step))
    return [text.removeprefix("qtool ") for text, _ in spans if text.startswith("qtool ")]


@pytest.fixture(autouse=True)
def in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron(Path("fragile.onnx"), "weights")
    np.savez("calib.npz", **samples(64))
    np.savez("eval.npz", **labelled(perceptron(Path("sound.onnx")), 200))


def test_a_collapsed_model_is_rejected_unless_that_is_allowed():
    Path("out.onnx").write_text("the good model")
    line = "quantize fragile.onnx --data calib.npz -o out.onnx --report r.xml --confidence 0.99"
    line += " --min-int8-share 100%"  # or the fragile layer would stay float
    result = run(line)
    assert (result.exit_code, report()["passed"], report()["collapsed"]) == (1, False, True)
    assert result.stdout.splitlines()[-1].startswith("FAILED: The quantized model has collapsed")
    assert Path("out.onnx").read_text() == "the good model"
    cases = ElementTree.parse("r.xml").iter("testcase")
    assert [case.get("name") for case in cases if case.find("failure") is not None] == ["collapse"]
    assert run("eval fragile.onnx out.rejected.onnx --data calib.npz").exit_code == 1

    assert run(f"{line} --allow-collapse").exit_code == 0
    assert (report()["passed"], report()["collapsed"]) == (True, True)
    assert Path("out.onnx").read_bytes() == Path("out.rejected.onnx").read_bytes()
    refused = run("eval fragile.onnx out.onnx --data calib.npz --baseline out.report.json")
    assert (refused.exit_code, "report of a collapsed model" in refused.stderr) == (2, True)


def test_a_file_that_is_worse_in_onnx_runtime_is_judged_there(monkeypatch):
    line = "quantize sound.onnx --data calib.npz --min-sqnr 25 --no-search -o out.onnx"
    assert run(line).exit_code == 0
    assert (report()["judged_in"], list(report()["runtimes"])) == (
        "qtool",
        ["qtool", "onnxruntime"],
    )
    opened = runners.open_file_in_ort

    def saturating(file, **options):
        stock = opened(file, **options)
        return SimpleNamespace(run=lambda feeds: {"y": stock.run(feeds)["y"] * 0.9})

    monkeypatch.setattr(runners, "open_file_in_ort", saturating)
    result, found = run(line), report()
    assert (result.exit_code, found["judged_in"]) == (1, "onnxruntime")
    assert found["outputs"]["y"]["sqnr_db"] == pytest.approx(20, abs=1)
    assert found["runtimes"]["qtool"]["passed"]
    assert "The runtimes disagree" in result.stderr


def test_samples_counts_the_calibration_and_eval_samples_the_verdict():
    line = "quantize sound.onnx --data calib.npz --eval-data eval.npz --samples 20 -o out.onnx"
    for more, count in (("", 200), ("--eval-samples 50", 50)):
        assert run(f"{line} {more}").exit_code == 0
        assert report()["data"]["samples"] == count
        assert report()["quantization"]["calibration"]["samples"] == 20
    result = run("eval sound.onnx out.onnx --data eval.npz --samples 20 --eval-samples 50 --json")
    assert json.loads(result.stdout)["data"]["fingerprint"] == report()["data"]["fingerprint"]


def test_junit_cases_have_distinct_names_and_a_time():
    gates = "--max-drop 20 --max-drop 30% --min-metric top1=50% --report r.xml"
    assert run(f"quantize sound.onnx --data eval.npz -o out.onnx {gates}").exit_code == 0
    cases = list(ElementTree.parse("r.xml").iter("testcase"))
    names = [case.get("name") for case in cases]
    assert names == ["max-drop top1", "max-drop top1 (2)", "min-metric top1", "collapse"]
    assert all(float(case.get("time")) > 0 for case in cases)


def test_each_suggested_command_runs_as_printed(monkeypatch):
    miss_the_fault(monkeypatch)
    monkeypatch.setattr(  # and only a budget is searched for
        "qtool.api.quantize.sought", lambda gates, _: replace(gates, allow_collapse=True)
    )
    Path("my reader.py").write_text(
        "import numpy\ndef rows(path):\n    yield numpy.loadtxt(path, 'f4')\n"
    )
    np.savetxt("my rows.dat", samples(48)["x"])
    data = "--data 'my rows.dat' --loader 'my reader.py:rows' --per-tensor --exclude fc0"
    assert run(f"quantize fragile.onnx {data} -o out.onnx").exit_code == 1
    evaluation, *others = commands_in(report()["next_steps"])
    assert evaluation.startswith("eval fragile.onnx out.rejected.onnx")
    result = run(f"{evaluation} --json")
    assert result.exit_code == 1, result.output
    assert "`--exclude fc2`" in json.loads(result.stdout)["next_steps"][0]
    assert [run(command).exit_code for command in others] == [1, 0]
    assert report()["quantization"]["options"]["per_channel"] is False


def test_wrong_preprocessing_is_met_with_advice_to_calibrate_again():
    np.savez("dim.npz", x=samples(64)["x"] / 255)
    line = "quantize sound.onnx --data dim.npz --eval-data eval.npz --activations static"
    assert run(f"{line} -o out.onnx").exit_code == 1
    (step,) = report()["next_steps"]
    assert "calibrate and quantize again" in step


@pytest.mark.parametrize("kind", ["json", "html", "md", "xml"])
def test_every_report_holds_the_warnings_and_what_was_inferred(kind):
    line = "quantize sound.onnx --data calib.npz --eval-data eval.npz --preset imagenet"
    assert run(f"{line} -o out.onnx --quiet --report r.{kind}").exit_code == 0
    text = Path(f"r.{kind}").read_text(encoding="utf-8")
    assert "holds neither images nor audio" in text
    assert "is judged as classification" in text
