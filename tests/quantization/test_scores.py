"""A score can take values that calibration never saw."""

import numpy as np
import onnxruntime as ort
import pytest

from tests.engine.models import parse
from tests.quantization.kinds import KINDS
from tests.quantization.kit import ALL_INT8, kernel, normal, planned, quantized

FRESH = {"x": normal(64, 8, 16, seed=1)}


def detector(body, result="N,2,16", likeness=0.2):
    """Its logits `a` are a difference of two inputs, which are much alike in calibration."""
    weights = np.zeros((2, 8, 1), np.float32)
    weights[:, :2, 0] = [4, -4], [-4, 4]
    constants = {"Bias": [-4.0, -2.0], "Eye": np.eye(2), "Half": 0.5, "Hundred": 100.0}
    constants |= {"Flat": [0, -1], "Other": kernel(2, 8, 1)}
    text = f"(float[N,8,16] x) => (float[{result}] y) {{ a = Conv(x, W, Bias) {body} }}"
    x = normal(64, 8, 16)
    x[:, 1] = x[:, 0] + likeness * x[:, 1]
    return parse(text, W=weights, **{k: v for k, v in constants.items() if k in text}), {"x": x}


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("y = Sigmoid(a)", "N,2,16"),
        ("y = HardSigmoid(a)", "N,2,16"),
        ("y = Softmax<axis=1>(a)", "N,2,16"),
        ("t = Transpose<perm=[0,2,1]>(a) r = Reshape(t, Flat) y = Sigmoid(r)", "N,32"),
        (
            "o = Conv(x, Other) c = Concat<axis=1>(o, a) l, r = Split<axis=1>(c) y = Sigmoid(r)",
            "N,2,16",
        ),
        ("t = Transpose<perm=[0,2,1]>(a) h = Mul(t, Half) y = Sigmoid(h)", "N,16,2"),
        ("s = Sigmoid(a) o = Sigmoid(a) y = Mul(s, o)", "N,2,16"),
    ],
)
def test_a_score_reaches_what_calibration_never_saw(tmp_path, body, result):
    done = planned(tmp_path, *detector(body, result), ALL_INT8)
    expected, *results = done.outputs(FRESH)[0]
    for actual in results:
        assert np.median(actual[expected > 0.99]) > 0.98
        assert np.percentile(abs(actual - expected), 99) < 0.05
    assert done.fused_ops["QLinearConv"] == done.source.SerializeToString().count(b"Conv")


def test_a_layer_reads_a_score_over_its_whole_range(tmp_path):
    body = "s = Sigmoid(a) t = Transpose<perm=[0,2,1]>(s) y = MatMul(t, Eye)"
    model, data = detector(body, "N,16,2", likeness=0.1)
    expected, *results = planned(tmp_path, model, data, activations="static").outputs(FRESH)[0]
    for actual in results:
        assert np.median(actual[expected > 0.99]) > 0.98


@pytest.mark.parametrize(
    ("body", "top"), [("y = Sigmoid(a)", 1), ("s = Sigmoid(a) y = Mul(s, Hundred)", 100)]
)
def test_a_quantized_output_holds_every_score(tmp_path, body, top):
    done = quantized(tmp_path, *detector(body, likeness=0.1), output_type="uint8")
    codes = done.report.quantization.interface.outputs["y"]
    assert (codes.scale, codes.zero_point) == (pytest.approx(top / 255), 0)
    assert ort.InferenceSession(done.path).run(None, FRESH)[0].max() == 255


def test_a_logit_that_the_whole_range_would_drown_is_not_rounded(tmp_path):
    model, data = detector("y = Sigmoid(a)", likeness=0.01)
    done = planned(tmp_path, model, data)
    assert done.treatments == ["weight_only"]
    assert done.sqnr_db() > 40
    assert done.sqnr_db(FRESH) > 40


@pytest.mark.parametrize("name", ["squeeze_and_excite", "silu_split_concat_resize"])
def test_gates_between_layers_keep_their_calibrated_ranges(tmp_path, monkeypatch, name):
    usual = planned(tmp_path, *KINDS[name]()).constants
    monkeypatch.setattr("qtool.quantization.context.score_ranges", lambda model: {})
    np.testing.assert_equal(usual, planned(tmp_path, *KINDS[name]()).constants)
