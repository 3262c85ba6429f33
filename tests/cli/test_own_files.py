"""From a user's folder to a verdict, through the real commands."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper
from PIL import Image

from qtool.api.data import open_data_for
from qtool.cli import main
from qtool.data.options import DataOptions
from qtool.evaluation.options import EvalOptions
from qtool.graph.load import load_model
from tests.data.helpers import column, written

CNN = Path(__file__).parents[2] / "sample_models" / "cnn"
DETECTOR = """
<ir_version: 9, opset_import: ["" : 17]>
detector (float[1, 3, 128, 128] images) => (float[1, 6, 256] output) <int64[3] rows = {1, 2, 256}> {
    logits = Conv <strides = [8, 8]> (images, weight, bias)
    flat = Reshape (logits, rows)
    chances = Sigmoid (flat)
    scores = Mul (chances, gain)
    output = Concat <axis = 1> (boxes, scores)
}
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def qtool(*args, status=0):
    result = CliRunner().invoke(main, [*map(str, args), "--json"])
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def test_class_folders_score_as_the_same_arrays_do():
    with np.load(CNN / "eval.npz") as data:
        images, labels = data["image"][:40], data["labels"][:40]
    np.savez("eval.npz", image=images, labels=labels)
    names = [f"kind {letter}" for letter in "jihgfedcba"]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = written(Path("photos", names[label], f"{index}.png"), "")
        Image.fromarray((255 * image[0]).round().astype(np.uint8)).save(path)
    written(Path("qtool.toml"), f"classes = {names}\npixel-range = 1\n[eval]\nmax-drop = 5\n")

    qtool("quantize", CNN / "model.onnx", "--data", "photos", "-o", "int8.onnx")
    folder, arrays = (
        qtool("eval", CNN / "model.onnx", "int8.onnx", "--data", data)["metrics"]["top1"]["float"]
        for data in ("photos", "eval.npz")
    )
    assert folder == arrays > 0.8


def save_detector(path, gain):
    """A YOLO head that finds red and green squares on a grid of 8 pixels."""
    model = onnx.parser.parse_model(DETECTOR)
    y, x = 8 * np.indices((16, 16)).reshape(2, -1) + 4
    arrays = {
        "weight": np.ones((2, 3, 8, 8)) * np.array([[1, 0, -1], [0, 1, -1]])[..., None, None] / 6,
        "bias": [-5, -5],
        "gain": gain,
        "boxes": [[x, y, np.full(256, 8), np.full(256, 8)]],
    }
    for name, values in arrays.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(values, np.float32), name))
    onnx.save(model, path)


def test_a_detector_is_gated_from_images_and_fails_with_dead_scores():
    for index in range(12):
        kind, left, top = index % 2, 8 * index, 8 * (index % 8)
        image = Image.new("RGB", (128, 64))
        image.paste(("red", "lime")[kind], (left, top, left + 8, top + 8))
        image.save(written(Path("images", f"{index}.png"), ""))
        box = f"{(left + 4) / 128} {(top + 4) / 64} {8 / 128} {8 / 64}"
        written(Path("labels", f"{index}.txt"), f"{kind} {box}\n")
    save_detector("float.onnx", gain=1)
    save_detector("dead.onnx", gain=0)
    data = ["--data", "images", "--preset", "yolo"]

    for name, status, score in (("float", 0, 1), ("dead", 1, 0)):
        qtool("quantize", f"{name}.onnx", *data, "-o", "int8.onnx")
        report = qtool("eval", "float.onnx", "int8.onnx", *data, "--max-drop", 1, status=status)
        found = report["metrics"]["map"]
        assert (found["float"], found["quantized"]) == pytest.approx((1, score))


WEIGHTS = np.random.default_rng(0).standard_normal((16, 4), np.float32)
ROWS = np.random.default_rng(1).standard_normal((60, 16), np.float32)
NAMES = [f"f{index}" for index in range(16)]


def save_linear(**metadata):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17]>
        linear (float[n, 16] x) => (float[n, 4] y) { y = MatMul (x, weight) }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "weight"))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "float.onnx")
    for name, step in (("calib.csv", 1), ("reversed.csv", -1)):
        rows = np.c_[ROWS[:, ::step], (ROWS @ WEIGHTS).argmax(1)]
        np.savetxt(name, rows, "%g", ",", header=",".join([*NAMES[::step], "label"]), comments="")


def test_evaluation_columns_are_matched_to_the_calibrations_by_name():
    save_linear()
    command = ["quantize", "float.onnx", "--data", "calib.csv", "-o", "int8.onnx", "--eval-data"]
    assert qtool(*command, "reversed.csv")["metrics"]["top1"]["float"] == 1
    written(Path("renamed.csv"), Path("calib.csv").read_text().replace("f3", "other"))
    numbers = ",".join(map(str, range(1, 17)))
    for rest, message in (
        (["renamed.csv"], "no column 'f3'"),
        (["reversed.csv", "--columns", numbers], "Give the columns by name"),
    ):
        result = CliRunner().invoke(main, [*command, *rest])
        assert (result.exit_code, message in " ".join(result.stderr.split())) == (2, True)


@pytest.mark.parametrize("stated", [json.dumps(NAMES), str(NAMES), ", ".join(NAMES)])
def test_a_model_may_state_its_features(stated):
    save_linear(feature_names=stated)
    qtool("quantize", "float.onnx", "-o", "int8.onnx")
    report = qtool("eval", "float.onnx", "int8.onnx", "--data", "reversed.csv", "--header")
    assert report["metrics"]["top1"]["float"] == 1


def test_a_preprocessor_beside_the_model_is_used():
    model = load_model(written(Path("model.onnx"), (CNN / "model.onnx").read_bytes()))
    config = written(Path("preprocessor_config.json"), '{"size": 28, "do_rescale": false}')
    Image.new("L", (28, 28), 51).save(written(Path("photos", "a.png"), ""))
    for options, value in ((DataOptions(), 51), (DataOptions(pixel_range=1), 0.2)):
        data = open_data_for(model, "photos", options, EvalOptions())
        np.testing.assert_allclose(column(data, "image"), value, 1e-6)
        assert (config.name in str(data.inferred)) == (value == 51)
