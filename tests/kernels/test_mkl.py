"""MKL saturates without VNNI; the backend must not."""

import numpy as np
import pytest

from qtool.kernels import IntegerWeights, Quant, ToInt32
from qtool.kernels.mkl.blas import can_saturate, load_library
from tests.kernels.backends import open_backend


@pytest.mark.parametrize("rows", [1, 3, 700])
@pytest.mark.parametrize("depth", [2, 7, 4099])
@pytest.mark.parametrize(
    ("pattern", "is_split"),
    [((127, 127), True), ((-128, -128), True), ((1, 127, 127, 1, -5, 0), False)],
)
def test_the_largest_products_are_exact(rows, depth, pattern, is_split):
    values = np.resize(np.array(pattern, np.int8), (37, len(pattern) * depth))[:, :depth].T
    assert can_saturate(values) == is_split
    x, out = np.full((rows, depth), 255, np.uint8), np.empty((rows, 37), np.int32)
    kernel = open_backend("mkl").gemm(Quant(), IntegerWeights(values), ToInt32()).bind(x, out)
    kernel()
    assert kernel.name == "gemm_mkl"
    assert (out == 255 * values.sum(axis=0, dtype=np.int32)).all()


def test_other_users_of_mkl_keep_their_thread_count():
    backend, set_threads = open_backend("mkl"), load_library().MKL_Set_Num_Threads_Local
    x, out = np.ones((2, 8), np.uint8), np.empty((2, 4), np.int32)
    before = set_threads(37)
    backend.gemm(Quant(), IntegerWeights(np.ones((8, 4), np.int8)), ToInt32()).bind(x, out)()
    assert set_threads(before) == 37
