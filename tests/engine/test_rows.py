"""Ranges by row run as one quantizing kernel and the product's own epilogue."""

import numpy as np
import onnx
import pytest

import qtool
from tests.engine.models import oracle, parse, sqnr_db
from tests.quantization.kit import matrix, normal

TEXT = """(float[N,5,32] x) => (float[N,5,32] y) {{
    s = Mul(x, G) lo = ReduceMin<axes=[{axis}]>(s) hi = ReduceMax<axes=[{axis}]>(s)
    a = Mul(lo, A) b = Mul(hi, B) steps = Max(a, b, C) even = Div(s, steps)
    q = QuantizeLinear(even, one, Z) d = DequantizeLinear(q, one, Z)
    w = DequantizeLinear(W, S) m = MatMul(d, w) p = Mul(m, steps) {ending} }}"""
BIAS = "y = Add(p, G)"
CODES = "k = QuantizeLinear(p, S, Z) y = DequantizeLinear(k, S, Z)"


def run(tmp_path, ending, axis=-1):
    numbers = {"A": -1 / 100, "B": 1 / 155, "C": 1e-20, "one": 1, "S": 0.05}
    model = parse(
        TEXT.format(ending=ending, axis=axis),
        W=np.rint(64 * matrix(32, 32)).astype(np.int8),
        G=normal(32),
        Z=np.array(100, np.uint8),
        **{name: np.array(value, np.float32) for name, value in numbers.items()},
    )
    onnx.save(model, tmp_path / "model.onnx")
    feeds, session = {"x": normal(3, 5, 32)}, qtool.Session(tmp_path / "model.onnx")
    feeds["x"][0, 0] = 0
    assert sqnr_db(oracle(model, feeds)["y"], session.run(feeds)["y"]) > 70
    return [timing.kernel.rpartition("_")[0] for timing in session.profile(feeds)]


@pytest.mark.parametrize(("ending", "more"), [(BIAS, []), (CODES, ["pointwise"])])
def test_smoothing_steps_and_what_follows_are_fused(tmp_path, ending, more):
    assert run(tmp_path, ending) == ["quantize_rows", "gemm", *more]


def test_steps_along_another_axis_are_not_taken_for_a_rows(tmp_path):
    assert "quantize_rows" not in run(tmp_path, BIAS, axis=1)
