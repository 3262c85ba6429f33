import numpy as np
import pytest

from qtool import QtoolError
from tests.evaluation.kit import Echo, classifier, noisy, text_feeds


def values(scores, name):
    return pytest.approx((scores.metrics[name].float, scores.metrics[name].quantized))


def test_top_k(tmp_path):
    echo = classifier(tmp_path)
    assert list(echo.scores().metrics) == ["top1", "top5"]
    scores = echo.scores(metric=["top-3", "accuracy"])
    for name, k in (("top3", 3), ("top1", 1)):
        best = [np.argsort(-echo.data[side])[:, :k] for side in ("before", "after")]
        expected = tuple((b == echo.data["labels"][:, None]).any(1).mean() for b in best)
        assert expected == values(scores, name)
    assert scores.primary_metric == "top3"


def test_equal_scores_do_not_all_count_as_top_5(tmp_path):
    labels = np.arange(10)
    scores = Echo(tmp_path, np.eye(10), np.zeros((10, 10)), labels).scores()
    assert values(scores, "top5") == (1, 0.5)


def test_f1_is_of_the_positive_class_for_two_and_macro_for_more(tmp_path):
    labels, answers = np.array([1, 1, 1, 0, 0]), np.array([1, 1, 0, 1, 0])
    two = Echo(tmp_path, np.eye(2)[labels], np.eye(2)[answers], labels).scores()
    assert values(two, "f1") == (1, 2 / 3)
    unused_third = Echo(tmp_path, np.eye(3)[labels], np.eye(3)[answers], labels)
    assert values(unused_third.scores(metric="f1"), "f1") == (1, (2 / 3 + 1 / 2) / 2)


def test_one_logit_one_hot_labels_and_integer_outputs_are_classification(tmp_path):
    labels, answers = np.array([1, 0, 1, 0]), np.array([1, 0, 0, 0])
    for before, after, given in (
        (labels[:, None] - 0.5, answers[:, None] - 0.5, labels),
        (np.eye(3)[labels], np.eye(3)[answers], np.eye(3)[labels]),
        (np.eye(3)[labels], np.eye(3)[answers], labels[:, None].astype(float)),
        (labels, answers, labels),
    ):
        assert values(Echo(tmp_path, before, after, given).scores(), "top1") == (1, 0.75)


def test_several_labels_a_sample_give_macro_f1(tmp_path):
    labels = np.array([[1, 1, 0], [0, 1, 0], [1, 0, 1]])
    after = np.array([[1, 1, 0], [0, 0, 0], [1, 0, 1]]) - 0.5
    scores = Echo(tmp_path, labels - 0.5, after, labels).scores()
    assert values(scores, "f1") == (1, (1 + 2 / 3 + 1) / 3)


def test_token_accuracy_skips_padding_and_ignored_labels(tmp_path):
    feeds = text_feeds([2, 4], 4)
    labels = np.array([[0, 1, 2, 2], [-100, 1, 2, 0]])
    answers = np.array([[0, 0, 0, 0], [2, 1, 2, 0]])
    scores = Echo(tmp_path, np.eye(3)[labels % 3], np.eye(3)[answers], labels, feeds=feeds).scores()
    assert scores.task == "token classification"
    assert values(scores, "token_accuracy") == (1, 4 / 5)


@pytest.mark.parametrize("zoom", [1, 2])
def test_miou_pools_pixels_and_skips_void(tmp_path, zoom):
    logits = np.random.default_rng(0).standard_normal((5, 4, 6, 7))
    after = noisy(logits, 0.5)
    labels = noisy(logits, 0.5, seed=3).argmax(1).repeat(zoom, 1).repeat(zoom, 2)
    labels[:, 0] = 255

    def miou(output):
        answers, truth = output.argmax(1).repeat(zoom, 1).repeat(zoom, 2)[:, 1:], labels[:, 1:]
        pairs = [(answers == c, truth == c) for c in range(4)]
        return np.mean([(a & t).sum() / (a | t).sum() for a, t in pairs])

    assert values(Echo(tmp_path, logits, after, labels).scores(), "miou") == (
        miou(logits),
        miou(after),
    )


def test_a_label_beyond_the_classes_is_refused(tmp_path):
    with pytest.raises(QtoolError, match=r"label 3.*3 classes, counted from 0"):
        Echo(tmp_path, np.eye(3), np.eye(3), np.array([1, 2, 3])).scores()
