"""Each dead model here has a twin with ordinary noise, which must not be called collapsed."""

import numpy as np
import pytest
from onnx import helper

from qtool import QtoolError
from qtool.data.sources import open_dataset
from qtool.evaluation.comparison import Comparison
from qtool.graph.load import load_model
from tests.evaluation.kit import Echo, noisy, save_model, score, with_flips


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def signs(folder, before, after, labels=None, **options):
    return Echo(folder, before, after, labels).scores(**options).collapse_signs


def one_wild_row(values):
    return np.concatenate([1e4 * normal(1, values.shape[1], seed=3), values[1:]])


def marked_cells(values):
    return np.where(normal(*values.shape, seed=3) > 1, -9999, values)


def masked_logit(values):
    return values + np.array([0] * (values.shape[1] - 1) + [-1e4])


def beside_boxes(values):
    boxes = np.random.default_rng(3).uniform(1, 640, (len(values), 4))
    return np.hstack([boxes, 1 / (1 + np.exp(-3 * values[:, :1]))])


def on_a_large_offset(values):
    return values[:, :1] + 290


@pytest.mark.parametrize(
    ("hide", "sign"),
    [
        (one_wild_row, "under 5 dB in"),
        (marked_cells, "under 5 dB in"),
        (masked_logit, "under 5 dB in"),
        (beside_boxes, "under 3 dB in channel 4"),
        (on_a_large_offset, "no longer follows the input"),
    ],
)
def test_huge_values_do_not_hide_a_dead_output(tmp_path, hide, sign):
    values = normal(64, 6)
    dead = Echo(tmp_path, hide(values), hide(0 * values - (hide is beside_boxes))).scores()
    assert dead.outputs["out"].sqnr_db > 35
    assert sign in dead.collapse_signs[0]
    assert signs(tmp_path, hide(values), hide(noisy(values, 0.1))) == []


def test_low_agreement_counts_at_any_sqnr(tmp_path):
    shared, margins = 10 * normal(100, 1), 0.01 * normal(100, 4, seed=1)
    scores = Echo(tmp_path, shared + margins, shared - margins).scores()
    assert scores.outputs["out"].sqnr_db > 50
    assert scores.collapse_signs == ["'out' agrees with float only 0% of the time"]


def test_two_classes_collapse_well_above_the_agreement_of_a_coin(tmp_path):
    shared, margins = 10 * normal(100, 1), 0.01 * normal(100, 2, seed=1)
    flipped = np.where(np.arange(100)[:, None] < 35, -margins, margins)
    assert "65%" in signs(tmp_path, shared + margins, shared + flipped)[0]


def test_the_brightest_colour_of_a_grey_picture_is_no_answer(tmp_path):
    grey = noisy(np.repeat(normal(4, 1, 16, 16), 3, axis=1), 0.001, seed=2)
    scores = Echo(tmp_path, grey, noisy(grey, 0.01)).scores()
    assert scores.outputs["out"].agreement < 0.4
    assert scores.collapse_signs == []


def test_the_loudest_instant_of_a_waveform_is_no_answer(tmp_path):
    x = np.sin(np.arange(4000) / 7 + normal(12, 1, 1)).astype(np.float32)
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("Squeeze", ["c", "axis"], ["y"]),
    ]
    weights = {"w": np.ones((1, 1, 1), np.float32), "axis": [1]}
    model = load_model(save_model(tmp_path / "m.onnx", nodes, {"x": x}, {"y": x[:, 0]}, weights))
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))
    scores = score(comparison, lambda feeds: {"y": noisy(feeds["x"][:, 0], 0.02)})
    assert (scores.collapse_signs, scores.outputs["y"].channel_axis) == ([], None)


def test_faint_scores_that_round_to_zero_are_no_collapse(tmp_path):
    logits = 3 * normal(200, 1) - 6
    scores = 1 / (1 + np.exp(-logits))
    assert signs(tmp_path, scores, np.rint(scores * 255) / 255) == []
    logits = 3 * normal(32, 1000)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert signs(tmp_path, shares, np.rint(shares * 255) / 255) == []


def test_a_lost_accuracy_is_a_collapse_at_any_level_of_confidence(tmp_path):
    assert with_flips(tmp_path, 200, broke=10).scores().collapse_signs == []
    scores = with_flips(tmp_path, 40, broke=10).scores(gates={"confidence": 0.999999})
    assert scores.metrics["top1"].drop_interval[0] < 0
    assert scores.collapse_signs[0] == "top1 went from 90% to 65%"


def test_nan_fails_from_the_quantized_model_and_is_an_error_from_the_float_one(tmp_path):
    x = np.abs(normal(20, 4)).astype(np.float32) * np.float32([1, 1, 0, 1])
    log = [helper.make_node("Log", ["x"], ["y"])]
    model = load_model(save_model(tmp_path / "m.onnx", log, {"x": x}, {"y": x}))
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))
    assert score(comparison, comparison.run_float).collapse_signs == []

    def nan_for_infinity(feeds):
        return {"y": np.nan_to_num(comparison.run_float(feeds)["y"], neginf=np.nan)}

    found = score(comparison, nan_for_infinity).collapse_signs
    assert found == ["'y' is NaN or infinite in 20 of 20 samples"]
    x[17, 0] = -1
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))
    with pytest.raises(QtoolError, match=r"float model gives NaN in the output 'y' for sample 17"):
        score(comparison, comparison.run_float)


@pytest.mark.parametrize(("noise", "shift", "is_dead"), [(0.02, 0, False), (0, -2, True)])
def test_a_list_may_change_its_length_but_not_lose_its_entries(tmp_path, noise, shift, is_dead):
    x = normal(30, 200).astype(np.float32)
    nodes = [
        helper.make_node("Greater", ["x", "bar"], ["keep"]),
        helper.make_node("Reshape", ["keep", "flat"], ["flags"]),
        helper.make_node("Compress", ["x", "flags"], ["y"]),
    ]
    weights = {"bar": np.float32(1), "flat": np.int64([-1])}
    model = load_model(save_model(tmp_path / "m.onnx", nodes, {"x": x}, {"y": x[0]}, weights))
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))

    def run(feeds):
        return comparison.run_float({"x": np.float32(noisy(feeds["x"], noise) + shift)})

    scores = score(comparison, run)
    assert scores.outputs["y"].broken_samples > 10
    assert bool(scores.collapse_signs) == is_dead


def test_a_score_that_is_often_near_zero_is_judged_by_the_larger_ones(tmp_path):
    scores = normal(40, 1) * np.where(np.arange(40) % 3, 1e-3, 5)[:, None]
    assert not signs(tmp_path, scores, scores + 0.01 * normal(40, 1, seed=1))
    assert signs(tmp_path, scores, scores + 5 * normal(40, 1, seed=1))
