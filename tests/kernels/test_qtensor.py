import numpy as np
import pytest

from qtool import QTensor, QtoolError

rng = np.random.default_rng(0)
IMAGE = rng.normal(0.5, 1, (2, 4, 6, 6))
FILTERS = rng.normal(size=(4, 2, 3, 3)) * np.array([1, 10, 0.1, 3]).reshape(4, 1, 1, 1)


def assert_nearest(tensor, real):
    half_step = float(tensor.scale.max()) * 0.5001
    np.testing.assert_allclose(tensor.dequantize(), real, atol=half_step, rtol=0)


def test_an_asymmetric_range_converts_both_ways():
    q = QTensor.quantize([-1, 0, 4.1, 9], -1, 4.1)
    assert (q.dtype, q.zero_point, q.values.tolist()) == (np.uint8, 50, [0, 50, 255, 255])
    np.testing.assert_allclose(q.range(), (-1, 4.1), rtol=1e-6)
    again = QTensor.from_range(q.values, *q.range())
    assert (again.scale, again.zero_point) == (q.scale, 50)


def test_a_range_is_widened_to_hold_zero():
    assert QTensor.quantize([2.0, 5.1]).range() == pytest.approx((0, 5.1))
    assert QTensor.quantize([0.0, 0.0]).dequantize().tolist() == [0, 0]
    assert QTensor.quantize(-1.5, dtype=np.int8).zero_point == 127


def test_a_symmetric_range_uses_127_codes_each_way():
    q = QTensor.quantize([-9, -2.54, 1], -2.54, 1, symmetric=True)
    assert (q.dtype, q.zero_point, q.values.tolist()) == (np.int8, 0, [-127, -127, 50])
    np.testing.assert_allclose(q.range(symmetric=True), (-2.54, 2.54), rtol=1e-6)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantizing_errs_by_half_a_step_at_most(axis, dtype):
    q = QTensor.quantize(FILTERS, dtype=dtype, axis=axis)
    assert q.scale.shape == (() if axis is None else (FILTERS.shape[axis],))
    assert_nearest(q, FILTERS)
    assert_nearest(q.requantize(0.25, 3, np.int8), q.dequantize())


def test_int32_codes():
    q = QTensor.quantize([-3.0, 1, 3], dtype=np.int32, symmetric=True)
    assert abs(q.values).max() > 2**30
    np.testing.assert_allclose(q.dequantize(), [-3, 1, 3], rtol=1e-6)


def test_a_product_has_the_product_of_the_steps_and_the_range_of_int32():
    a = QTensor.quantize(IMAGE)
    b = QTensor.quantize(IMAGE[0, 0, :, :5], dtype=np.int8, axis=1)
    product = a @ b
    assert (product.dtype, product.axis) == (np.int32, 3)
    np.testing.assert_array_equal(product.scale, a.scale * b.scale)
    step = product.scale.astype(np.float64)
    np.testing.assert_array_equal(product.range(), (step * -(2**31), step * (2**31 - 1)))
    np.testing.assert_allclose(product.dequantize(), a.dequantize() @ b.dequantize(), atol=1e-5)


@pytest.mark.parametrize("groups", [2, 4])
def test_convolution(groups):
    x = QTensor.quantize(IMAGE)
    w = QTensor.quantize(FILTERS[:, : 4 // groups], symmetric=True, axis=0)
    out = x.conv(w, [100, 0, 0, 0], strides=(2, 2), pads=(1, 1, 1, 1), groups=groups)
    assert (out.shape, out.axis) == ((2, 4, 3, 3), 1)
    corner = x.dequantize()[1, : 4 // groups, :2, :2] * w.dequantize()[0, :, 1:, 1:]
    assert out.dequantize()[1, 0, 0, 0] == pytest.approx(corner.sum() + 100 * out.scale[0], 1e-4)


def test_elementwise_operations():
    a, b = QTensor.quantize(IMAGE), QTensor.quantize(IMAGE[:, :, :1, :1], symmetric=True)
    assert_nearest(a.add(b, 0.06, 110), a.dequantize() + b.dequantize())
    assert_nearest(a.multiply(b, 0.1, 0, np.int8), a.dequantize() * b.dequantize())
    assert_nearest(b.lookup(np.tanh, 0.01, 128), np.tanh(b.dequantize()))


def test_pooling():
    x = QTensor.quantize(IMAGE)
    windows = x.dequantize().reshape(2, 4, 3, 2, 3, 2)
    np.testing.assert_array_equal(
        x.max_pool((2, 2), strides=(2, 2)).dequantize(), windows.max((3, 5))
    )
    assert_nearest(x.average_pool((2, 2), strides=(2, 2)), windows.mean((3, 5)))
    assert_nearest(x.average_pool(), x.dequantize().mean((2, 3), keepdims=True))


CODES = np.ones((2, 3), np.uint8)


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("not float64", lambda: QTensor(IMAGE, 1)),
        ("positive", lambda: QTensor(CODES, 0)),
        ("from 0 to 255", lambda: QTensor(CODES, 1, 256)),
        ("do not fit axis 0", lambda: QTensor(CODES, [1, 1, 1], axis=0)),
        ("no axis 2", lambda: QTensor(CODES, 1, axis=2)),
        ("lower one first", lambda: QTensor.from_range(CODES, 1, -1)),
        ("NaN", lambda: QTensor.quantize([np.nan])),
        ("cannot be multiplied", lambda: QTensor(CODES, 1) @ QTensor(CODES, 1)),
        ("requantize it", lambda: QTensor(CODES, [1, 2], axis=0) @ QTensor(CODES.T, 1)),
        ("do not broadcast", lambda: QTensor(CODES, 1).add(QTensor(CODES.T, 1), 1)),
    ],
)
def test_misuse_is_explained(message, fault):
    with pytest.raises(QtoolError, match=message):
        fault()
