"""One token far louder than the rest must not set the range for all of them."""

import numpy as np
import pytest

import qtool
from tests.engine.models import parse, sqnr_db
from tests.quantization.kit import ALL_INT8, matrix, normal, planned, quantized


def with_a_loud_first_token(opset=17, loudness=300.0, bias="y = Add(m, B)"):
    text = f"(float[N,12,32] x) => (float[N,12,32] y) {{ m = MatMul(x, W) {bias} }}"
    x = normal(24, 12, 32)
    x[:, 0] *= loudness
    return parse(text, opset, W=matrix(32, 32), B=normal(32, std=0.2)), {"x": x}


def quiet_sqnr_db(result, data=None):
    ((expected, *runs),) = result.outputs(data)
    return min(sqnr_db(expected[:, 1:], actual[:, 1:]) for actual in runs)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({"opset": 21, "bias": "y = Neg(m)"}, {"format": "qoperator"}),
        ({}, {"rescale": False, "activations": "dynamic"}),
        ({}, {"effort": "high"}),
    ],
    ids=str,
)
def test_quiet_tokens_keep_their_precision(tmp_path, model, options):
    result = quantized(tmp_path, *with_a_loud_first_token(**model), **options)
    assert result.treatments == ["dynamic"]
    assert quiet_sqnr_db(result) > 35
    assert {"MatMulInteger", "MatMulIntegerToFloat"} & set(result.fused_ops)
    assert result.report.coverage.int8_mac_fraction == 1


def test_static_ranges_lose_them_and_are_still_given_on_request(tmp_path):
    result = planned(tmp_path, *with_a_loud_first_token(), ALL_INT8, activations="static")
    assert result.treatments == ["static"]
    assert quiet_sqnr_db(result) < 10


def test_even_tokens_get_no_extra_operators(tmp_path):
    assert "ReduceMax" not in planned(tmp_path, *with_a_loud_first_token(loudness=1.0)).ops


def test_a_token_of_zeros_gives_the_bias(tmp_path):
    model, data = with_a_loud_first_token()
    silent = data["x"].copy()
    silent[:, 1:] = 0
    assert quiet_sqnr_db(planned(tmp_path, model, data), {"x": silent}) > 30


def test_the_analysis_and_a_saved_plan_follow_it(tmp_path):
    model, data = with_a_loud_first_token()
    result = quantized(tmp_path, model, data, save_plan=tmp_path / "plan.json")
    report = qtool.evaluate(result.report.models.float.path, result.path, data, layers=True)
    (layer,) = report.layers
    measured = report.outputs["y"].sqnr_db
    np.testing.assert_allclose(
        [layer.output_sqnr_db, layer.accumulated_sqnr_db], measured, atol=0.05
    )
    replayed = quantized(tmp_path, model, data, plan=tmp_path / "plan.json")
    assert replayed.path.read_bytes() == result.path.read_bytes()
