"""Weights in blocks: their rounding, and `--weights int4` on models that generate nothing."""

import numpy as np
import onnx
import pytest

import qtool
from qtool.quantization.blocks.inputs import Feedback
from qtool.quantization.blocks.rounding import round_blocks
from qtool.quantization.formats import Format, Granularity
from tests.engine.models import parse, sqnr_db
from tests.generation.clients import session
from tests.generation.kit import nodes_of, time_briefly
from tests.quantization.kit import kernel, matrix, normal

INT4 = Format("uint4", Granularity.BLOCK, block=32)
INT8 = Format("int8", Granularity.BLOCK, symmetric=True, block=32)
CONSTANTS = {
    "A": matrix(64, 64),
    "B": matrix(64, 40, seed=1),
    "Rows": matrix(64, 40, seed=2).T.copy(),
    "Wide": matrix(64, 101),
    "Odd": matrix(101, 7),
    "Narrow": matrix(64, 16),
    "Small": matrix(16, 8),
    "Tiny": matrix(64, 40) * 1e-8,
    "Huge": matrix(64, 40) * 1e8,
    "Zero": np.zeros((64, 64), np.float32),
    "Bias": normal(64),
    "Short": normal(40),
    "Gain": np.exp(normal(64, seed=3)),
    "K": kernel(8, 4, 1, 1),
    "Image": [-1, 4, 4, 4],
    "Tokens": [-1, 1, 64],
    "Six": 6.0,
}
# With the number of layers that have the standard form, and of all that are in blocks.
BODIES = {
    "h = MatMul(x, A) t = Tanh(h) y = MatMul(t, B)": (2, 2),
    "h = Gemm(x, A, Bias) t = Tanh(h) y = Gemm<transB=1, alpha=0.5, beta=2.0>(t, Rows, Short)": (
        2,
        2,
    ),
    "r = Reshape(x, Tokens) h = MatMul(r, A) b = Add(h, r) t = Relu(b) y = MatMul(t, B)": (2, 2),
    "h = MatMul(x, A) t = Relu(h) y = MatMul(t, B)": (1, 2),
    'h = Gemm(x, A, Bias) t = Clip(h, "", Six) y = MatMul(t, B)': (1, 2),
    "h = MatMul(x, A) y = Add(h, x)": (0, 1),
    "y = Gemm(x, A, x)": (0, 1),
    "h = MatMul(x, A) t = Tanh(h) y = MatMul(t, A)": (0, 2),
    "h = MatMul(x, Wide) t = Tanh(h) y = MatMul(t, Odd)": (1, 2),
    "h = MatMul(x, Narrow) t = Tanh(h) y = MatMul(t, Small)": (0, 1),
    "n = LayerNormalization(x, Gain, Bias) y = Gemm(n, B, Short)": (1, 1),
    "n = LayerNormalization(x, Gain, Bias) h = MatMul(n, A) y = Mul(h, n)": (1, 1),
    "h = MatMul(x, Zero) t = Cos(h) m = Mul(t, x) y = MatMul(m, B)": (2, 2),
    "y = MatMul(x, Tiny)": (1, 1),
    "y = MatMul(x, Huge)": (1, 1),
}


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    time_briefly(monkeypatch)


def restored(weights, stored):
    codes = weights.codes[0, :, :, 0].astype(np.float64)
    zeros = np.zeros_like(weights.scale) if stored.symmetric else weights.zero_points
    steps, zeros = (x.repeat(stored.block, 1)[:, : codes.shape[1]] for x in (weights.scale, zeros))
    return (codes - zeros) * steps


def correlated(count, width=64, seed=0):
    """Few directions hold most of the power, as in a trained model."""
    mixing = normal(width, width, seed=9) / np.arange(1, width + 1, dtype=np.float32)[:, None]
    return normal(count, width, seed=seed) @ mixing


def saved(folder, body, opset=17, rank=2):
    used = {name: x for name, x in CONSTANTS.items() if f" {name}," in body or f" {name})" in body}
    result = f"float[{', '.join('?' * rank)}]"
    model = parse(f"(float[n, 64] x) => ({result} y) {{ {body} }}", opset, **used)
    onnx.save(model, folder / "float.onnx")
    return folder / "float.onnx"


def int4(model, **options):
    """The report, and the SQNR on unseen samples in stock ONNX Runtime."""
    output = model.with_name("int4.onnx")
    report = qtool.quantize(model, output, weights="int4", threads=1, **options)
    original, result = session(model), session(output, model.with_name("optimised.onnx"))
    feeds = {
        "x": correlated(64, seed=1).astype("f2" if "16" in result.get_inputs()[0].type else "f4")
    }
    return report, sqnr_db(*(x.run(None, feeds)[0].astype(float) for x in (original, result)))


@pytest.mark.parametrize("width", [64, 45])
def test_8_bits_clip_nothing(width):
    rows = normal(20, width) * np.logspace(-3, 3, 20, dtype=np.float32)[:, None]
    weights = round_blocks(rows, None, INT8, np.ones(width), None)
    steps = weights.scale.astype(float).repeat(32, 1)[:, :width]
    assert (np.abs(restored(weights, INT8) - rows) <= steps * 0.5001).all()
    assert (steps.max(1) < 1.01 * np.abs(rows).max(1) / 127).all()


def test_searched_ranges_beat_full_ones():
    rows = normal(200, 32)
    low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    steps = (high - low) / 15
    zeros = np.rint(-low / steps)
    plain = (np.rint(rows / steps + zeros).clip(0, 15) - zeros) * steps
    weights = round_blocks(rows, None, INT4, np.ones(32), None)
    assert max(weights.codes.max(), weights.zero_points.max()) == 15
    assert sqnr_db(rows, restored(weights, INT4)) > sqnr_db(rows, plain) + 0.2


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize("width", [64, 77])
def test_compensated_rounding_beats_the_nearest(width, rescaled):
    rows, x = normal(48, width), correlated(2000, width)
    power = x.T @ x / len(x) + 1e-4 * np.eye(width, dtype=np.float32)
    order = np.argsort(power.diagonal())
    factor = np.linalg.cholesky(power[np.ix_(order, order)])
    scale = np.exp(normal(width, seed=4) / 4) if rescaled else None

    def closeness(feedback):
        weights = restored(round_blocks(rows, scale, INT4, power.diagonal(), feedback), INT4)
        return sqnr_db(x @ rows.T, (x / scale if rescaled else x) @ weights.T)

    assert closeness(Feedback(order, factor / factor.diagonal())) > closeness(None) + 6


@pytest.mark.parametrize("body", BODIES)
def test_each_layer_is_right_and_runs_in_blocks_in_onnx_runtime(tmp_path, body):
    model = saved(tmp_path, body, rank=3 if "Tokens" in body else 2)
    report, sqnr = int4(model, data={"x": correlated(96)})
    assert sqnr > 20
    assert report.outputs["y"].sqnr_db == pytest.approx(sqnr, abs=2.5)
    onnx.checker.check_model(tmp_path / "int4.onnx", full_check=True)
    standard, written, left = (
        [x for x in nodes_of(tmp_path / name, op) if "block_size" in str(x.attribute)]
        for name, op in (
            ("int4.onnx", "DequantizeLinear"),
            ("int4.onnx", "MatMulNBits"),
            ("optimised.onnx", "DequantizeLinear"),
        )
    )
    assert (len(standard), len(standard) + len(written)) == BODIES[body]
    assert not left


def test_data_pays_and_two_steps_write_the_same_bytes(tmp_path):
    model, data = saved(tmp_path, "y = MatMul(x, B)"), {"x": correlated(96)}
    report, without = int4(model)
    assert not report.outputs
    assert 17 < without < int4(model, data=data)[1] - 5
    expected = (tmp_path / "int4.onnx").read_bytes()
    qtool.calibrate(model, data, tmp_path / "c.calib", weights="int4", threads=1)
    int4(model, calibration=tmp_path / "c.calib")
    assert (tmp_path / "int4.onnx").read_bytes() == expected


def test_a_calibration_for_int8_serves_with_a_warning(tmp_path):
    model = saved(tmp_path, "y = MatMul(x, B)")
    report, sqnr = int4(model, calibration=qtool.calibrate(model, {"x": correlated(64)}))
    assert sqnr > 17
    assert "calibrate again" in " ".join(report.warnings)


@pytest.mark.parametrize("file_format", ["qdq", "qoperator"])
def test_convolutions_beside_blocks_are_int8(tmp_path, file_format):
    model = saved(tmp_path, "h = MatMul(x, A) i = Reshape(h, Image) y = Conv(i, K)", rank=4)
    report, sqnr = int4(model, data={"x": correlated(96)}, format=file_format)
    assert [x.treatment for x in report.quantization.layers] == ["int4_blocks", "static"]
    assert sqnr > 20
    assert len(nodes_of(tmp_path / "optimised.onnx", "MatMulNBits", "QLinearConv")) == 2


def test_an_old_opset_is_raised_with_its_meaning_kept(tmp_path):
    body = "h = MatMul(x, A) u = Unsqueeze<axes=[1]>(h) s = Softmax(u) y = Flatten(s)"
    assert int4(saved(tmp_path, body, opset=11))[1] > 15
    assert nodes_of(tmp_path / "int4.onnx", "DequantizeLinear")


def test_a_float16_model_keeps_its_interface(tmp_path):
    model = parse("(float16[n, 64] x) => (float16[n, 40] y) { y = Gemm(x, B, Short) }")
    for name in ("B", "Short"):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(CONSTANTS[name].astype("f2"), name)
        )
    onnx.save(model, tmp_path / "half.onnx")
    assert int4(tmp_path / "half.onnx", data={"x": correlated(96).astype("f2")})[1] > 22
    assert onnx.load(tmp_path / "int4.onnx").graph.output == model.graph.output


@pytest.mark.parametrize("width", [64, 70, 97])
def test_a_table_gives_its_rows_for_any_ids(tmp_path, width):
    table, ids = normal(400, width), np.arange(-399, 400, 7)[:114].reshape(19, 2, 3)
    text = f"(int64[n, 2, 3] ids) => (float[n, 2, 3, {width}] y) {{ y = Gather(table, ids) }}"
    onnx.save(parse(text, table=table), tmp_path / "float.onnx")
    report = qtool.quantize(
        tmp_path / "float.onnx", tmp_path / "int4.onnx", data={"ids": ids}, weights="int4"
    )
    assert 20 < sqnr_db(table[ids], session(tmp_path / "int4.onnx").run(None, {"ids": ids})[0]) < 30
    assert not report.warnings


def test_a_model_with_no_wide_layer_is_refused(tmp_path):
    model = saved(tmp_path, "i = Reshape(x, Image) y = Conv(i, K)", rank=4)
    with pytest.raises(qtool.QtoolError, match="leave the option out"):
        int4(model)
