"""qtool's rules against Qualcomm's own library."""

import json

import onnx
import pytest
from click.testing import CliRunner

import qtool
from qtool import qnn
from qtool.cli import main
from qtool.graph.npu import detours
from tests.engine.models import SAMPLE_MODELS
from tests.npu.branches import OPERATORS, PITFALLS, side_by_side
from tests.npu.kit import needs_simulator, planned
from tests.quantization.kinds import KINDS

pytestmark = needs_simulator


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_the_sample_models(tmp_path, name):
    model, output = SAMPLE_MODELS / name / "model.onnx", tmp_path / "npu.onnx"
    made = qtool.quantize(model, output, data=model.with_name("calib.npz"), target="qnn")
    assert (made.passed, made.npu.source, made.npu.faults) == (True, "library", [])
    data = model.with_name("eval.npz")
    arguments = ["eval", model, output, "--data", data, "--eval-samples", "12", "--engine", "qnn"]
    result = CliRunner().invoke(main, [*map(str, arguments), "--min-sqnr", "38", "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["engine"]["name"] == "qnn"
    assert report["npu"]["fallbacks"] == report["npu"]["in_float16"] == []
    assert report["npu"]["eight_bit_fraction"] > 0.5


@pytest.mark.parametrize(("bits", "least_db"), [("8", 22), ("16", 34)])
@pytest.mark.parametrize("branches", [OPERATORS, PITFALLS], ids=["operators", "pitfalls"])
def test_every_branch_runs_there_and_is_right(tmp_path, branches, bits, least_db):
    result = planned(tmp_path, *side_by_side(branches), bits)
    assert result.placement.fallbacks == []
    assert {name: db for name, db in result.sqnrs(on_npu=True).items() if db < least_db} == {}


@pytest.mark.parametrize(
    "name",
    [
        "attention_under_infinite_masks",
        "boxes_joined_to_scores",
        "silu_split_concat_resize",
        "squeeze_and_excite",
        "tied_embedding",
    ],
)
def test_mixed_widths(tmp_path, name):
    assert min(planned(tmp_path, *KINDS[name]()).sqnrs(on_npu=True).values()) > 30


def test_a_file_that_only_the_npu_gets_wrong_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(detours, "_resize_whole_pixels", lambda new, node: None)
    model, data = side_by_side({"resized": PITFALLS["fractional_resize"]})
    onnx.save(model, source := tmp_path / "float.onnx")
    output, options = tmp_path / "npu.onnx", {"data": data, "target": "qnn", "search": False}
    report = qtool.quantize(source, output, **options)
    assert report.lowest_sqnr_db > 30
    assert not report.passed
    assert not output.exists()
    assert report.npu.faults == report.collapse_signs
    assert "'of_resized' has" in report.npu.faults[0]
    assert qtool.quantize(source, output, engine="onnxruntime", **options).passed


def test_a_crash_of_the_compiler_is_a_verdict(tmp_path, monkeypatch):
    if not qnn.is_simulated():
        pytest.skip("the crash is known only of the simulator")
    monkeypatch.setattr("qtool.quantization.emit.npu.crashes_at_16_bits", lambda node: False)
    model, data = side_by_side({"wide": PITFALLS["wide_layer_of_one_tap"]})
    onnx.save(model, source := tmp_path / "float.onnx")
    options = {"data": data, "target": "qnn", "activation_bits": "16", "search": False}
    report = qtool.quantize(source, tmp_path / "npu.onnx", **options)
    assert (report.passed, report.npu.faults) == (False, ["it crashes in Qualcomm's simulator"])
