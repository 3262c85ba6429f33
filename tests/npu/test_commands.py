"""The commands around `--target qnn`, on a machine without Qualcomm's library."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import qtool
from qtool import QtoolError, qnn
from qtool.cli import main
from tests.engine.models import oracle, parse, scales, sqnr_db, weights
from tests.quantization.kinds import KINDS, SAME, between_convs
from tests.quantization.kit import kernel, normal, quantized


@pytest.fixture(autouse=True)
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    monkeypatch.setattr(qnn, "_devices", qnn._devices.__wrapped__)


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


def saved(folder, model, data):
    onnx.save(model, folder / "float.onnx")
    np.savez(folder / "data.npz", **data)
    return folder / "float.onnx", folder / "data.npz"


def shape_of_input(path):
    return [size.dim_value for size in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]


def test_a_node_that_falls_back_is_named(tmp_path):
    model, data = between_convs("z = Softsign(a)")
    model.graph.node[1].name = "strange"
    source, samples = saved(tmp_path, model, data)
    result = run(
        "quantize", source, "--data", samples, "--target", "qnn", "-o", tmp_path / "q.onnx"
    )
    assert result.exit_code == 0, result.output
    assert "strange cannot run on the NPU: the NPU is not known to run Softsign" in result.stderr
    assert "2 of 3 nodes run on the NPU" in result.stdout
    report = json.loads((tmp_path / "q.report.json").read_text())
    assert [node["name"] for node in report["npu"]["fallbacks"]] == ["strange"]
    assert (report["npu"]["mac_fraction"], report["latency"]) == (1, None)
    for path in (source, tmp_path / "q.onnx"):
        found = json.loads(run("inspect", path, "--target", "qnn", "--json").stdout)
        assert found["npu"]["fallbacks"] == report["npu"]["fallbacks"]


def test_shapes_come_from_the_data_or_the_flag(tmp_path):
    text = f"(float[N,8,H,W] x) => (float[N,8,H,W] y) {{ y = Conv{SAME}(x, K) }}"
    model, data = parse(text, K=kernel(8, 8, 3, 3)), {"x": normal(12, 8, 6, 5)}
    result = quantized(tmp_path, model, data, target="qnn")
    assert shape_of_input(result.path) == [1, 8, 6, 5]
    assert any("takes only x: float32[1, 8, 6, 5]" in line for line in result.report.inferred)
    batched = quantized(tmp_path, model, data, target="qnn", shape=["N=4"])
    assert shape_of_input(batched.path) == [4, 8, 6, 5]
    with pytest.raises(QtoolError, match="The data does not fit --shape"):
        quantized(tmp_path, model, data, target="qnn", shape=["H=7"])


def test_a_calibration_and_a_saved_plan_give_the_same_bytes(tmp_path):
    source, data = saved(tmp_path, *KINDS["silu_split_concat_resize"]())
    plan, files = tmp_path / "plan.json", [tmp_path / f"{n}.onnx" for n in range(3)]
    qtool.quantize(source, files[0], data=data, target="qnn", save_plan=plan)
    qtool.quantize(source, files[1], calibration=qtool.calibrate(source, data), target="qnn")
    qtool.quantize(source, files[2], data=data, plan=plan)
    assert len({file.read_bytes() for file in files}) == 1
    assert "static16" in plan.read_text()


def test_a_budget_widens_more(tmp_path):
    model, data = KINDS["residual_block"]()
    default = quantized(tmp_path, model, data, target="qnn").report
    goal = default.lowest_sqnr_db + 2
    report = quantized(tmp_path, model, data, target="qnn", min_sqnr=goal).report
    assert report.passed
    assert report.npu.eight_bit_fraction < default.npu.eight_bit_fraction


@pytest.mark.parametrize("target", ["cpu", "qnn"])
def test_the_engine_runs_16_bits_and_counts_them_as_float(tmp_path, target):
    model, data = KINDS["residual_block"]()
    narrow = quantized(tmp_path, model, data, target=target, activation_bits="8")
    wide = quantized(tmp_path, model, data, target=target, activation_bits="16")
    assert wide.treatments == ["static16"] * 3
    assert wide.sqnr_db() > narrow.sqnr_db() + 5
    assert (narrow.report.coverage.int8_mac_fraction, wide.report.coverage.int8_macs) == (1, 0)


def test_a_quantized_interface(tmp_path):
    model, data = KINDS["residual_block"]()
    result = quantized(tmp_path, model, data, target="qnn", output_type="uint8")
    codes, feeds = result.report.quantization.interface.outputs["y"], {"x": data["x"][:1]}
    real = (qtool.Session(result.path).run(feeds)["y"] - np.float32(codes.zero_point)) * codes.scale
    assert sqnr_db(oracle(model, feeds)["y"], real) > 30


def test_what_is_missing_is_named(tmp_path):
    source, data = saved(tmp_path, *KINDS["residual_block"]())
    with pytest.raises(QtoolError, match="Add --data or --calibration"):
        qtool.quantize(source, tmp_path / "q.onnx", target="qnn")
    qtool.quantize(source, tmp_path / "q.onnx", data=data, target="qnn")
    result = run("eval", source, tmp_path / "q.onnx", "--data", data, "--engine", "qnn")
    assert result.exit_code == 2
    assert "need onnxruntime-qnn" in result.stderr
    old = Path(__file__).parents[1] / "calibration" / "fixtures"
    options = {"calibration": old / "version-1.calib", "target": "qnn"}
    with pytest.raises(QtoolError, match="Give --data in place of --calibration"):
        qtool.quantize(old / "model.onnx", tmp_path / "old.onnx", **options)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"zy": np.uint8(128)}, "differ in width"),
        ({"ws": scales(4) * np.float32([1e-9, 1, 1, 1])}, "scale is so small"),
        ({"low": -1.0}, "may drop a Clip"),
    ],
)
def test_another_tools_file_is_checked(tmp_path, changes, reason):
    text = """(float[1,8,2,2] x) => (float[1,4,2,2] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        k = DequantizeLinear<axis=0>(w, ws, wz)  c = Conv(d, k)
        e = QuantizeLinear(c, s, zy)  f = DequantizeLinear(e, s, zy)  r = Clip(f, low)
        g = QuantizeLinear(r, s, zy)  y = DequantizeLinear(g, s, zy) }"""
    codes = {"w": weights(4, 8, 1, 1), "ws": scales(4), "wz": np.zeros(4, np.int8), "s": 1e-4}
    codes |= {"z": np.uint16(30000), "zy": np.uint16(30000), "low": -3.0}
    onnx.save(parse(text, 21, **codes | changes), tmp_path / "other.onnx")
    found = json.loads(run("inspect", tmp_path / "other.onnx", "--target", "qnn", "--json").stdout)
    reasons = " ".join(node["reason"] for node in found["npu"]["fallbacks"])
    assert reason in reasons if reason else not reasons
