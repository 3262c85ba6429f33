"""The search spends precision where the outputs need it."""

import json

import numpy as np
import onnx
import pytest

import qtool
from qtool.graph.load import load_model
from qtool.graph.normalise import normalise
from qtool.graph.save import save_model
from qtool.quantization.algorithms.compensation import round_kernels
from qtool.quantization.algorithms.rounding import round_to_nearest, weight_scales
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit import emit
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.pairs import can_saturate
from qtool.quantization.planner import Planner
from qtool.quantization.targets import TARGETS
from tests.engine.models import parse, sqnr_db
from tests.fragile import LAYERS, perceptron, samples, treatments
from tests.quantization.kinds import KINDS, SAME, images
from tests.quantization.kit import ALL_INT8, Result, kernel, matrix, normal, planned, quantized


@pytest.mark.parametrize("fault", ["weights", "activations"])
def test_the_calibration_alone_finds_a_fragile_layer(tmp_path, fault):
    model, data = perceptron(tmp_path / "float.onnx", fault), samples(96)
    qtool.calibrate(model, data, tmp_path / "calib")
    report = qtool.quantize(model, tmp_path / "a.onnx", calibration=tmp_path / "calib")
    checked = qtool.quantize(model, tmp_path / "b.onnx", data=data)
    assert treatments(report) == dict.fromkeys(LAYERS, "static") | {"fc2": "float"}
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert checked.quantization.budget is None
    assert qtool.evaluate(model, tmp_path / "a.onnx", samples(64, seed=2), min_sqnr=25).passed


def test_a_noisy_layer_that_no_output_feels_stays_in_int8(tmp_path):
    huge = 20 * matrix(32, 32, 2)
    text = """(float[N,32] x) => (float[N,32] y) { t = Concat<axis=1>(x, x) a = MatMul(t, Noisy)
        s = Mul(a, share) b = MatMul(x, W) y = Add(s, b) }"""
    constants = {"Noisy": np.concatenate([matrix(32, 32, 1) + huge, -huge]), "W": matrix(32, 32)}
    found = [
        planned(tmp_path, parse(text, share=share, **constants), {"x": normal(64, 32)}).treatments
        for share in (1e-3, 1.0)
    ]
    assert found == [["static", "static"], ["float", "static"]]


def test_a_faint_output_counts_as_much_as_a_loud_one(tmp_path):
    huge = 20 * matrix(32, 32, 2)
    text = """(float[N,32] x) => (float[N,32] loud, float[N,32] faint) {
        loud = MatMul(x, W) t = Concat<axis=1>(x, x) faint = MatMul(t, Noisy) }"""
    noisy = 1e-4 * np.concatenate([matrix(32, 32, 1) + huge, -huge])
    result = planned(tmp_path, parse(text, W=matrix(32, 32), Noisy=noisy), {"x": normal(64, 32)})
    assert result.sqnr_db() > 35


def test_the_report_predicts_what_the_layer_analysis_measures(tmp_path):
    model, out = perceptron(tmp_path / "float.onnx"), tmp_path / "out.onnx"
    predicted = qtool.quantize(model, out, data=samples(128)).quantization.layers
    measured = qtool.evaluate(model, out, samples(128), layers=True, layer_samples=128).layers
    assert {x.name: x.output_sqnr_db for x in predicted} == pytest.approx(
        {x.name: x.output_sqnr_db for x in measured}, abs=2.5
    )


def test_a_first_layer_that_is_fragile_and_heavy_leaves_int8(tmp_path):
    huge = 20 * matrix(64, 64, 2)
    text = """(float[N,64] x) => (float[N,8] y) { t = Concat<axis=1>(x, x) a = MatMul(t, Heavy)
        r = Relu(a) b = MatMul(r, V) s = Relu(b) y = MatMul(s, W) }"""
    heavy = np.concatenate([matrix(64, 64) + huge, -huge])
    model = parse(text, Heavy=heavy, V=matrix(64, 64, 1), W=matrix(64, 8))
    result = quantized(tmp_path, model, {"x": normal(64, 64)}, min_sqnr=25)
    assert (result.report.passed, result.treatments[0]) == (True, "float")
    assert result.report.coverage.int8_mac_fraction < 0.5


@pytest.mark.parametrize("limit", ["max_size", "min_int8_share"])
def test_size_and_int8_share_are_limits_on_the_search(tmp_path, limit):
    model, out = perceptron(tmp_path / "float.onnx", "weights"), tmp_path / "out.onnx"
    usual = qtool.quantize(model, out, data=samples(64)).models.size_ratio
    options = {"data": samples(64), "allow_collapse": True}
    options[limit] = usual - 0.1 if limit == "max_size" else "99%"
    assert not qtool.quantize(model, out, search=False, **options).passed
    assert qtool.quantize(model, out, **options).passed


@pytest.mark.parametrize("name", list(KINDS)[:14] + list(KINDS)[14::3])
def test_any_choices_together_give_a_sound_model(tmp_path, name):
    """Prices of all sorts mix the choices in ways that no default would."""
    model, data = KINDS[name]()
    onnx.save(model, source := tmp_path / "float.onnx")
    calibration, random = qtool.calibrate(source, data, threads=1), np.random.default_rng(0)
    context = PlanningContext(normalise(load_model(source)), calibration, QuantizeOptions())
    planner = Planner(context)
    usual = planner.decisions(planner.default())
    for kinds in (["static"], ["static", "float"], ["static", "dynamic", "weight_only", "float"]):
        wanted = {name: (random.choice(kinds), "") for name in usual.treatments}
        prices = usual.prices._replace(time=10 ** random.uniform(-9, -6), bytes=1e-9, float_macs=1)
        plan = planner.plan(type(usual)(wanted, prices))
        save_model(emit(context, plan), path := tmp_path / "int8.onnx")
        onnx.checker.check_model(path, full_check=True)
        assert Result(model, path, data, {}).sqnr_db() > 32


def test_each_channel_of_a_result_gets_its_own_range(tmp_path):
    offsets = np.linspace(-300, 300, 8, dtype=np.float32)
    body = f"a = Conv{SAME}(x, W, Far) c = Sub(a, Back) y = Tanh(c)"
    result = planned(tmp_path, *images(body, Far=offsets, Back=offsets.reshape(8, 1, 1)), ALL_INT8)
    assert result.fused_ops["QLinearConv"] == 1
    assert result.sqnr_db() > 32


def test_the_weak_channels_of_an_output_are_kept_in_a_tiny_model(tmp_path):
    uneven = kernel(8, 8, 3, 3) * np.logspace(-1, 1, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    result = planned(tmp_path, *images(f"a = Conv{SAME}(x, W) y = Neg(a)", W=uneven))
    ((expected, actual, _),) = result.outputs()
    assert sqnr_db(expected[:, 0], actual[:, 0]) > 25


def test_a_result_stays_float_where_no_range_will_do(tmp_path):
    """Each sample adds a large level of its own to the result, and takes it away again."""
    model = parse(
        """(float[N,8,6,6] x) => (float[N,8,6,6] y) {
            a = Conv(x, W) m = GlobalAveragePool(a) y = Sub(a, m) }""",
        W=np.ones((8, 8, 1, 1), np.float32) + kernel(8, 8, 1, 1),
    )
    data = {"x": normal(64, 8, 6, 6) + 8 * normal(64, 1, 1, 1)}
    plan = tmp_path / "plan.json"
    rounded = quantized(tmp_path, model, data, min_int8_share=1, save_plan=plan)
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"prices": [1e-9] * 3}))
    result = quantized(tmp_path, model, data, plan=plan)
    assert [x.reason for x in rounded.layers.values()] == ["calibrated ranges"]
    assert (result.ops["QuantizeLinear"], result.report.coverage.int8_mac_fraction) == (1, 1)
    assert result.sqnr_db() > rounded.sqnr_db() + 3


def test_onnx_runtime_does_not_round_a_float_layer_between_int8_ones(tmp_path):
    body = f"a = Conv{SAME}(x, W) r = Relu(a) m = Conv{SAME}(r, U) z = Relu(m) y = Conv{SAME}(z, V)"
    model, data = images(body, U=kernel(8, 8, 3, 3, seed=2))
    model.graph.node[2].name = "middle"
    assert planned(tmp_path, model, data, ALL_INT8, exclude="middle").fused_ops["QLinearConv"] == 2


@pytest.mark.parametrize("shape", [(1, 16, 8, 9), (1, 8, 3, 9), (16, 1, 1, 25), (2, 4, 5, 3)])
def test_errors_cancel_within_a_kernel_and_no_pair_saturates(shape):
    stored, taps = TARGETS["cpu"].integer_weights, np.arange(shape[3])
    alike = 0.9 ** np.abs(taps[:, None] - taps)
    filters = normal(*shape) + 2
    nearest = round_to_nearest(filters, weight_scales(filters, stored), stored)
    rounded = round_kernels(filters, nearest, alike, stored)
    before, after = (
        np.einsum("gois,st,goit", error, alike, error)
        for error in (nearest.dequantized() - filters, rounded.dequantized() - filters)
    )
    assert after < 0.6 * before
    assert not can_saturate(rounded.codes)
