"""A chain of XLA kernels is one computation, whatever views its kernels use."""

import numpy as np
import pytest

from qtool.kernels import Kernel, Quant, get_backend
from tests.kernels.backends import open_backend

TABLE = np.random.default_rng(0).permutation(256).astype(np.uint8)


def run_on(backend, wire):
    memory = np.arange(3 * 48, dtype=np.uint8).reshape(3, 4, 12)
    backend.chain(wire(backend, *memory))()
    return memory


def transposed(backend, a, b, c):
    return [backend.lookup(a, b.reshape(12, 4).T, TABLE), backend.lookup(b, c, TABLE)]


def sliced_backwards(backend, a, b, c):
    return [backend.lookup(a, b[::-1], TABLE), backend.lookup(b[:, ::-3], c[:, :4], TABLE)]


def joined(backend, a, b, c):
    halves = [backend.copy(a[:, 7:], b[:, :5]), backend.lookup(a[:, :7], b[:, 5:], TABLE)]
    return [*halves, backend.lookup(b, c, TABLE)]


def partly_from_the_host(backend, a, b, c):
    return [backend.lookup(a[:, :3], b[:, 2:5], TABLE), backend.lookup(b, c, TABLE)]


def overwritten_and_broadcast(backend, a, b, c):
    steps = [backend.lookup(a, b, TABLE), backend.lookup(b, a, TABLE)]
    return [*steps, backend.add(a, b[1], c, Quant(), Quant(), Quant(2.0))]


def around_a_host_step(backend, a, b, c):
    host = Kernel("numpy", lambda: np.invert(b, out=a))
    return [backend.lookup(a, b, TABLE), host, backend.lookup(a, c, TABLE)]


@pytest.mark.parametrize(
    "wire",
    [
        transposed,
        sliced_backwards,
        joined,
        partly_from_the_host,
        overwritten_and_broadcast,
        around_a_host_step,
    ],
)
def test_a_chain_equals_its_kernels_in_turn(wire):
    got = run_on(open_backend("xla"), wire)
    np.testing.assert_array_equal(got, run_on(get_backend("reference"), wire))


def test_what_only_the_chain_reads_never_reaches_the_host():
    backend = open_backend("xla")
    x, middle, out = np.arange(9, dtype=np.uint8), np.zeros(9, np.uint8), np.zeros(9, np.uint8)
    backend.chain([backend.lookup(x, middle, TABLE), backend.lookup(middle, out, TABLE)], [1, 2])()
    np.testing.assert_array_equal(out, TABLE[TABLE[x]])
    assert not middle.any()
