"""How a layer's inputs vary together, and their place in the calibration file."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import qtool
from qtool.calibration.file import read_calibration, write_calibration
from qtool.cli import main
from tests.engine.models import parse
from tests.quantization.kit import matrix, normal

WIDTH = 40
X = (normal(200, WIDTH) @ matrix(WIDTH, WIDTH, seed=1) + normal(WIDTH, seed=2)).astype(np.float32)
X[:, 5] *= 1000
X[:, 6] = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("correlations")
    text = f"(float[n, {WIDTH}] x) => (float[n, 8] y) {{ y = MatMul(x, W) }}"
    onnx.save(parse(text, W=matrix(WIDTH, 8)), folder / "model.onnx")
    qtool.calibrate(folder / "model.onnx", {"x": X}, folder / "c.calib", weights="int4")
    return folder


def test_the_file_holds_the_covariance_of_loud_quiet_and_constant_inputs(folder, tmp_path):
    calibration = read_calibration(folder / "c.calib")
    found, expected = calibration.correlations.of("x", WIDTH), np.cov(X.T, bias=True)
    sizes = np.sqrt(expected.diagonal()) + 0.01
    assert found.rows == len(X)
    np.testing.assert_allclose(found.mean, X.mean(0), rtol=1e-3)
    assert (np.abs(found.matrix - expected) < 0.01 * np.outer(sizes, sizes)).all()
    write_calibration(calibration, tmp_path / "again.calib")
    assert (tmp_path / "again.calib").read_bytes() == (folder / "c.calib").read_bytes()


def test_int8_does_not_pay_for_them(folder):
    assert not qtool.calibrate(folder / "model.onnx", {"x": X}).correlations.entries


def with_entry(**fields):
    def change(members):
        header = json.loads(members["header.json"])
        header["correlations"]["x"] |= fields
        members["header.json"] = json.dumps(header)

    return change


def with_content(edit):
    return lambda members: members.update({"correlations.bin": edit(members["correlations.bin"])})


def quantize_after(change, folder, tmp_path):
    with zipfile.ZipFile(folder / "c.calib") as source:
        members = {name: source.read(name) for name in source.namelist()}
    change(members)
    with zipfile.ZipFile(tmp_path / "bad.calib", "w") as target:
        for name, content in members.items():
            target.writestr(name, content)
    command = ["quantize", folder / "model.onnx", "--calibration", tmp_path / "bad.calib"]
    command += ["--weights", "int4", "-o", tmp_path / "out.onnx"]
    return CliRunner().invoke(main, list(map(str, command)))


@pytest.mark.parametrize(
    "change",
    [
        lambda members: members.pop("correlations.bin"),
        with_content(lambda content: content[:-2]),
        with_content(lambda content: content[:10]),
        with_content(lambda content: content + b"\0\0"),
        with_content(lambda content: np.float32("nan").tobytes() + content[4:]),
        with_content(
            lambda content: np.full(2 * WIDTH, -1, "<f4").tobytes() + content[8 * WIDTH :]
        ),
        with_entry(channels=WIDTH + 1),
        with_entry(channels=1 << 20),
        with_entry(rows=0),
        with_entry(rows=10**400),
    ],
)
def test_damage_is_bad_input(folder, tmp_path, change):
    result = quantize_after(change, folder, tmp_path)
    assert result.exit_code == 2, result.output
    assert "damaged" in result.output


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content[: 8 * WIDTH] + b"\1\x80" * (WIDTH * (WIDTH - 1) // 2),
        lambda content: np.full(2 * WIDTH, 1.8e19, "<f4").tobytes() + content[8 * WIDTH :],
        lambda content: bytes(len(content)),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_correlations_that_no_data_gives_do_not_crash(folder, tmp_path, edit):
    result = quantize_after(with_content(edit), folder, tmp_path)
    assert result.exit_code in (0, 2), result.output
