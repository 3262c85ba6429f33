"""What a calibration knows of its samples: whether others repeat them, and whether they vary."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import qtool
from qtool import QtoolError
from qtool.api.merge import merge
from qtool.calibration.digest import SKETCH_SIZE
from tests.engine.models import parse
from tests.quantization.kit import matrix

FIXTURES = Path(__file__).parent / "fixtures"
X = np.random.default_rng(0).normal(size=(700, 8)).astype(np.float32)


def saved(folder, batch="N"):
    text = f"(float[{batch},8] x) => (float[{batch},8] y) {{ y = MatMul(x, W) }}"
    onnx.save(parse(text, W=matrix(8, 8)), folder / "float.onnx")
    return folder / "float.onnx"


@pytest.mark.parametrize("batch", ["N", 5])
@pytest.mark.parametrize(("start", "role"), [(33, "calibration"), (64, "held_out")])
def test_data_that_overlaps_is_not_held_out(tmp_path, caplog, batch, start, role):
    model, out = saved(tmp_path, batch), tmp_path / "int8.onnx"
    seen, other = {"x": X[:64]}, {"x": X[start:120]}
    qtool.calibrate(model, seen, tmp_path / "m.calib")
    reports = [
        qtool.quantize(model, out, data=seen, eval_data=other),
        qtool.quantize(model, out, calibration=tmp_path / "m.calib", eval_data=other),
        qtool.evaluate(model, out, other),
    ]
    assert [report.data.measured_on for report in reports] == [role] * 3
    assert ("saw 31 of its 87 samples" in caplog.text) == (role == "calibration")


def test_with_both_data_sets_one_shared_sample_is_found(tmp_path):
    model, out = saved(tmp_path), tmp_path / "int8.onnx"
    for shared in range(4):
        other = {"x": np.concatenate([X[690:], X[shared : shared + 1]])}
        report = qtool.quantize(model, out, data={"x": X[:690]}, eval_data=other, samples=690)
        assert report.data.measured_on == "calibration"


def test_the_sketch_is_bounded_and_shards_give_the_same(tmp_path):
    model, data = saved(tmp_path), {"x": X}
    whole = qtool.calibrate(model, data, samples=700)
    shards = [tmp_path / f"{index}.calib" for index in (1, 2)]
    for index, path in enumerate(shards, 1):
        qtool.calibrate(model, data, path, shard=(index, 2), samples=700)
    assert merge(shards, tmp_path / "all.calib").sketch == whole.sketch
    assert len(whole.sketch.hashes) == SKETCH_SIZE
    qtool.quantize(model, tmp_path / "int8.onnx", calibration=whole)
    metadata = {
        entry.key: entry.value for entry in onnx.load(tmp_path / "int8.onnx").metadata_props
    }
    assert len(metadata["qtool.calibration"]) < 250


def test_a_model_without_a_sketch_is_known_by_its_digest(tmp_path):
    model, out = saved(tmp_path), tmp_path / "int8.onnx"
    qtool.quantize(model, out, data={"x": X[:20]})
    proto = onnx.load(out)
    (entry,) = (entry for entry in proto.metadata_props if entry.key == "qtool.calibration")
    entry.value = json.dumps({k: v for k, v in json.loads(entry.value).items() if k != "sketch"})
    onnx.save(proto, out)
    assert qtool.evaluate(model, out, {"x": X[19::-1]}).data.measured_on == "calibration"
    assert qtool.evaluate(model, out, {"x": X[20:40]}).data.measured_on == "held_out"


@pytest.mark.parametrize(
    ("x", "how"),
    [(X[[0] * 9], "9 equal samples"), (0 * X[:1] + 2, "x = 2.0"), (0 * X[:9] + 2, "x = 2.0")],
)
def test_one_constant_is_refused(tmp_path, x, how):
    model = saved(tmp_path)
    with pytest.raises(QtoolError, match=f"one constant.*{how}"):
        qtool.quantize(model, tmp_path / "int8.onnx", data={"x": x})
    with pytest.raises(QtoolError, match="one constant"):
        qtool.calibrate(model, {"x": x}, tmp_path / "m.calib")
    assert list(tmp_path.iterdir()) == [model]


def test_shards_are_judged_as_a_whole(tmp_path):
    model, data = saved(tmp_path), {"x": np.repeat(np.float32([[0] * 8, [1] * 8]), 4, 0)}
    shards = [tmp_path / f"{index}.calib" for index in (1, 2)]
    for index, path in enumerate(shards, 1):
        qtool.calibrate(model, data, path, shard=(index, 2))
    with pytest.raises(QtoolError, match="one constant"):
        qtool.quantize(model, tmp_path / "int8.onnx", calibration=shards[0])
    merge(shards, tmp_path / "all.calib").check_is_varied()


def test_a_single_real_sample_is_not_one_constant(tmp_path):
    assert qtool.calibrate(saved(tmp_path), {"x": X[:1]}).samples == 1
