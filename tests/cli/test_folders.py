"""A model's folder in, and a folder out."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from qtool import files
from qtool.cli import main
from qtool.graph.load import load_model
from tests.data.helpers import written
from tests.folders import embedder, write_json

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links")
SIDE_FILES = {"README.md", "config.json", "tokenizer.json", "1_Pooling/config.json"}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(Path("d.txt"), "".join(f"w{i} w{i + 20} w{i + 40}\n" for i in range(20)))
    folder = embedder(Path("m"))
    for name in SIDE_FILES - {"tokenizer.json"}:
        write_json(folder / name, {})
    return folder


def qtool(command, status=0):
    result = CliRunner().invoke(main, [*command.split(), "--threads", "1"])
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", ["model.onnx", "onnx/model.onnx", "encoder.onnx"])
def test_the_layout_is_kept_without_weights_or_data(model, name):
    (model / "model.onnx").unlink()
    embedder(model, name)
    others = "model.safetensors onnx/model_q4.onnx openvino/m.bin openvino/m.xml .git/config"
    for other in (*others.split(), "test.parquet", "old.report.html"):
        written(model / other, "x")
    shutil.copy("d.txt", model)
    qtool("quantize m --data m/d.txt -o out")
    before, after = contents(model), contents("out")
    assert set(after) == {name, *SIDE_FILES}
    assert all(after[side] == before[side] for side in SIDE_FILES)
    assert load_model("out").is_quantized
    assert sorted(os.listdir()) == ["d.txt", "m", "out", "out.report.html", "out.report.json"]


def test_every_command_takes_a_folder():
    qtool("quantize m --data d.txt -o out")
    qtool("calibrate m --data d.txt -o m.calib")
    qtool("quantize m --calibration m.calib -o again")
    assert contents("again") == contents("out")
    assert "embedding_cosine" in qtool("eval m out --data d.txt --min-agreement 99%")
    qtool("run out --data d.txt -o out.npz")
    qtool("quantize m --data d.txt -o alone.onnx")
    assert load_model("alone.onnx").is_quantized


def test_a_rejected_model_leaves_the_earlier_one():
    qtool("quantize m --data d.txt -o out")
    good = contents("out")
    qtool("quantize m --data d.txt -o out --min-sqnr 199 --max-size 1KB", 1)
    assert contents("out") == good
    assert set(contents("out.rejected")) == set(good)
    report = json.loads(Path("out.report.json").read_text())
    assert report["models"]["quantized"]["path"].startswith("out.rejected")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o theirs", "qtool did not write"),
        ("-o m/1_Pooling", "qtool did not write"),
        ("-o m", "holds the float model"),
        ("-o d.txt", "is a file or a link"),
        ("-o out --report out/r.html", "would lie in the output folder"),
    ],
)
def test_what_an_output_folder_may_not_replace(model, arguments, message):
    shutil.copytree(model, "theirs")
    before = contents(".")
    assert message in qtool(f"quantize m --data d.txt {arguments}", 2)
    assert contents(".") == before


def test_a_file_added_to_an_earlier_output_is_kept():
    qtool("quantize m --data d.txt -o out")
    written(Path("out/notes.md"), "mine")
    assert "notes.md" in qtool("quantize m --data d.txt -o out", 2)


@pytest.mark.parametrize(
    ("owner", "step", "doomed"),
    [
        (shutil, "copyfile", "tokenizer.json"),
        (os, "rename", "new"),
        (files, "copy_permissions", "out.report.json"),
    ],
)
def test_a_failure_loses_nothing(model, monkeypatch, owner, step, doomed):
    qtool("quantize m --data d.txt -o out")
    embedder(model, seed=1)
    before, real = contents("."), getattr(owner, step)

    def failing(path, *more):
        if Path(path).name == doomed and (step != "copy_permissions" or path == Path(doomed)):
            raise OSError(28, "No space left on device")
        return real(path, *more)

    monkeypatch.setattr(owner, step, failing)
    assert "No space" in qtool("quantize m --data d.txt -o out", 2)
    assert contents(".") == before


def test_outputs_inside_the_input_do_not_nest():
    for output in ("m/int8", "m/int8", "m/other"):
        qtool(f"quantize m --data d.txt -o {output}")
        assert set(contents(output)) == {"model.onnx", *SIDE_FILES}


def test_a_loader_whose_folder_holds_the_model_costs_no_side_file(model):
    ids = "numpy.arange(40).reshape(8, 5)"
    feeds = f"{{'input_ids': {ids}, 'attention_mask': numpy.ones((8, 5), int)}}"
    written(Path("work/own.py"), f"import numpy\ndef read(path):\n    yield {feeds}\n")
    shutil.move(model, "work")
    qtool("quantize work/m --data work --loader work/own.py:read --feeds -o out")
    assert set(contents("out")) == {"model.onnx", *SIDE_FILES}


@posix
def test_data_is_left_out_however_its_path_is_spelled(model):
    shutil.copy("d.txt", model)
    Path("link").symlink_to("m")
    qtool("quantize m --data link/d.txt -o out")
    assert set(contents("out")) == {"model.onnx", *SIDE_FILES}


@posix
def test_a_snapshot_of_the_cache_gives_real_files(model):
    for number, (name, content) in enumerate(contents(model).items()):
        link = Path("cache/snapshots/abc", name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(
            os.path.relpath(written(Path(f"cache/blobs/{number}"), content), link.parent)
        )
    before = contents("cache")
    qtool("quantize cache/snapshots/abc --data d.txt -o out")
    assert set(contents("out")) == {"model.onnx", *SIDE_FILES}
    assert not any(path.is_symlink() for path in Path("out").rglob("*"))
    assert contents("cache") == before


def test_a_folder_needs_exactly_one_model(model):
    (model / "model.onnx").rename(model / "encoder.onnx")
    shutil.copy(model / "encoder.onnx", model / "decoder.onnx")
    assert "several models" in qtool("quantize m --data d.txt -o out", 2)
    assert "optimum-cli export" in qtool("quantize m/1_Pooling --data d.txt -o out", 2)
