import numpy as np
import onnx_ir as ir
import pytest

from qtool.data.dataset import Batch
from qtool.measure.error import MAX_SQNR_DB, ErrorSums

INF, NAN = np.inf, np.nan


def output_sqnr(expected, actual, mask=None, shape=None):
    batch = Batch({}, ("first",), token_mask=mask)
    value, sums = ir.Value(name="y", shape=shape and ir.Shape(shape)), ErrorSums()
    sums.add_outputs("model", [value], batch, *({"y": np.float32(x)} for x in (expected, actual)))
    return sums.output_sqnr("model")


@pytest.mark.parametrize(
    ("expected", "actual", "db"),
    [
        ([10, 0], [10, 1], 20),
        ([1e30, 0], [1e30, 1e29], 20),
        ([10, -INF], [11, -INF], 20),
        ([10, NAN], [11, NAN], 20),
        ([10, 0], [10, NAN], -MAX_SQNR_DB),
        ([10, 0], [10, INF], -MAX_SQNR_DB),
        ([10, -INF], [10, NAN], -MAX_SQNR_DB),
        ([10, 0], [10, 0, 0], 0),
        ([], [], MAX_SQNR_DB),
    ],
)
def test_what_counts_as_error(expected, actual, db):
    assert output_sqnr([expected], [actual]) == pytest.approx(db, abs=1e-4)


@pytest.mark.parametrize("shape", [(1, 2), (1, 2, 3), (1, 2, 3, 4), (1, 3, 2, 4)])
def test_padding_is_left_out(shape):
    expected, actual = np.full(shape, 10), np.full(shape, 11)
    np.moveaxis(actual, shape.index(2), 0)[1] = 1000
    declared = ["tokens" if size == 2 else size for size in shape]
    assert output_sqnr(expected, actual, np.array([[True, False]]), declared) == pytest.approx(20)


def test_classes_are_not_taken_for_tokens():
    assert output_sqnr([[10, 0]], [[10, 1]], np.array([[True, False]]), [1, 2]) == pytest.approx(20)
