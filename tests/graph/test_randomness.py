import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qtool
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.runners import float_runner, open_engine
from qtool.graph.load import load_model
from qtool.graph.randomness import is_random, repeatable_file
from tests.engine.models import parse
from tests.quantization.kit import matrix, normal, quantized

ROWS = "(float[N,2000] x) => (float[N,2000] y)"
X = normal(4, 2000)


def saved(folder, model):
    onnx.save(model, folder / "model.onnx")
    return load_model(folder / "model.onnx")


def drawn(folder, model, x=X):
    return float_runner(saved(folder, model), EvalOptions(threads=1))({"x": x})["y"]


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean=3.0, scale=2.0>(x)", 3, 2),
        ("y = RandomNormal<shape=[4,2000], seed=1.0>()", 0, 1),
        ("y = RandomUniformLike<low=-1.0, high=5.0>(x)", 2, 3**0.5),
        ("d = RandomUniform<shape=[4,2000], dtype=11>() y = Cast<to=1>(d)", 0.5, 12**-0.5),
        ("y = Bernoulli(Fifth)", 0.2, 0.4),
        ("y = Dropout(Fifth, Half, On)", 0.2, 0.2),
        ("d, m = Dropout(x, Most, On) y = Cast<to=1>(m)", 0.2, 0.4),
        ("i = Multinomial<sample_size=2000>(Odds) y = Cast<to=1>(i)", 0.2, 0.4),
        ("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", 0, 2**0.5),
        (
            """y = Loop(Nine, On, Fifth) <body = b (int64 i, bool c, float[4,2000] s)
                => (bool d, float[4,2000] t)
                { d = Identity(c) n = RandomNormalLike(s) t = Add(s, n) }>""",
            0.2,
            3,
        ),
    ],
)
def test_every_runtime_draws_the_same_from_the_right_distribution(tmp_path, body, mean, deviation):
    constants = {
        "Fifth": np.full(X.shape, 0.2),
        "Odds": np.log([[0.8, 0.2]] * 4),
        **{"Half": 0.5, "Most": 0.8, "On": True, "Nine": 9},
    }
    model = parse(f"{ROWS} {{ {body} }}", **{k: v for k, v in constants.items() if k in body})
    y = drawn(tmp_path, model)
    assert y.shape == X.shape
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.05 * deviation)
    engine = open_engine(saved(tmp_path, model), EvalOptions(threads=1))
    for _ in range(2):
        np.testing.assert_allclose(engine.run({"x": X})["y"], y, atol=1e-5)


@pytest.mark.parametrize("opset", [9, 17])
def test_a_sample_has_its_own_noise_in_any_batch(tmp_path, opset):
    model = parse(f"{ROWS} {{ y = RandomNormalLike(x) }}", opset)
    together = drawn(tmp_path, model)
    np.testing.assert_array_equal(drawn(tmp_path, model, X[2:3]), together[2:3])
    assert abs(np.corrcoef(together)[0, 1:]).max() < 0.1
    assert drawn(tmp_path, model, X[:0]).shape == (0, 2000)


def test_each_call_of_a_local_function_draws_anew(tmp_path):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 17, "my": 1]>
        model {ROWS} {{ a = my.noise(x) b = my.noise(x) y = Sub(a, b) }}
        <domain: "my", opset_import: ["": 17]> noise (p) => (q) {{ q = RandomNormalLike(p) }}"""
    )
    y = drawn(tmp_path, model)
    assert y.std() == pytest.approx(2**0.5, rel=0.05)
    np.testing.assert_array_equal(drawn(tmp_path, model), y)


def test_an_idle_dropout_is_not_random(tmp_path):
    body = "off = Constant<value = bool {0}>() y = Dropout(x, Half, off)"
    file = saved(tmp_path, parse(f"{ROWS} {{ {body} }}", Half=0.5))
    assert not is_random(file)
    assert repeatable_file(file) is file


def autoencoder():
    body = "m = MatMul(x, W) n = RandomNormalLike<scale=3.0>(m) z = Add(m, n) y = MatMul(z, V)"
    model = parse(
        f"(float[N,32] x) => (float[N,32] y) {{ {body} }}", W=matrix(32, 4), V=matrix(4, 32)
    )
    return model, {"x": normal(64, 32)}


@pytest.mark.parametrize("options", [{}, {"effort": "high"}, {"input_type": "uint8"}])
def test_a_random_model_is_judged_under_the_same_noise_and_stays_random(tmp_path, options):
    model, data = autoencoder()
    result = quantized(tmp_path, model, data, **options)
    source = saved(tmp_path, model).path
    report = qtool.evaluate(source, result.path, data, layers=True)
    assert report.outputs["y"].sqnr_db > 30
    assert min(layer.output_sqnr_db for layer in report.layers) > 30
    assert result.ops["RandomNormalLike"] == 1
    assert [value.name for value in ort.InferenceSession(result.path).get_inputs()] == ["x"]


def test_calibration_of_a_random_model_can_be_repeated(tmp_path):
    model, data = autoencoder()
    first, second = (quantized(tmp_path, model, data).constants for _ in range(2))
    np.testing.assert_equal(first, second)
