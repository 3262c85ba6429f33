"""What the conformance list cannot show of the block-quantized product: meaning, size, checks."""

from dataclasses import replace

import numpy as np
import pytest

from qtool.errors import QtoolError
from qtool.kernels import BlockWeights, get_backend
from tests.kernels.backends import NATIVE, needs_native, open_backend


def weights(depth=576, columns=64, bits=4, size=128):
    rng, grid = np.random.default_rng(0), (-(-depth // size), columns)
    values, zeros = (rng.integers(0, 1 << bits, s, np.uint8) for s in ((depth, columns), grid))
    scale = rng.uniform(0.01, 0.02, grid).astype(np.float16).astype(np.float32)
    return BlockWeights(values, scale, zeros, bits, size, depth)


def product(backend, given, x):
    out = np.empty((len(x), given.values.shape[1]), np.float32)
    backend.block_gemm(given).bind(x, out)()
    return out


@pytest.mark.parametrize("bits", [4, 8])
def test_an_input_that_needs_no_rounding_gives_the_float_product(bits):
    given = weights(bits=bits)
    x = np.random.default_rng(1).integers(-127, 128, (3, 576)).astype(np.float32)
    x[:, ::128] = 127
    zero, scale = (np.repeat(a, 128, 0)[:576] for a in (given.zero_point, given.scale))
    exact = x @ ((given.values - zero.astype(float)) * scale)
    np.testing.assert_allclose(product(get_backend("reference"), given, x), exact, atol=2e-3)


@pytest.mark.parametrize("label", NATIVE[::2])
def test_packing_takes_no_more_room_than_the_file(label):
    pack, given = open_backend(label).block_gemm, weights()
    codes, blocks = given.values.size // 2, given.scale.size
    assert pack(given).packed_bytes == codes + blocks * 2.5
    assert pack(replace(given, zero_point=8)).packed_bytes == codes + blocks * 2
    assert pack(replace(given, scale=given.scale / 3)).packed_bytes == codes + blocks * 4.5


@pytest.mark.parametrize("label", NATIVE[::2])
def test_every_finite_float16_scale_is_packed_exactly(label):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    scale = halves[None, np.isfinite(halves)]
    given = BlockWeights(np.ones(scale.shape, np.uint8), scale, 0, 4, 16, 1)
    backend, x = open_backend(label), np.full((1, 1), 127, np.float32)
    assert backend.block_gemm(given).packed_bytes == scale.size * (8 + 2)
    np.testing.assert_array_equal(product(backend, given, x), 127 * scale.astype(np.float32))


@pytest.mark.parametrize("label", ["reference", *NATIVE[-1:]])
@pytest.mark.parametrize(
    "change",
    [
        {"bits": 3},
        {"bits": 8, "paired": True},
        {"block_size": 24},
        {"block_size": 64},
        {"depth": 575},
        {"zero_point": np.zeros((5, 64), np.int8)},
    ],
)
def test_weights_that_do_not_fit_are_refused(label, change):
    with pytest.raises(QtoolError):
        open_backend(label).block_gemm(replace(weights(), **change))


@needs_native
def test_a_bound_kernel_can_be_told_to_do_only_its_first_rows():
    backend, used = get_backend("native"), np.zeros(1, np.int64)
    weights = BlockWeights(np.ones((32, 5), np.uint8), np.ones((1, 5), np.float32), 0, 8, 32, 32)
    x, out = np.full((11, 32), 127, np.float32), np.zeros((11, 5), np.float32)
    kernel = backend.first_rows(backend.block_gemm(weights).bind(x, out), used, 11)
    for count, done in ((1, 1), (7, 7), (12, 11), (-3, 11)):
        used[0], out[...] = count, 0
        kernel()
        assert out.tolist() == [[127 * 32] * 5] * done + [[0] * 5] * (11 - done)
