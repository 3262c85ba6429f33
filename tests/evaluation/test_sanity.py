import numpy as np
import pytest
from onnx import helper

from qtool.evaluation import sanity
from qtool.graph.load import load_model
from tests.evaluation.kit import Echo, classifier, save_model


def test_a_float_model_near_chance_is_pointed_out(tmp_path):
    echo = classifier(tmp_path)
    assert sanity.guessing(echo.scores(), 200) is None
    echo.data["labels"] = np.roll(echo.data["labels"], 1)
    assert "guessing gives 10" in sanity.guessing(echo.scores(), 200)


@pytest.mark.parametrize("metric", ["top1", "f1"])
def test_always_naming_the_common_class_is_guessing(tmp_path, metric):
    labels = (np.arange(200) % 50 > 0).astype(np.int64)
    right, constant = (
        Echo(tmp_path, x, x, labels).scores() for x in np.eye(2)[[labels, labels | 1]]
    )
    assert constant.metrics[metric].float > 0.97
    assert [bool(sanity.guessing(x, 200, metric)) for x in (right, constant)] == [False, True]


def test_a_regressor_no_better_than_the_mean_is_near_chance(tmp_path):
    labels = np.linspace(0.5, 9.5, 20)
    good, bad = (Echo(tmp_path, x, x, labels).scores() for x in (labels + 0.1, labels[::-1]))
    assert [bool(sanity.guessing(scores, 20, "mae")) for scores in (good, bad)] == [False, True]


@pytest.mark.parametrize(
    ("high", "words"), [(3, None), (1.2, None), (255, "far outside"), (2.55 / 255, "a sliver of")]
)
def test_data_is_held_against_the_input_quantizer(tmp_path, high, words):
    x = np.zeros((1, 2), np.float32)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    weights = {"scale": np.float32(0.01), "zero": np.uint8(0)}
    file = load_model(save_model(tmp_path / "q.onnx", nodes, {"x": x}, {"y": x}, weights))
    seen = sanity.InputRanges()
    seen.add({"x": np.float32([0, high])})
    warnings = sanity.range_warnings(seen, sanity.calibrated_ranges(file), 100)
    assert [words in warning for warning in warnings.values()] == ([True] if words else [])
