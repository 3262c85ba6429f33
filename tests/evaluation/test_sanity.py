import numpy as np
import pytest
from onnx import helper

from qtool.evaluation import sanity
from qtool.graph.load import load_model
from tests.evaluation.kit import Echo, classifier, save_model, with_flips


def test_a_float_model_near_chance_is_pointed_out(tmp_path):
    echo = classifier(tmp_path)
    assert sanity.chance_warnings(echo.scores(), 200) == []
    echo.data["labels"] = np.roll(echo.data["labels"], 1)
    (warning,) = sanity.chance_warnings(echo.scores(), 200)
    assert "near chance" in warning
    assert "guessing gives 10%" in warning


def test_a_regressor_no_better_than_the_mean_is_near_chance(tmp_path):
    labels = np.linspace(0.5, 9.5, 20)
    good, bad = (Echo(tmp_path, x, x, labels).scores() for x in (labels + 0.1, labels[::-1]))
    assert [len(sanity.chance_warnings(scores, 20)) for scores in (good, bad)] == [0, 1]


def test_collapse_is_told_from_an_ordinary_loss(tmp_path):
    assert sanity.collapse_signs(with_flips(tmp_path, 200, broke=10).scores()) == []
    assert sanity.collapse_signs(with_flips(tmp_path, 200, broke=80).scores()) == [
        "top1 went from 90% to 50%"
    ]
    unlabelled = Echo(tmp_path, np.eye(4), np.zeros((4, 4))).scores()
    assert sanity.collapse_signs(unlabelled) == ["'out' has an SQNR of 0.0 dB"]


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
    assert [words in warning for warning in warnings] == ([True] if words else [])
