"""Kernels stay inside their arrays, and refuse arrays that do not fit."""

import ctypes
import math
import mmap
import sys

import numpy as np
import pytest

from qtool.errors import QtoolError
from qtool.kernels import IntegerWeights, Quant, Quantize, ToFloat, ToInt32, Window, get_backend
from qtool.kernels.native import native_backend
from tests.kernels.backends import ISAS, needs_native
from tests.kernels.cases import CASES, Draw

BOTH = ["reference", pytest.param("native", marks=needs_native)]


class GuardedDraw(Draw):
    """Every tensor ends where unreadable memory begins."""

    def place(self, shape, dtype, written=False):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        usable = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
        guard = ctypes.c_void_p(memory.ctypes.data + usable)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        array = memory[usable - size : usable].view(dtype).reshape(shape)
        self.outputs += [array] * written
        return array


@pytest.mark.skipif(sys.platform == "win32", reason="uses mprotect")
@pytest.mark.parametrize("name", CASES)
def test_nothing_past_a_tensor_is_touched(name):
    for seed in range(20):
        draws = {isa: GuardedDraw(seed) for isa in ISAS}
        for isa, draw in draws.items():
            CASES[name][0](native_backend(isa, 1), draw)
            np.testing.assert_equal(draw.outputs, draws["scalar"].outputs)


class Recorder:
    """Stands between the Python wrappers and the extension, and keeps what they ask of it."""

    def __init__(self, machine):
        self.machine, self.calls = machine, []

    def __getattr__(self, name):
        def call(*args, **arguments):
            self.calls.append((getattr(self.machine, name), args, arguments))
            return self.calls[-1][0](*args, **arguments)

        return call if name != "pack" else self.machine.pack


@needs_native
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"casts_and_plain_arithmetic"}))  # NumPy's
def test_the_extension_refuses_any_array_that_is_too_small(name):
    from qtool.kernels.native.backend import NativeBackend

    backend = NativeBackend("scalar", 1)
    backend._machine = recorder = Recorder(backend._machine)
    for seed in range(8):
        CASES[name][0](backend, Draw(seed))
    assert recorder.calls
    for bind, args, arguments in recorder.calls:
        arrays = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}
        for key, array in arrays.items():
            # A table may have any number of rows, and a quantizer without codes is not read.
            unread = key in ("shift", "multiplier", "scales", "zeros") and "gamma" in arrays
            if unread and "codes" not in arrays:
                continue
            for axis in range(key == "table" and array.ndim == 2, array.ndim):
                with pytest.raises(ValueError, match=r"shape|short|fit|empty|aligned"):
                    bind(*args, **{**arguments, key: np.delete(array, -1, axis)})


@pytest.mark.parametrize("name", BOTH)
def test_arrays_that_do_not_fit_are_named(name):
    backend = get_backend(name)
    weights = IntegerWeights(np.ones((8, 4), np.int8))
    layer = backend.gemm(Quant(), weights, ToInt32())
    x, out = np.ones((3, 8), np.uint8), np.ones((3, 4), np.int32)
    faults = {
        r"input has shape \(3, 7\)": lambda: layer.bind(x[:, :7], out),
        r"output has shape \(2, 4\)": lambda: layer.bind(x, out[:2]),
        "output is int32, but float32": lambda: layer.bind(x, out, epilogue=ToFloat()),
        "epilogue adds none": lambda: layer.bind(x, out, residual=out),
        "scale has shape": lambda: backend.gemm(Quant(), IntegerWeights(x, np.ones(3)), ToInt32()),
        "do not fit": lambda: backend.conv(Quant(), weights, ToInt32(), Window((3,))),
        "smaller than": lambda: backend.max_pool(x[None], x[None], Window((4,))),
        "not a valid window": lambda: Window((3, 3), strides=(0, 1)),
    }
    for message, fault in faults.items():
        with pytest.raises(QtoolError, match=message):
            fault()


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_embedding_index_out_of_range_is_an_error_for_that_call(name, index):
    indices, out = np.array([1, index]), np.empty((2, 3), np.float32)
    table = np.arange(15, dtype=np.int8).reshape(5, 3)
    kernel = get_backend(name).embedding(indices, out, table, np.float32(2))
    with pytest.raises(QtoolError, match=f"Index {index} is outside an embedding table of 5 rows"):
        kernel()
    indices[1] = -1
    kernel()
    assert out.tolist() == [[6, 8, 10], [24, 26, 28]]


@pytest.mark.parametrize("name", BOTH)
def test_empty_tensors(name):
    backend = get_backend(name)
    nothing, sums = np.empty((2, 0), np.uint8), np.ones((2, 2), np.int32)
    backend.matmul(nothing, nothing.T, sums, Quant(1, 3), Quant(1, 4), ToInt32())()
    assert not sums.any()
    params = np.zeros(2, np.float32)
    backend.dynamic_quantize(np.empty((2, 0), np.float32), nothing, params)()
    assert params.tolist() == [1, 0]
    weights = IntegerWeights(np.ones((2, 2, 1), np.int8), bias=np.int32([7, 8]))
    layer = backend.conv(Quant(1, 3), weights, ToInt32(), Window((1,), pads=(1, 1)))
    layer.bind(np.empty((0, 5, 2), np.uint8), np.empty((0, 7, 2), np.int32))()
    layer.bind(np.empty((1, 0, 2), np.uint8), sums[None])()
    assert sums.tolist() == [[7, 8], [7, 8]]


@pytest.mark.parametrize("name", BOTH)
def test_a_chain_runs_in_order_on_what_its_arrays_hold_now(name):
    backend = get_backend(name)
    x, codes = np.zeros((2, 3), np.float32), np.empty((2, 3), np.uint8)
    out = np.empty((3, 2), np.float32).T
    chain = backend.chain(
        [
            backend.quantize(x, codes, Quantize(Quant(0.5))),
            backend.add(codes, codes, codes, Quant(), Quant(), Quant()),
            backend.dequantize(codes, out, Quant(np.float32([1, 2, 3]))),
        ]
    )
    x += 1
    chain()
    assert out.tolist() == [[4, 8, 12]] * 2
