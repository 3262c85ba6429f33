"""The float model that is quantized for the NPU computes what the user's does."""

import numpy as np
import pytest

from tests.npu.branches import PITFALLS, side_by_side
from tests.npu.kit import formed
from tests.quantization.kinds import SAME, images, tokens
from tests.quantization.kit import normal

GAINS = np.linspace(0.5, 2, 32)
ROOT = "e = Add(v, tiny) r = Sqrt(e)"


@pytest.mark.parametrize("name", PITFALLS)
def test_detours(tmp_path, name):
    assert formed(tmp_path, *side_by_side({name: PITFALLS[name]}))[0] == "Conv"


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("d = Div(x, root2) e = Erf(d) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)", "Gelu"),
        ("h = Mul(half, x) d = Div(x, root2) e = Erf(d) p = Add(one, e) y = Mul(p, h)", "Gelu"),
        ("g = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, g)", "HardSwish"),
        (
            f"""m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) s = Pow(c, two)
            v = ReduceMean<axes=[-1]>(s) {ROOT} n = Div(c, r) g = Mul(n, G) y = Add(g, B)""",
            "LayerNormalization",
        ),
        (
            f"""s = Mul(x, x) v = ReduceMean<axes=[-1]>(s) {ROOT} i = Reciprocal(r)
            n = Mul(x, i) y = Mul(G, n)""",
            "RMSNormalization",
        ),
    ],
)
def test_spelled_out_operators_become_one(tmp_path, body, fused):
    numbers = {"root2": 2**0.5, "one": 1.0, "half": 0.5, "two": 2.0, "tiny": 1e-5, "G": GAINS}
    assert formed(tmp_path, *tokens(body, **numbers)) == [fused]


def test_a_curve_that_only_looks_like_gelu_stays(tmp_path):
    body = "e = Erf(x) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)"
    assert "Erf" in formed(tmp_path, *tokens(body, one=1.0, half=0.5))


def test_a_product_adds_its_bias_before_it_is_rounded(tmp_path):
    ops = formed(tmp_path, *tokens("p = MatMul(x, W) y = Add(p, B)"))
    assert ops == ["Reshape", "Gemm", "Reshape"]


def test_scalings_go_into_layers(tmp_path):
    vectors = {"G": np.linspace(0.5, 2, 8).reshape(8, 1, 1), "S": normal(8, 1, 1)}
    scaled = f"r = Relu(x) m = Mul(r, G) y = Conv{SAME}(m, W)"
    assert formed(tmp_path, *images(scaled, **vectors)) == ["Relu", "Conv"]
    # The padding must stay zero, so a shift needs a layer of its own.
    shifted = f"r = Relu(x) m = Mul(r, G) s = Add(m, S) y = Conv{SAME}(s, W)"
    assert formed(tmp_path, *images(shifted, **vectors)) == ["Relu", "Conv", "Conv"]


def test_shape_arithmetic_folds_away(tmp_path):
    body = "s = Shape(x) f = Flatten(x) t = Tanh(f) y = Reshape(t, s)"
    assert formed(tmp_path, *images(body)) == ["Flatten", "Tanh", "Reshape"]
