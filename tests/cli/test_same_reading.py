"""Every command reads the same data in the same way."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from qtool.cli import main
from tests.data import test_masks as masks
from tests.data.helpers import written
from tests.engine.models import parse
from tests.quantization.kit import matrix, normal

X = (normal(40, 8) * np.geomspace(0.5, 4, 8)).astype(np.float32)
NAMES = list("abcdefgh")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def qtool(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command))
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout) if "--json" in command else result.stderr


def table(name, rows, order, separator=","):
    lines = [[NAMES[c] for c in order], *rows[:, order].astype(str)]
    written(Path(name), "\n".join(map(separator.join, lines)))


def linear_model():
    text = "(float[N,8] x) => (float[N,8] y) { y = MatMul(x, W) }"
    onnx.save(parse(text, W=matrix(8, 8)), "model.onnx")


def image_model():
    text = "(float[N,1,4,4] x) => (float[N,4] y) { f = Flatten(x) y = MatMul(f, W) }"
    onnx.save(parse(text, W=matrix(16, 4)), "model.onnx")


def images(folder, pixels):
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(written(Path(folder, f"{index}.png"), ""))


def test_columns_keep_the_calibrations_order():
    linear_model()
    table("calib.csv", X[:30], list(range(8)))
    table("same.csv", X[30:], list(range(8)))
    table("other.csv", X[30:], list(range(7, -1, -1)))
    qtool("calibrate model.onnx --data calib.csv -o m.calib")
    qtool("quantize model.onnx --data calib.csv -o one.onnx")
    two = qtool("quantize model.onnx --calibration m.calib --eval-data other.csv -o 2.onnx --json")
    assert Path("one.onnx").read_bytes() == Path("2.onnx").read_bytes()
    same, other = (
        qtool(f"eval model.onnx one.onnx --data {name}.csv --json") for name in ("same", "other")
    )
    assert same["outputs"] == other["outputs"] == two["outputs"]
    for name in ("same", "other"):
        qtool(f"run one.onnx --data {name}.csv -o {name}.npz")
    np.testing.assert_array_equal(np.load("same.npz")["y"], np.load("other.npz")["y"])

    qtool("calibrate model.onnx --data other.csv -o other.calib")
    assert "another order" in qtool("merge m.calib other.calib -o both.calib", status=2)


def test_the_bit_depth_is_remembered():
    image_model()
    pixels = np.random.default_rng(0).integers(0, 4096, (8, 4, 4), np.uint16)
    images("photos", pixels)
    qtool("quantize model.onnx --data photos --bit-depth 12 -o int8.onnx")
    qtool("run int8.onnx --data photos -o kept.npz")
    qtool("run int8.onnx --data photos --bit-depth 12 -o given.npz")
    np.testing.assert_array_equal(np.load("kept.npz")["y"], np.load("given.npz")["y"])


def test_a_mask_that_running_cannot_settle_is_remembered(tmp_path):
    masks.model(tmp_path, "flag", "mask", 1)
    np.savez("data.npz", x=masks.X, mask=~masks.REAL)
    qtool("quantize model.onnx --data data.npz --padding mask=1 -o int8.onnx")
    kept, given, without = (
        qtool(f"eval model.onnx int8.onnx --data data.npz --json {flag}")["outputs"]
        for flag in ("", "--padding mask=1", "--padding none")
    )
    assert kept == given != without


def test_run_and_bench_use_the_preprocessor_beside_the_model():
    image_model()
    images("photos", np.full((1, 4, 4), 255, np.uint8))
    config = {"do_normalize": True, "image_mean": [1], "image_std": [0.5], "do_resize": False}
    written(Path("preprocessor_config.json"), json.dumps(config))
    qtool("run model.onnx --data photos -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["y"], 0, atol=1e-5)
    written(Path("preprocessor_config.json"), "{")
    assert "preprocessor_config.json" in qtool("bench model.onnx --data photos", status=2)


def test_images_without_a_label_are_calibrated_on():
    image_model()
    images("photos", np.random.default_rng(0).integers(0, 256, (30, 4, 4), np.uint8))
    qtool("run model.onnx --data photos -o out.npz")
    answers = np.load("out.npz")["y"].argmax(1)
    rows = [f"{index}.png,{answers[index]}" for index in range(20)]
    written(Path("photos/labels.csv"), "\n".join(["file,label", *rows]))
    qtool("quantize model.onnx --data photos -o plain.onnx")
    report = qtool("quantize model.onnx --data photos --min-metric top1=50% -o gated.onnx --json")
    assert report["data"]["samples"] == 20
    assert Path("gated.onnx").read_bytes() == Path("plain.onnx").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        "--header --separator semicolon --padding none --bit-depth 12",
        "--no-header --separator semicolon --columns 8,7,6,5,4,3,2,1 --seed 1 --no-labels",
    ],
)
def test_suggested_commands_repeat_the_data_options(flags):
    linear_model()
    table("data.csv", X, list(range(8)), ";")
    if "--no-header" in flags:
        written(Path("data.csv"), Path("data.csv").read_text().partition("\n")[2])
    command = f"quantize model.onnx --data data.csv {flags} --min-sqnr 200 --no-search -o q.onnx"
    first = qtool(f"{command} --json", status=1)
    steps = [step.split("`")[1] for step in first["next_steps"] if "`qtool " in step]
    assert len(steps) == 2
    names = ("header", "separator", "padding", "bit_depth", "columns", "seed", "no_labels")
    for step in steps:
        again = qtool(f"{step.removeprefix('qtool ')} --json", status=int("--min-sqnr" in step))
        assert [*map(again["options"].get, names)] == [*map(first["options"].get, names)]
