import numpy as np
import pytest

from qtool.calibration.statistics import TensorStatistics
from qtool.quantization.distribution import Distribution
from qtool.quantization.options import QuantizeOptions
from qtool.quantization.ranges import choose_range, quantizer_for
from qtool.quantization.targets import CALIBRATED

VALUES = np.random.default_rng(0).laplace(size=(250_000, 4)).astype(np.float32)


def chosen(values, method, **options):
    statistics = TensorStatistics.suited_to(values, -1)
    for part in np.array_split(values, 10):
        statistics.observe(part)
    return choose_range(
        Distribution.of(statistics), CALIBRATED, QuantizeOptions(method=method, **options)
    )


def error(values, low, high):
    quantizer = quantizer_for(low, high, CALIBRATED)
    rounded = np.rint(values / quantizer.scale) * quantizer.scale
    return np.mean((rounded.clip(*quantizer.bounds) - values) ** 2)


def test_minmax_is_the_observed_range():
    assert chosen(VALUES, "minmax") == (VALUES.min(), VALUES.max())


def test_percentile_matches_numpy():
    expected = np.percentile(VALUES, [0.1, 99.9])
    np.testing.assert_allclose(chosen(VALUES, "percentile", percentile=99.9), expected, rtol=0.02)


def test_mse_is_near_the_best_range_found_by_trial():
    best = min(error(VALUES, -limit, limit) for limit in np.linspace(6, 14, 17))
    assert (
        error(VALUES, *chosen(VALUES, "mse"))
        < 1.03 * best
        < error(VALUES, VALUES.min(), VALUES.max())
    )


def test_entropy_ignores_a_far_outlier_and_keeps_the_bulk():
    values = VALUES.copy()
    values[0, 0] = 60
    low, high = chosen(values, "entropy")
    assert low < -4
    assert 4 < high < 30


def test_auto_clips_less_than_mse():
    assert chosen(VALUES, "mse")[1] < chosen(VALUES, "auto")[1] <= VALUES.max()


@pytest.mark.parametrize("method", ["auto", "minmax", "percentile", "entropy", "mse"])
@pytest.mark.parametrize("value", [0.0, 3.0, -3.0])
def test_a_constant_tensor_stays_exact(method, value):
    values = np.full((100, 4), value, np.float32)
    assert error(values, *chosen(values, method)) < 1e-9
