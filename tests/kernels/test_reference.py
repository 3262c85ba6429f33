"""The reference against independent statements of the same arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from qtool.kernels import (
    IntegerWeights,
    LayerNorm,
    Quant,
    Quantize,
    Residual,
    ToCodes,
    ToInt32,
    Window,
    get_backend,
)
from qtool.kernels.reference import floats, integer

backend = get_backend("reference")


def test_rounding_goes_to_even_before_the_zero_point_is_added():
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -np.inf, np.nan], np.float32)
    assert integer.quantize(x, Quantize(Quant(1, 11))).tolist() == [11, 13, 13, 11, 9, 255, 0, 0]


def test_convolution_equals_plain_loops():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (1, 7, 8, 4), np.uint8)
    w = rng.integers(-128, 128, (6, 2, 2, 3), np.int8)
    zero, bias = np.arange(6) - 3, np.arange(6, dtype=np.int32) * 1000
    window = Window((2, 3), strides=(2, 1), dilations=(1, 2), pads=(1, 2, 0, 1))
    out = np.empty((1, 4, 7, 6), np.int32)
    backend.conv(Quant(1, 9), IntegerWeights(w, 1, zero, bias), ToInt32(), window, 2).bind(x, out)()
    want = np.zeros(out.shape, np.int64) + bias
    for y, u, n, c, i, j in np.ndindex(4, 7, 6, 2, 2, 3):
        row, column = 2 * y - 1 + i, u - 2 + 2 * j
        if 0 <= row < 7 and 0 <= column < 8:
            code = int(x[0, row, column, n // 3 * 2 + c])
            want[0, y, u, n] += (code - 9) * (int(w[n, c, i, j]) - zero[n])
    np.testing.assert_array_equal(out, want)


def test_a_fused_residual_equals_the_two_operators():
    rng = np.random.default_rng(1)
    x, other = rng.integers(0, 256, (2, 9, 16), np.uint8)
    weights = IntegerWeights(rng.integers(-64, 64, (16, 16), np.int8), 0.01)
    own, second = Quant(0.1, 120), Residual(Quant(0.07, 90), Quant(0.11, 100, low=100))
    fused, first, separate = np.empty((3, 9, 16), np.uint8)
    layer = backend.gemm(Quant(0.05, 128), weights, ToCodes(own))
    layer.bind(x, first)()
    backend.add(first, other, separate, own, second.input, second.output)()
    layer.bind(x, fused, residual=other, epilogue=ToCodes(own, second))()
    np.testing.assert_array_equal(fused, separate)
    real = (first - 120.0) * 0.1 + (other - 90.0) * 0.07
    np.testing.assert_allclose((fused - 100.0) * 0.11, real.clip(0, 155 * 0.11), atol=0.056)


@pytest.mark.parametrize(
    ("count_padding", "want"), [(False, [15, 30, 50, 60]), (True, [10, 30, 50, 30])]
)
def test_average_pooling_counts_padding_but_not_overhang(count_padding, want):
    x = np.array([10, 20, 30, 40, 50, 60], np.uint8).reshape(1, 6, 1)
    window = Window((3,), strides=(2,), pads=(1, 1), ceil_mode=True)
    out = integer.average_pool(x, window, Quant(), Quant(), count_padding)
    assert out.ravel().tolist() == want


def test_fma_rounds_once():
    # Each product is half an ulp of c, give or take less than float64 can hold beside c.
    sides = [(1 + 2**-23, 1 - 2**-23), (1 + 2**-12, 1 - 2**-12 + 2**-24), (1, 1)]
    differed = 0
    for (a, b), c, sign in itertools.product(sides, (2**24, 2**24 + 2), (1, -1)):
        exact = Fraction(a) * Fraction(b) + c
        want = sign * 2 * round(exact / 2)
        got = floats.fma(np.float32([sign * a]), np.float32([b]), np.float32([sign * c]))
        assert got[0] == want
        differed += np.float32(sign * (a * b + c)) != want
    assert differed


@pytest.mark.parametrize(
    ("kind", "gate"),
    [
        ("erf", lambda x: math.erf(x / math.sqrt(2))),
        ("tanh", lambda x: math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ],
)
def test_gelu_is_accurate(kind, gate):
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    want = [0.5 * value * (1 + gate(value)) for value in x.tolist()]
    np.testing.assert_allclose(floats.gelu(x, kind), want, rtol=2e-7, atol=2e-7)


def test_sigmoid_is_accurate():
    x = np.linspace(-80, 80, 4001, dtype=np.float32)
    want = 1 / (1 + np.exp(-x.astype(np.float64)))
    np.testing.assert_allclose(floats.sigmoid(x), want, rtol=1e-5)
    np.testing.assert_allclose(floats.sigmoid(x), want, rtol=0, atol=2e-7)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_softmax_and_layer_norm_are_accurate():
    x = np.random.default_rng(2).normal(50, 5, (8, 100)).astype(np.float32)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(floats.softmax(x), softmax(wide), rtol=1e-5)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 0.5) * 2 + 1
    spec = LayerNorm(np.full(100, 2.0), np.ones(100), 0.5)
    np.testing.assert_allclose(floats.layer_norm(x, spec), want, atol=1e-5)


def test_attention_is_accurate_and_a_fully_masked_query_gives_zeros():
    q, k, v = np.random.default_rng(3).normal(size=(3, 1, 2, 9, 8)).astype(np.float32)
    mask = np.triu(np.full((9, 9), -np.inf, np.float32))
    out = np.empty_like(q)
    backend.attention(q, k, v, out, 0.3, mask=mask)()
    scores = q.astype(np.float64) @ k.swapaxes(2, 3) * 0.3 + mask
    np.testing.assert_allclose(out[:, :, 1:], softmax(scores[:, :, 1:]) @ v, atol=2e-6)
    assert not out[:, :, 0].any()
