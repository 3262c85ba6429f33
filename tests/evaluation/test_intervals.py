import numpy as np
import pytest

from qtool.evaluation.intervals import GroupedSums, interval, student_t
from tests.evaluation.kit import Echo, with_flips


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 12.706), (2, 4.303), (3, 3.182), (15, 2.131), (1000, 1.962)]
)
def test_student_t_matches_the_tables(freedom, tabled):
    assert student_t(0.975, freedom) == pytest.approx(tabled, abs=0.005)


def test_a_drop_has_the_width_of_the_paired_formula(tmp_path):
    top1 = with_flips(tmp_path, 500, broke=30, fixed=10).scores().metrics["top1"]
    half = 1.96 * np.sqrt((40 / 500 - (20 / 500) ** 2) / 500)
    assert top1.drop == pytest.approx(0.04)
    assert top1.drop_interval == pytest.approx((0.04 - half, 0.04 + half), abs=0.001)


def test_no_change_in_few_samples_is_not_certainty(tmp_path):
    low, high = with_flips(tmp_path, 20, broke=0).scores().metrics["top1"].drop_interval
    assert low == pytest.approx(-0.1), "from 90%, no model gains more"
    assert high > 0.1


def test_an_error_cannot_fall_below_zero(tmp_path):
    labels = np.linspace(0.5, 9.5, 4)
    mae = Echo(tmp_path, labels + 0.01, labels + np.arange(4) % 2, labels).scores().metrics["mae"]
    assert mae.drop_interval[0] == pytest.approx(-mae.float)


def test_one_sample_has_no_interval(tmp_path):
    assert with_flips(tmp_path, 1, broke=0).scores().metrics["top1"].drop_interval is None


def test_intervals_cover_the_truth_as_often_as_they_claim():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(300):
        sums = GroupedSums(2)
        for position, value in enumerate(rng.normal(3, 1, 12)):
            sums.add(position, [value, 1])
        replicates = sums.replicates(lambda total: total[0] / total[1])
        low, high = interval(sums.total[0] / 12, replicates, 0.9)
        covered += low < 3 < high
    assert 255 < covered < 285
