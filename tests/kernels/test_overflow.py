"""Inputs built to break each shortcut: saturating pairs, int16 runs and Winograd's modulus."""

import numpy as np
import pytest

from qtool.kernels import IntegerWeights, Quant, ToInt32, Window, get_backend
from tests.kernels.backends import ISAS, OTHERS, open_backend

pytestmark = pytest.mark.parametrize("label", [f"native-{isa}-2" for isa in ISAS] + OTHERS)


def assert_exact(label, x, zero, w):
    out = np.empty((len(x), w.shape[1]), np.int32)
    open_backend(label).gemm(Quant(1, zero), IntegerWeights(w), ToInt32()).bind(x, out)()
    want = (x.astype(np.float64) - zero) @ w.astype(np.float64)
    np.testing.assert_array_equal(out, want.astype(np.int64).astype(np.int32))


@pytest.mark.parametrize(
    "pair", [(127, 127), (-128, -128), (127, -127), (127, 1), (127, 2), (-128, 0), (-128, -1)]
)
@pytest.mark.parametrize("zero", [0, 128, 255])
def test_extreme_pairs(label, pair, zero):
    x = np.tile(np.array([[255, 255], [255, 0], [0, 255], [0, 0]], np.uint8), (3, 128))
    assert_exact(label, x, zero, np.tile(np.array(pair, np.int8)[:, None], (128, 64)))


def test_one_unsafe_pair_among_safe_ones(label):
    w = np.ones((272, 200), np.int8)
    w[-2:, -1] = 100
    assert_exact(label, np.full((6, 272), 255, np.uint8), 250, w)


def test_sums_wrap_at_32_bits(label):
    assert_exact(label, np.full((4, 70000), 255, np.uint8), 0, np.full((70000, 2), 127, np.int8))


@pytest.mark.parametrize("size", [4, 8, 16, 31, 32, 33, 63, 64])
@pytest.mark.parametrize("zero", [0, 1, 128, 255])
def test_rows_parallel_to_a_column(label, size, zero):
    """Cauchy-Schwarz is tight there. Every magnitude appears, so some sit on each run's limit."""
    rng = np.random.default_rng(size)
    signs = rng.choice([-1, 1], 272) if zero == 128 else np.ones(272, int)
    w = rng.integers(-2, 3, (272, 64))
    w[:, 41] = signs * size * rng.choice([-1, 1])
    x = np.full((256, 6, 272), zero)
    x[np.arange(256), np.arange(256) % 6] += (np.arange(256) - zero)[:, None] * signs
    assert_exact(label, x.clip(0, 255).astype(np.uint8).reshape(-1, 272), zero, w.astype(np.int8))


@pytest.mark.parametrize("zero", [0, 100])
def test_large_products_anywhere_in_a_row(label, zero):
    """Each lane of each unit has its own limit."""
    rng = np.random.default_rng(zero)
    for start in range(0, 144, 2):
        places = (start + np.array([0, 1, 4, 5, 16, 17])) % 144
        x, w = np.full((6, 144), zero, np.uint8), rng.integers(-3, 4, (144, 64), np.int8)
        x[start % 6, places], w[places, start % 64] = 255, 60
        assert_exact(label, x, zero, w)


@pytest.mark.parametrize(("channels", "weight"), [(112, 127), (112, -128), (116, 127), (256, 64)])
@pytest.mark.parametrize("zero", [0, 255])
def test_winograd_on_both_sides_of_its_bound(label, channels, weight, zero):
    x = np.full((2, 16, 16, channels), 255 - zero, np.uint8)
    x[1] *= np.random.default_rng(0).integers(0, 2, (16, 16, 1), np.uint8)
    weights = IntegerWeights(np.full((16, channels, 3, 3), weight, np.int8))
    got, want = np.empty((2, 2, 16, 16, 16), np.int32)
    names = []
    for backend, out in ((open_backend(label), got), (get_backend("reference"), want)):
        layer = backend.conv(Quant(1, zero), weights, ToInt32(), Window((3, 3), pads=(1,) * 4))
        kernel = layer.bind(x, out)
        kernel()
        names.append(kernel.name)
    np.testing.assert_array_equal(got, want)
    if "-avx2-" in label:
        assert (names[0] == "winograd_avx2") == (abs(want).max() < 2**25)
