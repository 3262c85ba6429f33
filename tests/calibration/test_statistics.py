import itertools
import math
from dataclasses import asdict

import numpy as np
import pytest

from qtool.calibration import exact_sum
from qtool.calibration.statistics import TensorStatistics
from qtool.kernels import statistics as kernels
from qtool.quantization.distribution import Distribution


def calls(shapes):
    random = np.random.default_rng(0)
    arrays = [random.standard_cauchy(shape).astype(np.float32) for shape in shapes]
    return [array * (array > -1) * np.float32(7.0**index) for index, array in enumerate(arrays)]


def observed(arrays, ids, axis=-2):
    statistics = TensorStatistics.suited_to(arrays[ids[0]], axis)
    for call in ids:
        statistics.observe(arrays[call])
    return statistics


def test_moments_and_extremes_match_numpy():
    arrays = calls([(2, 3, 50)] * 4)
    statistics, whole = observed(arrays, range(4)), np.concatenate(arrays).astype(np.float64)
    found = Distribution.of(statistics)
    np.testing.assert_array_equal([found.low, found.high], [whole.min((0, 2)), whole.max((0, 2))])
    np.testing.assert_allclose(found.mean, whole.mean((0, 2)), rtol=1e-5)
    np.testing.assert_allclose(found.variance, whole.var((0, 2)), rtol=1e-5)
    np.testing.assert_allclose(found.nonzero, (whole != 0).mean((0, 2)))
    highs = np.sort([array.max((0, 2)) for array in arrays], axis=0)
    np.testing.assert_array_equal(statistics.runners_up[:, 1], highs[-2])


@pytest.mark.parametrize("last_channels", [3, 5], ids=["steady", "varying channels"])
def test_any_order_and_split_gives_the_same_statistics(last_channels):
    arrays = calls([(2, 3, 9)] * 3 + [(2, last_channels, 9)])
    expected = asdict(observed(arrays, range(4)))
    for order, cut in itertools.product(itertools.permutations(range(4)), (1, 2)):
        merged = observed(arrays, order[:cut])
        merged.merge(observed(arrays, order[cut:]))
        actual = asdict(merged)
        if last_channels != 3:  # pooled sums are rounded for each call, not for each channel
            np.testing.assert_allclose(
                *(exact_sum.value(x["sums"]) for x in (actual, expected)), 1e-6
            )
            actual["sums"] = expected["sums"]
        np.testing.assert_equal(actual, expected)


def test_sums_are_exact():
    terms = np.float32([1e20, 3.25, -1e20, 1e-38, 2.0**-149, -0.5])
    limbs = np.zeros((1, exact_sum.LIMBS), np.int64)
    for term in terms:
        exact_sum.add(limbs, term[None])
    assert exact_sum.value(limbs)[0] == math.fsum(terms.tolist())


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, np.finfo(np.float32).min])
def test_a_value_without_a_usable_range_is_noticed(poison):
    (array,) = calls([(2, 3, 9)])
    array[1, 2, 3] = poison
    assert not observed([array], [0]).finite


@pytest.mark.parametrize("size", [1e-44, 1e-20, 1, 1e9])
@pytest.mark.parametrize("axis", [-2, None])
@pytest.mark.parametrize("shape", [(1, 1, 1), (70, 33, 1), (2, 3, 49), (1, 2, 5001)])
def test_the_compiled_kernels_match_numpy(shape, axis, size, monkeypatch):
    arrays = calls([shape] * 4)
    np.testing.assert_allclose(
        kernels.channel_moments(arrays[0]), kernels.reference_moments(arrays[0]), rtol=1e-4
    )
    # The histograms slide by nothing, by a few bins and by more than their width.
    arrays = [x * np.float32(size * by) for x, by in zip(arrays, (1, 1e-3, 0.1, 1e3), strict=True)]
    actual = observed(arrays, range(4), axis)
    monkeypatch.setattr("qtool.calibration.statistics.IS_COMPILED", False)
    np.testing.assert_equal(asdict(actual), asdict(observed(arrays, range(4), axis)))
    assert actual.counts.sum() == 4 * arrays[0].size
