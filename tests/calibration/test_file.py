import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import qtool
from qtool import QtoolError
from qtool.api.merge import merge
from qtool.calibration.file import read_calibration
from tests.engine.models import oracle, parse, sqnr_db
from tests.quantization.kinds import KINDS
from tests.quantization.kit import matrix, normal

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_opens_whole_and_quantizes(tmp_path, version):
    model, stored = FIXTURES / "model.onnx", FIXTURES / f"version-{version}.calib"
    calibration = read_calibration(stored)
    assert calibration.samples == 24
    added = {"f (typical tokens)", "f (row peaks)"} if version == 2 else set()
    assert set(calibration.tensors) == {"x", "r", "p", "f", "y", *added}
    assert calibration.tensors["x"].counts.sum() == 24 * 3 * 6 * 6
    assert len(calibration.sketch.hashes) == 24
    assert calibration.sensitivities.outputs == (("y",) if version == 2 else ())
    report = qtool.quantize(model, tmp_path / "int8.onnx", calibration=stored)
    assert [layer.treatment for layer in report.quantization.layers] == ["static", "static"]
    feeds = {"x": normal(8, 3, 6, 6, std=0.9)}
    actual = qtool.Session(tmp_path / "int8.onnx").run(feeds)["y"]
    assert sqnr_db(oracle(onnx.load(model), feeds)["y"], actual) > 25


def test_migration_keeps_every_statistic_and_drops_the_ranges_of_single_calls(tmp_path):
    merge([FIXTURES / "version-1.calib"], tmp_path / "new.calib")
    with np.load(FIXTURES / "version-1.calib") as old, np.load(tmp_path / "new.calib") as new:
        assert set(old) - set(new) == {"call_ranges"}
        assert json.loads(new["header.json"])["version"] == 2
        for name in set(new) - {"header.json"}:
            np.testing.assert_array_equal(new[name], old[name])


def test_a_tabular_model_leaves_no_row_in_the_file(tmp_path):
    text = "(float[N,8] x) => (float[N,8] y) { y = MatMul(x, W) }"
    onnx.save(parse(text, W=matrix(8, 8)), tmp_path / "model.onnx")
    x = normal(60, 8)
    qtool.calibrate(tmp_path / "model.onnx", {"x": x}, tmp_path / "m.calib")
    with np.load(tmp_path / "m.calib") as stored:
        arrays = [stored[name].ravel() for name in stored if name != "header.json"]
    kept = np.isin(x, np.concatenate(arrays).astype(np.float32))
    assert kept.sum() <= 4 * 8 + 1  # two values at each end of a column, and the least row peak
    assert kept.sum(1).max() <= 3


@pytest.mark.parametrize("name", ["residual_block", "tied_embedding", "both_branches_of_an_if"])
def test_one_step_and_two_steps_write_the_same_bytes(tmp_path, name):
    model, data = KINDS[name]()
    source, stored = tmp_path / "float.onnx", tmp_path / "float.calib"
    onnx.save(model, source)
    qtool.quantize(source, tmp_path / "one.onnx", data=data)
    qtool.calibrate(source, data, stored)
    qtool.quantize(source, tmp_path / "two.onnx", calibration=stored)
    assert (tmp_path / "one.onnx").read_bytes() == (tmp_path / "two.onnx").read_bytes()


def test_another_models_calibration_is_refused(tmp_path):
    onnx.save(KINDS["residual_block"]()[0], tmp_path / "other.onnx")
    with pytest.raises(QtoolError, match="made for another model"):
        qtool.quantize(
            tmp_path / "other.onnx", tmp_path / "out.onnx", calibration=FIXTURES / "version-1.calib"
        )
    assert [path.name for path in tmp_path.iterdir()] == ["other.onnx"]


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.calib", "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "qtool-calibration", "version": 3}))
    with pytest.raises(QtoolError, match="Upgrade qtool"):
        read_calibration(tmp_path / "new.calib")


def test_padding_counts_in_neither_a_last_batch_nor_a_sentence(tmp_path):
    text = (
        """(float[5,4,8] x, int64[5,4] attention_mask) => (float[5,4,8] y) { y = MatMul(x, W) }"""
    )
    onnx.save(parse(text, W=matrix(8, 8)), tmp_path / "model.onnx")
    x, mask = normal(7, 4, 8), np.tile([1, 1, 1, 0], (7, 1))
    x[:, 3] = 1000
    found = qtool.calibrate(tmp_path / "model.onnx", {"x": x, "attention_mask": mask}).tensors["x"]
    assert found.counts.sum() == 7 * 3 * 8
    np.testing.assert_array_equal(found.high, x[:, :3].max((0, 1)))
