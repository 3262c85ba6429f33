import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import qtool
from qtool.cli import main
from qtool.errors import QtoolError
from tests.fragile import LAYERS, perceptron, samples, treatments

VERSION_1 = Path(__file__).parent / "fixtures" / "plan-version-1.json"
VERSION_2 = VERSION_1.with_name("plan-version-2.json")


@pytest.fixture
def replay(tmp_path):
    def run(plan=VERSION_1, names=LAYERS, **options):
        model = perceptron(tmp_path / "retrained.onnx", "weights", seed=5, names=names)
        options = {"data": samples(32)} | options
        return qtool.quantize(model, tmp_path / "out.onnx", plan=plan, **options)

    return run


def test_a_searched_plan_gives_a_retrained_model_the_same_treatments(tmp_path, replay):
    model, plan = perceptron(tmp_path / "float.onnx", "weights"), tmp_path / "plan.json"
    first, again = tmp_path / "first.onnx", tmp_path / "again.onnx"
    found = qtool.quantize(
        model, first, data=samples(64), min_sqnr=25, save_plan=plan, format="qoperator"
    )
    replayed = replay(plan, data=samples(64, seed=7), min_sqnr=25)
    assert replayed.passed
    assert treatments(replayed) == treatments(found)
    assert treatments(replayed)["fc2"] == "float"
    assert replayed.quantization.options["format"] == "qoperator"
    qtool.quantize(model, again, data=samples(64), plan=plan)
    assert again.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2])
def test_each_version_is_read_and_written_back_as_the_newest(tmp_path, replay, stored):
    report = replay(stored, save_plan=tmp_path / "copy.json")
    expected = ["static", "dynamic", "float", "weight_only", "static"]
    assert treatments(report) == dict(zip(LAYERS, expected, strict=True))
    written, old = (json.loads(path.read_text()) for path in (tmp_path / "copy.json", stored))
    assert written == {"prices": written["prices"]} | old | {"version": 2}


def test_a_plan_is_never_searched_from(replay):
    report = replay(min_sqnr=80)
    assert not report.passed
    assert report.quantization.budget is None


def test_options_given_beside_a_plan_win(replay):
    report = replay(method="mse", exclude="fc0")
    assert report.quantization.options["method"] == "mse"
    assert treatments(report)["fc0"] == "float"


@pytest.mark.parametrize("source", ["nothing", "python", "flags", "config"])
def test_a_default_value_that_is_given_wins_too(tmp_path, replay, source):
    plan, config = tmp_path / "plan.json", tmp_path / "qtool.toml"
    replay(method="mse", per_channel=False, rescale=False, save_plan=plan)
    config.write_text('method = "auto"\nper-channel = true' if source == "config" else "")
    np.savez(tmp_path / "data.npz", **samples(32))
    if source == "python":
        report = replay(plan, method="auto", per_channel=True).model_dump()
    else:
        flags = ["--method", "auto", "--per-channel"] if source == "flags" else []
        args = [tmp_path / "retrained.onnx", "--data", tmp_path / "data.npz", "--plan", plan]
        args += ["-o", tmp_path / "out.onnx", "--config", config, "--json", *flags]
        report = json.loads(CliRunner().invoke(main, ["quantize", *map(str, args)]).stdout)
    expected = ["mse", False, False] if source == "nothing" else ["auto", True, False]
    for options in (report["quantization"]["options"], report["options"]):
        assert [options[name] for name in ("method", "per_channel", "rescale")] == expected


def test_other_layers_are_named(replay):
    with pytest.raises(QtoolError, match=r"model lacks 'fc4'; the plan lacks 'fc4b'. Did you mean"):
        replay(names=[*LAYERS[:4], "fc4b"])


def test_a_treatment_that_cannot_be_kept_is_refused(replay):
    with pytest.raises(QtoolError, match=r"makes 'fc0' static.*Add --data"):
        replay(data=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.update(version=3), "Upgrade qtool"),
        (lambda plan: plan.pop("format"), "is not a plan"),
        (lambda plan: plan["options"].update(metod="mse"), "Did you mean 'method'"),
        (lambda plan: plan["options"].update(method="best"), "not 'best'"),
        (lambda plan: plan["options"].update(exclude=3), "--exclude takes text"),
        (lambda plan: plan["layers"][1].update(treatment="int4"), "layers.1.treatment"),
        (lambda plan: plan["layers"][1].update(op_type="Conv"), "operator of 'fc1'"),
        (lambda plan: plan["layers"].append(plan["layers"][0]), "'fc0' twice"),
    ],
)
def test_a_faulty_plan_is_explained(tmp_path, replay, change, message):
    plan = json.loads(VERSION_1.read_text())
    change(plan)
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(QtoolError, match=message):
        replay(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"format": ', "not valid JSON"), (b"\x08\xff\xfe", "not a plan"), (None, "Cannot read")],
)
def test_an_unreadable_plan_is_explained(tmp_path, replay, content, message):
    if content:
        (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(QtoolError, match=message):
        replay(tmp_path / "plan.json")


@pytest.mark.parametrize("name", ["retrained.onnx", "out.onnx", "out.report.json"])
def test_a_plan_overwrites_no_other_file(tmp_path, replay, name):
    with pytest.raises(QtoolError, match=r"also an input|another output"):
        replay(save_plan=tmp_path / name)
