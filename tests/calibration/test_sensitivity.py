import numpy as np
import onnx
import pytest

import qtool
from qtool.calibration.file import read_calibration, write_calibration
from qtool.calibration.gradients.output_parts import parts_of
from tests.engine.models import oracle, parse
from tests.quantization.kinds import KINDS, rows
from tests.quantization.kit import matrix, normal


def calibrated(tmp_path, model, data, **options):
    onnx.save(model, tmp_path / "model.onnx")
    return qtool.calibrate(tmp_path / "model.onnx", data, **options)


def test_it_tells_what_noise_at_a_tensor_does_to_each_output(tmp_path):
    text = """(float[N,32] x, float[N,32] noise) => (float[N,32] near, float[N,32] far) {
        h = Gemm(x, W) n = Add(h, noise) r = Relu(n) near = Gemm(r, V) far = Add(near, offset) }"""
    model = parse(text, W=matrix(32, 32), V=matrix(32, 32, 1), offset=100.0)
    data = {"x": normal(64, 32), "noise": np.zeros((64, 32), np.float32)}
    found = calibrated(tmp_path, model, data).sensitivities
    clean, noisy = (
        oracle(model, data),
        oracle(model, data | {"noise": normal(64, 32, seed=1) / 100}),
    )
    real = [np.mean((noisy[y] - clean[y]) ** 2) / np.mean(clean[y] ** 2) for y in found.outputs]
    assert found.outputs == ("near", "far")
    assert found.arrays["output", "h/Gemm"].sum(1) / 100**2 == pytest.approx(real, rel=0.3)


@pytest.mark.parametrize("name", ["residual_block", "outliers_behind_layer_norm"])
def test_threads_and_shards_change_no_byte(tmp_path, name):
    model, data = KINDS[name]()
    whole = calibrated(tmp_path, model, data, threads=1)
    merged, *others = (
        calibrated(tmp_path, model, data, shard=(i, 3), threads=3) for i in (3, 1, 2)
    )
    for other in others:
        merged.merge(other, "a shard")
    for label, calibration in (("whole", whole), ("merged", merged)):
        write_calibration(calibration, tmp_path / label)
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "merged").read_bytes()
    assert whole.sensitivities.arrays
    np.testing.assert_equal(
        read_calibration(tmp_path / "merged").sensitivities.arrays, whole.sensitivities.arrays
    )


@pytest.mark.parametrize(("kind", "value"), [("input", -1), ("output", np.nan), ("taps", -9)])
def test_impossible_sensitivities_are_refused(tmp_path, kind, value):
    calibration = calibrated(tmp_path, *KINDS["residual_block"]())
    next(x for key, x in calibration.sensitivities.arrays.items() if key[0] == kind)[0, 0] = value
    write_calibration(calibration, tmp_path / "calib")
    with pytest.raises(qtool.QtoolError, match="impossible"):
        read_calibration(tmp_path / "calib")


def test_more_samples_are_taken_where_a_few_hold_the_error(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.calibration.gradients.measure._LEAST_WORK", 0)
    counts = []
    for gain in (0.1, 30.0):  # a steep Sigmoid is flat for most samples
        text = (
            "(float[N,32] x) => (float[N,1] y) { h = MatMul(x, W) m = Mul(h, gain) y = Sigmoid(m) }"
        )
        model = parse(text, W=matrix(32, 1), gain=gain)
        counts.append(calibrated(tmp_path, model, {"x": normal(64, 32)}).sensitivities.samples)
    assert counts[0] <= 12 < 24 <= counts[1]


def test_an_output_with_no_floats_is_judged_by_the_scores_behind_it(tmp_path):
    model, data = rows("s = MatMul(x, W) a = ArgMax<axis=1>(s) y = Identity(a)")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 7, ["N", 1]))
    assert calibrated(tmp_path, model, data).sensitivities.outputs == ("s",)


@pytest.mark.parametrize("has_objectness", [False, True])
@pytest.mark.parametrize("axis", [1, 2])
def test_a_detector_counts_only_the_rows_that_score(has_objectness, axis):
    head = np.full((1, 200, 9), 1e-4, np.float32)
    head[..., :4] = 300, 200, 40, 20
    if has_objectness:
        head[..., 5:] = 0.25
    head[0, 7, 4:6] = 0.9
    head = np.moveaxis(head, 2, axis)
    scores, boxes = parts_of([head])
    of_scores, of_boxes = (
        np.moveaxis(part.seed(head, np.ones_like(head)), axis, 2)[0] for part in (scores, boxes)
    )
    assert np.sum(scores.signal(head) ** 2) == pytest.approx(
        0.8 if has_objectness else 1.62, abs=0.02
    )
    assert not of_scores[:, :4].any()
    assert not of_boxes[:, 4:].any()
    assert of_boxes[7, 1] == pytest.approx(2 * of_boxes[7, 0])
    assert of_boxes[7, 0] > 1000 * of_boxes[8, 0]
    assert (of_scores[8, 5] < 1e-3) == has_objectness
