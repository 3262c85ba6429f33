import numpy as np
import pytest
from onnx import helper

from qtool.data.sources import open_dataset
from qtool.evaluation.comparison import Comparison
from qtool.graph.load import load_model
from tests.evaluation.kit import Echo, noisy, save_model, score, text_feeds

RNG = np.random.default_rng(0)


def sqnr(before, after, axis=None):
    return 10 * np.log10(np.square(before).sum(axis) / np.square(before - after).sum(axis))


@pytest.mark.parametrize("shape", [(20, 7), (9, 4, 5, 6), (5, 3, 11), (3, 2, 300, 300)])
def test_matches_the_formulas_on_whole_arrays(tmp_path, shape):
    before = RNG.standard_normal(shape)
    after = noisy(before, 0.1)
    after[:, 1] = noisy(before[:, 1], 0.7)
    found = Echo(tmp_path, before, after).scores().outputs["out"]

    a, b = before.reshape(len(before), -1), after.reshape(len(before), -1)
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert found.sqnr_db == pytest.approx(sqnr(before, after), abs=1e-3)
    assert found.worst_channel == 1
    assert found.worst_channel_sqnr_db == pytest.approx(sqnr(before[:, 1], after[:, 1]), abs=1e-3)
    assert found.cosine == pytest.approx(cosines.mean(), abs=1e-5)
    assert found.agreement == pytest.approx(np.mean(before.argmax(1) == after.argmax(1)))


def test_equal_outputs_reach_the_cap_and_an_all_zero_reference_the_floor(tmp_path):
    values = RNG.standard_normal((4, 3))
    assert Echo(tmp_path, values, values).scores().outputs["out"].sqnr_db == 200
    assert Echo(tmp_path, 0 * values, 0 * values).scores().outputs["out"].sqnr_db == 200
    assert Echo(tmp_path, 0 * values, values).scores().outputs["out"].sqnr_db == -200


def test_a_channel_that_is_always_zero_is_not_the_worst(tmp_path):
    before = RNG.standard_normal((30, 3)) * [1, 0, 0.1]
    after = noisy(before, 0.01)
    found = Echo(tmp_path, before, after).scores().outputs["out"]
    assert found.worst_channel == 2
    assert found.worst_channel_sqnr_db == pytest.approx(sqnr(before[:, 2], after[:, 2]), abs=1e-3)


def test_padding_is_left_out_and_channels_are_last(tmp_path):
    feeds = text_feeds([3, 6, 1, 4], 6)
    real = feeds["attention_mask"] == 1
    before = RNG.standard_normal((4, 6, 5))
    after = np.where(real[..., None], noisy(before, 0.05), 1000)
    found = Echo(tmp_path, before, after, feeds=feeds).scores().outputs["out"]
    assert found.sqnr_db == pytest.approx(sqnr(before[real], after[real]), abs=1e-3)
    assert found.worst_channel_sqnr_db == pytest.approx(
        sqnr(before[real], after[real], 0).min(), abs=1e-3
    )


def test_padding_is_left_out_of_a_cache_of_heads(tmp_path):
    feeds = text_feeds([3, 5], 5)
    before = RNG.standard_normal((2, 4, 5, 6))
    after = np.where(feeds["attention_mask"][:, None, :, None], 1.1 * before, 1000)
    found = Echo(tmp_path, before, after, feeds=feeds).scores().outputs["out"]
    assert found.sqnr_db == pytest.approx(20, abs=1e-3)


def test_an_output_of_another_shape_counts_as_lost(tmp_path):
    echo = Echo(tmp_path, np.ones((10, 3)), np.ones((10, 3)))
    widths = iter([3] * 9 + [2])
    scores = score(echo.comparison(batch_size=1), lambda feeds: {"out": np.ones((1, next(widths)))})
    found = scores.outputs["out"]
    assert (found.sqnr_db, found.agreement, found.broken_samples) == pytest.approx((10, 0.9, 1))


def test_nan_in_the_quantized_output_is_total_loss(tmp_path):
    values = RNG.standard_normal((6, 3))
    echo = Echo(tmp_path, values, values, np.zeros(6, int))
    scores = score(echo.comparison(), lambda feeds: {"out": feeds["after"] * np.nan})
    assert (scores.outputs["out"].sqnr_db, scores.outputs["out"].broken_samples) == (-200, 6)
    assert scores.outputs["out"].agreement == scores.metrics["top1"].quantized == 0


def test_infinities_shared_by_both_models_are_left_out(tmp_path):
    x = np.abs(RNG.standard_normal((8, 4))).astype(np.float32) * np.float32([1, 1, 0, 1])
    log = [helper.make_node("Log", ["x"], ["y"])]
    model = load_model(save_model(tmp_path / "m.onnx", log, {"x": x}, {"y": x}))
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))
    found = score(comparison, lambda feeds: {"y": 1.01 * comparison.run_float(feeds)["y"]})
    assert found.outputs["y"].sqnr_db == pytest.approx(40, abs=0.01)


def test_integer_outputs_are_compared_by_agreement(tmp_path):
    found = Echo(tmp_path, np.arange(4), np.array([0, 1, 2, 9])).scores().outputs["out"]
    assert (found.agreement, found.agreement_kind, found.sqnr_db) == (0.75, "exact", None)


def test_one_number_has_agreement_only_if_it_takes_both_signs(tmp_path):
    logits, prices = np.array([[-1.0], [2.0]]), np.array([[1.0], [2.0]])
    assert Echo(tmp_path, logits, prices).scores().outputs["out"].agreement == 0.5
    assert Echo(tmp_path, prices, 9 * prices).scores().outputs["out"].agreement is None


def test_a_weight_on_the_left_makes_the_rows_channels(tmp_path):
    x, weights = np.ones((2, 3, 5), np.float32), {"w": np.ones((3, 3), np.float32)}
    nodes = [helper.make_node("MatMul", ["w", "x"], ["y"])]
    model = load_model(save_model(tmp_path / "m.onnx", nodes, {"x": x}, {"y": x}, weights))
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))
    assert score(comparison, comparison.run_float).outputs["y"].channel_axis == 1


def test_the_channel_axis_follows_the_graph(tmp_path):
    x = RNG.standard_normal((4, 2, 5, 6)).astype(np.float32)
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("Transpose", ["c"], ["y"], perm=[0, 2, 3, 1]),
    ]
    y, weights = np.zeros((4, 5, 6, 3), np.float32), {"w": np.ones((3, 2, 1, 1), np.float32)}
    model = load_model(save_model(tmp_path / "m.onnx", nodes, {"x": x}, {"y": y}, weights))
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))
    found = score(comparison, lambda feeds: {"y": comparison.run_float(feeds)["y"] * [1, 1, 0]})
    assert (found.outputs["y"].channel_axis, found.outputs["y"].worst_channel) == (3, 2)
