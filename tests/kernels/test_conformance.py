"""Every backend, path and thread count gives the reference's bits."""

import functools

import numpy as np
import pytest

from qtool.kernels import get_backend
from tests.kernels.backends import DEVICE, NATIVE, OTHERS, open_backend
from tests.kernels.cases import CASES, outputs


@functools.cache
def expected(name, seed):
    return outputs(name, seed, get_backend("reference"))


@pytest.mark.parametrize("label", NATIVE + OTHERS)
@pytest.mark.parametrize("name", CASES)
def test_equals_the_reference(name, label):
    backend = open_backend(label)
    # XLA compiles each draw afresh, so it gets them all only when a device is named.
    share = 12 if label == "xla" and not DEVICE else 1
    for seed in range(-(-CASES[name][1] // share)):
        for got, want in zip(outputs(name, seed, backend), expected(name, seed), strict=True):
            if not np.array_equal(got, want, equal_nan=want.dtype == np.float32):
                np.testing.assert_array_equal(got, want, err_msg=f"seed {seed}")
