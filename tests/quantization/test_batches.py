"""A sample's result must not depend on the others in its call."""

from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.calibration.statistics import TensorStatistics
from qtool.quantization.distribution import Distribution
from qtool.quantization.plan import ChannelMap
from tests.engine.models import oracle, parse, sqnr_db
from tests.quantization.kit import matrix, normal, planned, quantized

FIXTURES = Path(__file__).parent / "fixtures"
GELU = "e = Erf(h) f = Add(e, one) g = Mul(h, f) r = Mul(g, half)"
MODELS = {
    "table": ("N,32", "h = Gemm(x, U, B) r = Relu(h) y = Gemm<transB=1>(r, V, B)"),
    "tokens": ("N,5,32", f"m = MatMul(x, U) h = Add(m, B) {GELU} y = MatMul(r, V)"),
    "flattened tokens": ("N,5,32", "f = Flatten<axis=2>(x) m = Gemm(f, U, B) y = Reshape(m, S)"),
    "sequence first": (
        "N,5,32",
        "t = Transpose<perm=[1,0,2]>(x) m = MatMul(t, U) y = Transpose<perm=[1,0,2]>(m)",
    ),
}


def model_and_data(name, opset=17):
    """The samples' sizes vary a thousandfold."""
    shape, body = MODELS[name]
    constants = {"U": matrix(32, 32), "V": matrix(32, 32, 1), "B": normal(32, std=0.01)}
    constants |= {"S": np.array([-1, 5, 32]), "one": np.float32(1), "half": np.float32(0.5)}
    used = {k: np.asarray(v) for k, v in constants.items() if f" {k}," in body or f" {k})" in body}
    x = normal(48, *map(int, shape.split(",")[1:]))
    x = (x.T * np.exp(2 * normal(48))).T.copy()
    return parse(f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}", opset, **used), {"x": x}


def assert_is_independent(result):
    x, engine = result.data["x"], qtool.Session(result.path, 1)
    assert not engine.is_dynamic
    for run in (lambda feeds: oracle(result.model, feeds), engine.run):
        alone = np.concatenate([run({"x": sample[None]})["y"] for sample in x])
        assert min(map(sqnr_db, alone, run({"x": x})["y"])) > 80


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"data": None}, {"effort": "high"}, {"format": "qoperator"}], ids=str
)
def test_a_sample_gives_the_same_alone_and_in_a_batch(tmp_path, name, options):
    result = quantized(tmp_path, *model_and_data(name, 21 if options else 13), **options)
    assert set(result.treatments) == {"dynamic"}
    assert_is_independent(result)
    ((expected, *runs),) = result.outputs()
    for actual in runs:  # one range for the call would leave the median sample under 15 dB
        assert np.median(list(map(sqnr_db, expected, actual))) > 30
    assert not {"MatMul", "Gemm", "FusedGemm", "FusedMatMul"} & set(result.fused_ops)


def test_so_does_a_plan_that_makes_static_layers_dynamic(tmp_path):
    model, data = model_and_data("table")
    plan = tmp_path / "plan.json"
    quantized(tmp_path, model, data, activations="static", min_int8_share=1, save_plan=plan)
    plan.write_text(plan.read_text().replace('"treatment": "static"', '"treatment": "dynamic"', 1))
    result = quantized(tmp_path, model, data, plan=plan)
    assert result.treatments == ["dynamic", "static"]
    assert_is_independent(result)


@pytest.mark.parametrize("options", [{}, {"data": None}], ids=str)
def test_only_an_explicit_request_spans_the_call(tmp_path, options):
    result = quantized(tmp_path, *model_and_data("table"), activations="dynamic", **options)
    assert result.ops["DynamicQuantizeLinear"] == 2
    assert qtool.Session(result.path).is_dynamic


@pytest.mark.parametrize("name", ["table", "tokens"])
@pytest.mark.parametrize("options", [{"rescale": False}, {"data": None}], ids=str)
def test_a_one_sided_input_gets_most_codes_on_that_side(tmp_path, name, options):
    result = quantized(tmp_path, *model_and_data(name), **options)
    nodes = [node for node in result.model.graph.node if node.op_type == "QuantizeLinear"]
    signed, one_sided = (result.constants[node.input[2]] for node in nodes)
    assert 112 <= signed <= 143
    assert 0 < one_sided <= 32


def test_projections_share_one_quantizer(tmp_path):
    text = """(float[N,5,32] x) => (float[N,5,32] y) {
        q = MatMul(x, U) k = MatMul(x, V) y = Mul(q, k) }"""
    model = parse(text, U=matrix(32, 32), V=matrix(32, 32, 1))
    result = planned(tmp_path, model, model_and_data("tokens")[1], data=None)
    assert result.ops["QuantizeLinear"] == result.ops["ReduceMax"] == 1
    ((_, stock, engine),) = result.outputs()
    assert sqnr_db(stock, engine) > 100


@pytest.mark.parametrize("options", [{}, {"data": None}, {"format": "qoperator"}], ids=str)
def test_the_analysis_replays_ranges_by_row(tmp_path, options):
    model, data = model_and_data("flattened tokens")
    result = quantized(tmp_path, model, data, **options)
    assert_is_replayed(result.report.models.float.path, result.path, data)


def test_the_analysis_replays_tokens_divided_before_a_range_for_the_call():
    x = normal(8, 12, 32)
    x[:, 0] *= 300
    assert_is_replayed(FIXTURES / "float.onnx", FIXTURES / "by-token-and-call.onnx", {"x": x})


def assert_is_replayed(model, path, data):
    report = qtool.evaluate(model, path, data, layers=True, layer_samples=48, batch_size=1)
    (layer,) = report.layers
    assert layer.treatment == "dynamic"
    assert layer.output_sqnr_db == pytest.approx(report.outputs["y"].sqnr_db, abs=0.05)


def test_the_ends_of_rows_are_predicted_from_histograms():
    x = normal(500, 64) * np.linspace(1, 2, 64, dtype=np.float32) + 1
    statistics = TensorStatistics.suited_to(x, -1)
    statistics.observe(x)
    held = ChannelMap(np.linspace(2, 1, 64, dtype=np.float32), np.full(64, 0.5, np.float32))
    predicted = Distribution.of(statistics).ends_of_groups(len(x), held)
    actual = np.array([held.apply(x).min(1), held.apply(x).max(1)])
    powers = (np.mean(ends**2, axis=1) for ends in (predicted, actual))
    np.testing.assert_allclose(*powers, rtol=0.3)
