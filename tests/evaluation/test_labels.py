"""Labels and scores that mean the same must give the same accuracy."""

import numpy as np
import pytest
from onnx.helper import make_node

from qtool import QtoolError
from qtool.data.sources import open_dataset
from qtool.evaluation.comparison import Comparison
from qtool.graph.load import load_model
from tests.evaluation.kit import Echo, save_model, score

CLASSES = (np.arange(100) % 50 != 27).astype(np.int64)  # the first class is rare


@pytest.mark.parametrize("labels", [CLASSES, 2 * CLASSES - 1, 2.0 * CLASSES - 1, CLASSES > 0])
@pytest.mark.parametrize(
    "output", [lambda c: np.eye(2)[c], lambda c: c[:, None] - 0.5], ids=["scores", "margin"]
)
def test_two_classes_under_any_names(tmp_path, labels, output):
    top1 = Echo(tmp_path, output(CLASSES), output(CLASSES | 1), labels).scores().metrics["top1"]
    assert (top1.float, top1.quantized) == (1, 0.98)


def test_a_negative_class_that_the_model_names_is_counted(tmp_path):
    labels = np.arange(30) % 3 - 1
    top1 = Echo(tmp_path, labels, np.maximum(labels, 0), labels).scores().metrics["top1"]
    assert (top1.float, top1.quantized) == pytest.approx((1, 2 / 3))


def test_minus_one_beside_a_zero_means_unlabelled(tmp_path):
    labels = np.where(np.arange(100) < 10, -1, CLASSES)
    echo = Echo(tmp_path, np.eye(2)[CLASSES], np.eye(2)[CLASSES], labels)
    tally = echo.comparison().tally({"echo": echo.run}).by_runtime["echo"]
    assert tally.scores(0.95).metrics["top1"].float == 1
    assert "10 of 100 samples have a negative label" in tally.task.metrics[0].warnings()[0]


def test_three_classes_counted_from_minus_one_are_ambiguous(tmp_path):
    scores = np.eye(3)[np.arange(30) % 3]
    with pytest.raises(QtoolError, match="If -1 is the first class"):
        Echo(tmp_path, scores, scores, np.arange(30) % 3 - 1).comparison()


@pytest.mark.parametrize(
    "nodes",
    [
        [make_node("Softmax", ["x"], ["p"]), make_node("Slice", ["p", "i", "j", "i"], ["y"])],
        [make_node("Softmax", ["x"], ["p"]), make_node("Gather", ["p", "i"], ["y"], axis=1)],
        [
            make_node("Slice", ["x", "i", "j", "i"], ["logit"]),
            make_node("Sigmoid", ["logit"], ["p"]),
            make_node("Clip", ["p", "least", "one"], ["y"]),
        ],
        [
            make_node("Softmax", ["x"], ["p"]),
            make_node("Split", ["p"], ["first", "second"], axis=1),
            make_node("Sub", ["one", "first"], ["y"]),
        ],
    ],
    ids=["slice", "gather", "clip", "complement"],
)
def test_a_probability_is_cut_at_a_half_behind_other_operators(tmp_path, nodes):
    labels = np.arange(20) % 2
    x = np.float32(2 * np.eye(2)[labels] - 1)
    weights = {"i": [1], "j": [2], "least": np.float32(1e-6), "one": np.float32(1)}
    model = load_model(save_model(tmp_path / "m.onnx", nodes, {"x": x}, {"y": x[:, :1]}, weights))
    comparison = Comparison(model, open_dataset({"x": x, "labels": labels}, model.inputs))
    assert score(comparison, comparison.run_float).metrics["top1"].float == 1
    assert "A value above 0.5 chooses the second class." in comparison.inferred
