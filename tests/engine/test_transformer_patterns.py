"""LayerNorm, GELU and attention become one kernel each, and look-alikes do not."""

import numpy as np
import pytest

from tests.engine.models import codes, compare, floats, parse, scales, weights

CONSTANTS = {
    "s": 0.03,
    "z": np.uint8(121),
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "root": 2**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "epsilon": 1e-5,
    "gamma": floats(8),
    "beta": floats(8, seed=1),
    "lowest": np.finfo(np.float32).min,
    "infinity": -np.inf,
    "zero": 0.0,
    "causal": np.tri(5, dtype=bool),
    "penalty": floats(2, 1, 1, 5),
    "heads": [0, 0, 2, 4],
    "joined": [0, 0, 8],
}
FEEDS = {"codes": codes(2, 5, 8)}


def after_codes(body, opset=17, **constants):
    return parse(
        f"(uint8[n,t,8] codes) => (float[] y) {{ x = DequantizeLinear (codes, s, z)  {body} }}",
        opset,
        **CONSTANTS,
        **constants,
    )


@pytest.mark.parametrize(
    "body",
    [
        "a = Div (x, root)  b = Erf (a)  c = Add (b, one)  d = Mul (x, c)  y = Mul (d, half)",
        "a = Div (x, root)  b = Erf (a)  c = Add (one, b)  d = Mul (half, c)  y = Mul (x, d)",
        """h = Mul (x, half)  p = Pow (x, three)  a = Mul (p, cubic)  b = Add (x, a)
           c = Mul (b, slope)  d = Tanh (c)  e = Add (d, one)  y = Mul (h, e)""",
        'y = Gelu <approximate = "tanh"> (x)',
        "y = LayerNormalization <axis = -1> (x, gamma, beta)",
        """m = ReduceMean (x, last)  c = Sub (x, m)  p = Pow (c, two)  v = ReduceMean (p, last)
           e = Add (v, epsilon)  r = Sqrt (e)  d = Div (c, r)  g = Mul (d, gamma)
           y = Add (g, beta)""",
    ],
)
def test_one_kernel(body):
    compare(after_codes(body, 20, last=[2]), FEEDS, steps=2, atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "a = Div (x, two)  b = Erf (a)  c = Add (b, one)  d = Mul (x, c)  y = Mul (d, half)",
        """m = ReduceMean <axes = [1]> (x)  c = Sub (x, m)  p = Mul (c, c)
           v = ReduceMean <axes = [1]> (p)  e = Add (v, epsilon)  r = Sqrt (e)  d = Div (c, r)
           y = Mul (d, gamma)""",
        """k = Transpose <perm = [0, 2, 1]> (x)  a = MatMul (x, k)  p = Softmax <axis = 1> (a)
           y = MatMul (p, x)""",
    ],
)
def test_look_alikes_keep_their_meaning(body):
    compare(after_codes(body), FEEDS)


@pytest.mark.parametrize(
    "weighting",
    [
        "p = Softmax (a)",
        "b = Div (a, root)  c = Add (b, penalty)  p = Softmax <axis = 3> (c)",
        "b = Mul (a, half)  c = Where (causal, b, lowest)  d = Softmax (c)  p = Cast <to = 1> (d)",
        "b = Where (causal, a, lowest)  c = Add (penalty, b)  p = Softmax (c)",
        "b = Where (causal, infinity, a)  c = Softmax (b)  d = IsNaN (c)  p = Where (d, zero, c)",
    ],
)
def test_attention(weighting):
    body = f"""n = Neg (x)  h = Reshape (n, heads)  q = Transpose <perm = [0, 2, 1, 3]> (h)
        k = Transpose <perm = [0, 2, 3, 1]> (h)  a = MatMul (q, k)  {weighting}
        m = MatMul (p, q)  o = Transpose <perm = [0, 2, 1, 3]> (m)  y = Reshape (o, joined)"""
    coverage = compare(after_codes(body), FEEDS, steps=2).coverage()
    assert [(row.macs, row.where) for row in coverage.layers] == [(400, "float kernel")] * 2


def test_projections_of_one_input_are_one_product():
    projections = "".join(
        f"""f{n} = DequantizeLinear (w{n}, ws)  m{n} = MatMul (x, f{n})
            b{n} = Add (m{n}, {bias})  h{n} = Reshape (b{n}, heads) """
        for n, bias in enumerate(["gamma", "beta", "gamma"])
    )
    body = f"{projections}  y = Sum (h0, h1, h2)"
    constants = {f"w{n}": weights(8, 8, seed=n) for n in range(3)}
    session = compare(after_codes(body, ws=scales(8), **constants), FEEDS, steps=2)
    assert [row.macs for row in session.coverage().layers] == [2 * 5 * 8 * 8] * 3


def test_a_block_is_norm_and_two_products():
    body = """n = LayerNormalization (x, gamma, beta)  sm = Mul (n, gamma)
        q = QuantizeLinear (sm, s, z)  d = DequantizeLinear (q, s, z)
        wf = DequantizeLinear (w, ws)  m = MatMul (d, wf)  b = Add (m, beta)  g = Gelu (b)
        sh = Sub (g, beta)  r = QuantizeLinear (sh, s, z)  e = DequantizeLinear (r, s, z)
        k = MatMul (e, wf)  c = Add (k, gamma)  y = Add (c, n)"""
    compare(after_codes(body, 20, w=weights(8, 8), ws=scales(8)), FEEDS, steps=4, atol=0.01)


@pytest.mark.parametrize(
    "spelling",
    [
        "r = Sqrt (v) u = Div (real, r) y = Mul (u, g)",
        "r = Sqrt (v) i = Reciprocal (r) u = Mul (i, real) y = Mul (g, u)",
        "i = Pow (v, minus_half) u = Mul (real, i) c = Cast <to = 1> (u) y = Mul (g, c)",
        "y = RMSNormalization <epsilon = 0.5> (real, g)",
    ],
)
def test_rms_norm_is_one_kernel(spelling):
    model = parse(
        f"""(uint8[2,3,8] x) => (float[] y) {{ real = DequantizeLinear (x, s)
            squares = Mul (real, real) mean = ReduceMean (squares, last) v = Add (mean, e)
            {spelling} }}""",
        opset=23,
        s=0.01,
        last=[-1],
        e=0.5,
        minus_half=-0.5,
        g=floats(8),
    )
    compare(model, {"x": codes(2, 3, 8)}, steps=2)


def test_fused_skip_norm_and_fast_gelu_need_no_island():
    model = parse(
        """(uint8[2,3,8] x, float[2,3,8] skip) => (float[] y, float[] total) {
            real = DequantizeLinear (x, s) curved = com.microsoft.FastGelu (real, a)
            y, "", "", total = com.microsoft.SkipLayerNormalization (curved, skip, g, b, a) }""",
        s=0.01,
        **{name: floats(8, seed=seed) for seed, name in enumerate("abg")},
    )
    compare(model, {"x": codes(2, 3, 8), "skip": floats(2, 3, 8)}, steps=4)
