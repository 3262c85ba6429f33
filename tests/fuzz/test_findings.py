"""What the fuzzers found, each as the smallest file that shows it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import qtool
from qtool.api.inspect import inspect
from qtool.calibration.file import read_calibration, write_calibration
from qtool.data import limits
from qtool.evaluation.layers.matching import recover_plan
from qtool.graph.load import load_model
from qtool.graph.normalise import normalise

X = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)


def model_of(body, shape="N,16"):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> m (float[{shape}] x) => (float[{shape}] y) {body}'
    )
    weight = np.random.default_rng(1).normal(size=(16, 16)).astype(np.float32)
    model.graph.initializer.extend(map(numpy_helper.from_array, (weight, weight[0]), "wb"))
    return model


def saved(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString().replace(b"@@", b"\xff\xfe"))
    return folder / "model.onnx"


@pytest.mark.skipif(sys.platform != "linux", reason="the driver needs fork and resource limits")
def test_a_slice_of_the_seeded_corruptions():
    command = [sys.executable, "-m", "fuzz.corruptions", "--count", "10"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count(" 0 failed")) == (0, 4), result


DAMAGE = {
    "do not fit": lambda m: m.graph.initializer[0].dims.append(2),
    "has no type": lambda m: m.graph.node[0].attribute.add(name="alpha"),
    "Mismatched attribute": lambda m: m.graph.node[0].attribute.append(
        helper.make_attribute("transB", 0.5)
    ),
    "axis of its Softmax": lambda m: m.graph.node.append(
        helper.make_node("Softmax", ["y"], ["p"], axis=2**63 - 1)
    ),
    "one value": lambda m: m.graph.node.add(op_type="Constant", output=["c"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_model_is_refused_on_load(message, tmp_path):
    DAMAGE[message](model := model_of("{ y = Gemm (x, w, b) }"))
    with pytest.raises(qtool.QtoolError, match=message):
        load_model(saved(model, tmp_path))


def test_a_comment_in_another_encoding_stops_nothing(tmp_path):
    model = model_of("{ y = Gemm (x, w, b) }")
    model.doc_string = "@@"
    assert qtool.quantize(saved(model, tmp_path), tmp_path / "out.onnx").passed


def test_a_function_that_is_given_a_graph_is_over_a_limit(tmp_path):
    model = model_of("""{ y = local.Dense <body = g () => (float[] r) { r = Relu (x) }> (x, w) }
        <domain: "local", opset_import: ["": 17]> Dense (a, m) => (c) { c = MatMul (a, m) }""")
    model.opset_import.add(domain="local", version=1)
    for read in (inspect, qtool.Session):
        with pytest.raises(qtool.QtoolError, match="cannot inline"):
            read(saved(model, tmp_path))


def test_a_scalar_with_a_scale_for_each_channel_is_an_unknown_form(tmp_path):
    reference = load_model(saved(model_of("{ y = Gemm (x, w, b) }"), tmp_path))
    model = model_of("""<int32 code = {1}> { q = QuantizeLinear (w, b)  v = DequantizeLinear (q, b)
        c = DequantizeLinear <axis = 0> (code, b)  y = Gemm (x, v, c) }""")
    matches = recover_plan(normalise(reference), load_model(saved(model, tmp_path)))
    assert [reason for reason in matches.missed if "form that qtool does not know" in reason]


def test_a_blank_bias_does_not_crash_onnx_runtime(tmp_path):
    body = '{ p = MatMul (x, w) s = Add (x, p) y = LayerNormalization (s, b, "") }'
    report = qtool.quantize(
        saved(model_of(body, "N,4,16"), tmp_path), tmp_path / "out.onnx", data=X[None]
    )
    assert report.outputs["y"].sqnr_db > 25


def test_a_weight_only_layer_in_a_loop_loads(tmp_path):
    model = model_of("""<int64 turns = {2}> {
        y = Loop (turns, "", x) <body = turn (int64 i, bool go, float[N,16] h)
                => (bool again, float[N,16] next) { again = Identity (go) next = MatMul (h, w) }>
    }""")
    report = qtool.quantize(saved(model, tmp_path), tmp_path / "out.onnx", target="tensorrt")
    assert [layer.treatment for layer in report.quantization.layers] == ["weight_only"]


def test_weights_whose_sums_overflow_stay_float(tmp_path):
    model = model_of("{ h = MatMul (x, w) y = MatMul (h, huge) }")
    huge = np.full((16, 16), 3e38, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(huge, "huge"))
    report = qtool.quantize(saved(model, tmp_path), tmp_path / "out.onnx", data=X * 1e-30)
    assert [layer.treatment == "float" for layer in report.quantization.layers] == [False, True]


@pytest.fixture
def calibration(tmp_path):
    return qtool.calibrate(saved(model_of("{ y = Gemm (x, w, b) }"), tmp_path), X)


@pytest.mark.parametrize(
    ("field", "value"),
    [("sums", 1 << 40), ("high", 3e38), ("counts", 0), ("counts", 1 << 62), ("runners_up", 1e9)],
)
def test_statistics_that_no_data_could_give_are_refused(calibration, field, value, tmp_path):
    getattr(calibration.tensors["x"], field)[0] = value
    write_calibration(calibration, tmp_path / "calib")
    with pytest.raises(qtool.QtoolError, match="impossible"):
        read_calibration(tmp_path / "calib")


def test_a_calibration_that_unpacks_too_far_is_refused(calibration, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    write_calibration(calibration, tmp_path / "calib")
    with zipfile.ZipFile(tmp_path / "calib", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("more.npy", bytes(1 << 23))
    with pytest.raises(qtool.QtoolError, match="unpacks to"):
        read_calibration(tmp_path / "calib")


def test_a_scalar_input_of_a_layer_that_never_runs(tmp_path):
    body = """{ total = ReduceSum <keepdims = 0> (x)  size = Shape (x)
        sizes = Compress (size, no)  s = Reshape (total, sizes)  never = IsNaN (total)
        y = If (never) <then_branch = yes () => (float[] p) { p = MatMul (s, w) },
            else_branch = other () => (float[] q) { q = MatMul (x, w) }> }"""
    model = model_of(body)
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(2, bool), "no"))
    assert qtool.calibrate(saved(model, tmp_path), X).samples == len(X)
