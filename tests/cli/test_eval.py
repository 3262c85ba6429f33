import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper
from PIL import Image

import qtool
from qtool.cli import main
from qtool.evaluation import runners
from tests.evaluation.kit import save_model

ROOT = Path(__file__).parents[2]
CNN = ROOT / "sample_models" / "cnn"
FLOAT, DATA = CNN / "model.onnx", CNN / "eval.npz"


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def evaluate(quantized, *options, data=DATA):
    return run("eval", FLOAT, quantized, "--data", data, "--samples", 48, *options)


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    path = tmp_path_factory.mktemp("eval") / "int8.onnx"
    qtool.quantize(FLOAT, path, data=CNN / "calib.npz", samples=32)
    return path


def scaled(source, target, factors):
    """A copy of a model whose first output is multiplied by `factors`."""
    model = onnx.load(source)
    name = model.graph.output[0].name
    last = next(node for node in model.graph.node if name in node.output)
    last.output[list(last.output).index(name)] = "unscaled"
    model.graph.node.append(helper.make_node("Mul", ["unscaled", "factors"], [name]))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(factors), "factors"))
    onnx.save(model, target)
    return target


def test_json_holds_the_contract_and_agrees_with_a_plain_run(int8):
    result = evaluate(int8, "--json", "--max-drop", 5)
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, report["schema_version"], report["passed"]) == (0, 1, True)
    session = qtool.Session(int8)
    assert (report["engine"]["backend"], report["engine"]["isa"]) == (session.backend, session.isa)
    assert report["coverage"]["int8_mac_fraction"] > 0.99
    assert (
        report["outputs"]["logits"]["sqnr_db"]
        > report["outputs"]["logits"]["worst_channel_sqnr_db"]
        > 25
    )
    assert {layer["op_type"] for layer in report["quantization"]["layers"]} >= {"Conv"}

    data = {name: array[:40] for name, array in np.load(DATA).items()}
    answers = session.run({"image": data["image"].astype(np.float32)})["logits"].argmax(1)
    top1 = qtool.evaluate(FLOAT, int8, data).metrics["top1"]
    assert top1.quantized == np.mean(answers == data["labels"])


def test_a_failed_gate_exits_1_and_writes_every_report(int8, tmp_path):
    paths = [tmp_path / f"report.{kind}" for kind in ("json", "html", "md", "xml")]
    result = evaluate(int8, "--min-sqnr", 90, *(f"--report={path}" for path in paths))
    assert result.exit_code == 1
    assert result.stdout.splitlines()[-1].startswith("FAILED: SQNR of logits is")
    assert all("SQNR of logits" in path.read_text(encoding="utf-8") for path in paths)


def test_a_model_that_gives_nan_fails_in_strict_json(int8, tmp_path):
    broken = scaled(int8, tmp_path / "nan.onnx", np.nan)
    result = evaluate(broken, "--json", "--min-sqnr", 0, "--max-drop", 1, "--confidence", 0.99)
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, [gate["passed"] for gate in report["gates"]]) == (1, [False] * 3)


def test_wrong_preprocessing_is_pointed_out(int8):
    data = {name: array[:32] for name, array in np.load(DATA).items()}
    assert qtool.evaluate(FLOAT, int8, data).warnings == []
    data["image"] = data["image"].astype(np.float32) * 255
    assert any(
        "far outside its calibrated" in w for w in qtool.evaluate(FLOAT, int8, data).warnings
    )


def test_a_quantized_interface_is_compared_in_floats(tmp_path):
    path = tmp_path / "coded.onnx"
    qtool.quantize(
        FLOAT, path, data=CNN / "calib.npz", samples=32, input_type="uint8", output_type="int8"
    )
    report = qtool.evaluate(FLOAT, path, DATA, samples=16, min_sqnr=25)
    assert report.passed
    assert report.quantization.interface.outputs["logits"].dtype == "int8"


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_other_runtimes_measure_much_the_same(int8, engine):
    pytest.importorskip(engine)
    ours, theirs = (
        qtool.evaluate(FLOAT, int8, DATA, samples=32, engine=e) for e in ("qtool", engine)
    )
    assert (theirs.engine.backend, theirs.latency.float_runtime) == (engine, engine)
    assert theirs.outputs["logits"].sqnr_db == pytest.approx(ours.outputs["logits"].sqnr_db, abs=2)


def test_bad_input_exits_2(int8, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    runners._openvino_core.cache_clear()
    x = np.zeros((1, 2), np.float32)
    other = save_model(
        tmp_path / "o.onnx", [helper.make_node("Neg", ["x"], ["y"])], {"x": x}, {"y": x}
    )
    for result, message in (
        (run("eval", int8, FLOAT, "--data", DATA), "The float model comes first"),
        (evaluate(other), "different inputs"),
        (evaluate(int8, "--max-drop", 1, data=CNN / "calib.npz"), "needs a task metric"),
        (evaluate(int8, "--baseline", tmp_path / "none.json"), "Cannot read the baseline"),
        (evaluate(int8, "--engine", "openvino"), "pip install openvino"),
    ):
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr
    with pytest.raises(qtool.QtoolError, match="Did you mean 'max_drop'"):
        qtool.evaluate(FLOAT, int8, DATA, max_dorp=1)


def colour_detector(path):
    """A YOLOv8-style head on an 8 x 8 grid: a cell filled with red, green or blue is an object."""
    rows, columns = np.divmod(np.arange(64), 8)
    anchors = np.stack([8 * columns + 4, 8 * rows + 4, np.full(64, 8), np.full(64, 8)])
    noise = np.random.default_rng(0).normal(0, 0.002, (7, 3, 8, 8))
    weights = {
        "w": noise + np.pad((3 * np.eye(3) - 1) / 8, ((4, 0), (0, 0)))[..., None, None],
        "b": [0, 0, 0, 0, -8, -8, -8],
        "anchors": anchors,
    }
    weights = {name: np.float32(value) for name, value in weights.items()}
    nodes = [
        helper.make_node("Conv", ["images", "w", "b"], ["grid"], strides=[8, 8]),
        helper.make_node("Reshape", ["grid", "shape"], ["cells"]),
        helper.make_node("Split", ["cells", "parts"], ["offsets", "logits"], axis=1),
        helper.make_node("Add", ["offsets", "anchors"], ["boxes"]),
        helper.make_node("Sigmoid", ["logits"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    images, head = np.zeros((1, 3, 64, 64), np.float32), np.zeros((1, 7, 64), np.float32)
    weights |= {"shape": np.int64([0, 7, 64]), "parts": np.int64([4, 3])}
    return save_model(path, nodes, {"images": images}, {"output0": head}, weights)


@pytest.mark.parametrize(("labelled", "metric"), [(False, "detection_agreement"), (True, "map")])
def test_a_detector_is_gated_from_images_and_dead_scores_fail(tmp_path, labelled, metric):
    rng, folder = np.random.default_rng(0), tmp_path / "photos"
    folder.mkdir()
    for index in range(12):
        pixels, lines = rng.integers(0, 40, (64, 64, 3), np.uint8), ""
        for cell in rng.choice(64, 3, replace=False):
            (row, column), colour = divmod(cell, 8), rng.integers(3)
            pixels[8 * row : 8 * row + 8, 8 * column : 8 * column + 8, colour] = 255
            lines += f"{colour} {(column + 0.5) / 8} {(row + 0.5) / 8} 0.125 0.125\n"
        Image.fromarray(pixels).save(folder / f"{index}.png")
        if labelled:
            (folder / f"{index}.txt").write_text(lines)
    model, int8 = colour_detector(tmp_path / "yolo.onnx"), tmp_path / "int8.onnx"
    data = ("--data", folder, "--preset", "yolo")
    assert run("quantize", model, *data, "-o", int8).exit_code == 0
    dead = scaled(int8, tmp_path / "dead.onnx", [[1]] * 4 + [[0]] * 3)

    gates = ("--max-drop", 5, "--min-sqnr", 30, "--json")
    sound, failed = (run("eval", model, file, *data, *gates) for file in (int8, dead))
    assert (sound.exit_code, failed.exit_code) == (0, 1)
    assert json.loads(sound.stdout)["metrics"][metric]["float"] > 0.8
    verdicts = {gate["name"]: gate["passed"] for gate in json.loads(failed.stdout)["gates"]}
    assert verdicts == {f"max-drop {metric}": False, "min-sqnr": True, "collapse": False}


def test_the_commands_of_the_ci_guide_run(tmp_path, monkeypatch):
    guide = (ROOT / "docs" / "ci.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    shutil.copy(FLOAT, "model.onnx")
    Path("data").mkdir()
    for name in ("calib.npz", "eval.npz"):
        np.savez(
            Path("data", name), **{key: array[:96] for key, array in np.load(CNN / name).items()}
        )
    commands = re.findall(r"^[ -]*qtool (.*)$", re.sub(r"\\\n", " ", guide), re.MULTILINE)
    assert len(commands) >= 4
    for command in commands:
        result = run(*shlex.split(command))
        assert result.exit_code == 0, f"{command}\n{result.output}"
    for artifact in re.findall(r"build/[\w.]+", guide):
        assert Path(artifact).is_file()
