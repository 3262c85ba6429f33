import numpy as np
import pytest

from qtool import QtoolError
from qtool.evaluation.gates import judge_accuracy
from qtool.evaluation.options import Gates
from tests.evaluation.kit import detector, yolo_head

CAT, DOG = (0, 2, 2, 12, 12), (1, 16, 16, 30, 28)


def agreement(folder, before, after, **options):
    scores = detector(folder, before, after).scores(**options)
    assert scores.task == "detection"
    return scores.metrics["detection_agreement"].quantized


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([(*CAT, 0.8), (*DOG, 0.24)], 1),
        ([(*CAT, 0.9), (0, 2, 2, 12, 13, 0.8), (*DOG, 0.3)], 1),
        ([(*CAT, 0.9)], 2 / 3),
        ([(*CAT, 0.9), (2, *DOG[1:], 0.3)], 1 / 2),
        ([(*CAT, 0.9), (1, 2, 16, 16, 28, 0.3)], 1 / 2),
        ([], 0),
    ],
    ids=["near threshold", "duplicate", "lost", "other class", "moved", "dead"],
)
def test_agreement_after_nms(tmp_path, after, expected):
    before = yolo_head([[(*CAT, 0.9), (*DOG, 0.26)]])
    assert agreement(tmp_path, before, yolo_head([after])) == pytest.approx(expected)


def test_dead_scores_hide_from_sqnr_but_not_from_the_worst_channel(tmp_path):
    scores = detector(tmp_path, yolo_head([[(*CAT, 0.9)]]), yolo_head([[(*CAT, 0)]])).scores()
    found = scores.outputs["out"]
    assert found.sqnr_db > 35
    assert (found.worst_channel, found.worst_channel_sqnr_db, found.agreement) == (4, 0, 0)


def test_other_layouts_are_told_from_their_shape(tmp_path):
    both, one = yolo_head([[(*CAT, 0.9), (*DOG, 0.9)]]), yolo_head([[(*CAT, 0.9), (*DOG, 0)]])
    rows = both.transpose(0, 2, 1)
    objectness = np.ones((1, 24))
    v5 = np.insert(rows, 4, objectness, axis=2)
    objectness[0, 1] = 0.1
    assert agreement(tmp_path, v5, np.insert(rows, 4, objectness, axis=2)) == pytest.approx(2 / 3)

    anchors_first = [head.transpose(0, 2, 1)[:, :21] for head in (both, one)]
    assert agreement(tmp_path, *anchors_first) == pytest.approx(2 / 3)

    v10 = np.zeros((1, 12, 6))
    v10[0, :2] = [(*CAT[1:], 0.9, 0), (*DOG[1:], 0.9, 1)]
    assert agreement(tmp_path, v10, v10 * [1, 1, 1, 1, 1, 0]) == pytest.approx(1 / 2)

    fractions = np.array([32] * 4 + [1] * 3)[:, None]
    found = agreement(tmp_path, both / fractions, one / fractions, yolo_head="v8")
    assert found == pytest.approx(2 / 3)


def test_map_follows_the_coco_rule(tmp_path):
    labels = np.array([[CAT, DOG], [CAT, (-1, 0, 0, 0, 0)]], float)
    perfect = [[(*CAT, 0.9), (*DOG, 0.5)], [(*CAT, 0.7)]]
    # Cats: a hit, a false alarm, a hit. The dog's box has an IoU of 0.72.
    flawed = [[(*CAT, 0.9), (0, 20, 2, 30, 12, 0.8), (1, 16, 16, 30, 24.64, 0.5)], [(*CAT, 0.7)]]
    metrics = detector(tmp_path, yolo_head(perfect), yolo_head(flawed), labels).scores().metrics
    cats = (51 * 1 + 50 * 2 / 3) / 101
    assert (metrics["map"].float, metrics["map50"].float) == (1, 1)
    assert metrics["map50"].quantized == pytest.approx((cats + 1) / 2)
    assert metrics["map"].quantized == pytest.approx((cats + 5 / 10) / 2)


def test_a_float_model_that_detects_nothing_cannot_pass_a_gate(tmp_path):
    scores = detector(tmp_path, yolo_head([[]]), yolo_head([[]])).scores()
    for gates in (Gates(max_drop=1), Gates(min_agreement=0.5)):
        with pytest.raises(QtoolError, match="detects nothing"):
            judge_accuracy(gates, scores, 1)
