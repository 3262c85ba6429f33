"""What an output may replace, and what it keeps of the file that it replaces."""

import os
import socket
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from qtool.api.inputs import named_files
from qtool.cli import main
from qtool.errors import QtoolError
from qtool.evaluation.options import EvalOptions
from qtool.files import atomic_folder, atomic_path, check_output
from qtool.graph import save
from tests.engine.models import floats, parse

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, pipes or modes")
LOADER = "import numpy\ndef read(path):\n    yield numpy.load(path / 'a.npz')['x']\n"
WRITERS = [
    "calibrate f.onnx --data x.npz -o",
    "merge m.calib -o",
    "quantize f.onnx -o",
    "quantize f.onnx -o q.onnx --save-plan",
    "quantize f.onnx -o q.onnx --report",
    "eval f.onnx q.onnx --data x.npz --report",
    "run f.onnx --data x.npz -o",
]


def qtool(command):
    return CliRunner().invoke(main, command.split())


def done(command):
    result = qtool(command)
    assert result.exit_code == 0, result.output


def refused(command, message):
    before = files_here()
    result = qtool(command)
    assert (result.exit_code, message in result.stderr) == (2, True), result.output
    assert files_here() == before


def files_here():
    return {
        path: path.read_bytes()
        for path in Path().rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def prepared_name(writer):
    """Makes what the command reads, and returns a name that it can write to."""
    if "m.calib" in writer:
        done("calibrate f.onnx --data x.npz -o m.calib")
    if writer.startswith("eval"):
        done("quantize f.onnx -o q.onnx")
    return "out.npz" if writer.startswith("run") else "out.json"


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signature = "(float[n,80] x) => (float[n,80] y) { y = MatMul (x, w) }"
    onnx.save(parse(signature, w=floats(80, 80)), "f.onnx")
    Path("d").mkdir()
    for name in ("x.npz", "d/a.npz"):
        np.savez(name, x=floats(6, 80))
    Path("read.py").write_text(LOADER)


@posix
@pytest.mark.parametrize("writer", WRITERS)
def test_only_a_regular_file_is_replaced(writer):
    name = prepared_name(writer)
    os.mkfifo(name)
    refused(f"{writer} {name}", "pipe")
    assert Path(name).is_fifo()
    os.remove(name)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(name)
        refused(f"{writer} {name}", "socket")
    os.remove(name)
    os.symlink("d/a.npz", name)
    refused(f"{writer} {name}", "is a link to d/a.npz")
    assert Path(name).is_symlink()


@posix
@pytest.mark.parametrize("writer", WRITERS)
def test_a_replaced_file_keeps_its_mode_and_owner(writer):
    path = Path(prepared_name(writer))
    path.write_text("old")
    path.chmod(0o440)
    owner = (123, 456) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(path, *owner)
    done(f"{writer} {path}")
    assert path.read_bytes() != b"old"
    assert (mode(path), path.stat().st_uid, path.stat().st_gid) == (0o440, *owner)


@posix
def test_the_weights_of_a_private_model_stay_private(monkeypatch):
    monkeypatch.setattr(save, "MAX_SINGLE_FILE_BYTES", 0)
    Path("q.onnx").touch(0o600)
    done("quantize f.onnx -o q.onnx")
    assert [mode(path) for path in Path().glob("q.onnx*")] == [0o600, 0o600]


@posix
def test_nobody_else_can_reach_a_scratch_file_and_a_new_file_has_the_usual_mode():
    with atomic_path(Path("new")) as scratch:
        scratch.touch()
        assert mode(scratch.parent) & 0o077 == 0
    assert mode("new") == mode("read.py")


@pytest.mark.parametrize(
    "command",
    [
        "calibrate f.onnx --data d --loader read.py:read -o read.py",
        "calibrate f.onnx --data d --loader read.py:read -o d/a.npz",
        "calibrate f.onnx --data x.npz --config c.toml -o c.toml",
        "calibrate f.onnx --data x.npz -o new/../x.npz",
        "quantize f.onnx --data x.npz --metric read.py:read -o read.py",
        "quantize f.onnx --config c.toml -o q.onnx --save-plan c.toml",
        "run f.onnx --data d --loader read.py:read -o d/a.npz",
    ],
)
def test_no_input_is_replaced(command):
    Path("c.toml").write_text("version = 1")
    refused(command, "input")


def test_modules_and_libraries_are_inputs(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_metric.py").write_text("def score(): ...")
    options = EvalOptions(metric=["top1", "own_metric:score"], op_libraries=[Path("ops.so")])
    assert {path.name for path in named_files(options)} == {"own_metric.py", "ops.so"}


@posix
def test_a_file_is_an_input_if_a_link_in_an_input_folder_leads_to_it():
    Path("d/deep").mkdir()
    os.symlink("..", "d/deep/loop")
    check_output(Path("x.npz"), [Path("d")])
    check_output(Path("d/new.npz"), [Path("d")])
    os.symlink("../../x.npz", "d/deep/link")
    with pytest.raises(QtoolError, match="input"):
        check_output(Path("x.npz"), [Path("d")])


@posix
@pytest.mark.parametrize(
    "outputs",
    [
        "-o d/q.json --report same/q.json",
        "-o d/q.onnx --save-plan same/q.rejected.onnx",
        "-o d/q.onnx --save-plan same/q.report.json",
        "-o q.onnx --report q.onnx/report.md",
    ],
)
def test_two_outputs_never_share_a_path(outputs):
    os.symlink("d", "same")
    refused(f"quantize f.onnx {outputs}", "another output")
    assert not Path("q.onnx").exists()


def test_a_report_may_be_asked_for_twice():
    done("quantize f.onnx -o q.onnx --report q.report.json")


def test_a_folder_holds_one_run_and_can_be_read_as_data():
    done("run f.onnx --data x.npz -o out")
    signature = "(float[n,80] y) => (float[n,80] z) { z = Neg (y) }"
    onnx.save(parse(signature), "next.onnx")
    refused("run next.onnx --data out -o out", "holds the data")
    done("run f.onnx --data x.npz --samples 2 -o out")
    assert len(os.listdir("out")) == 2
    done("run next.onnx --data out -o again.npz")
    assert np.load("again.npz")["z"].shape == (2, 80)


def test_a_folder_with_anything_else_is_spared():
    refused("run f.onnx --data x.npz -o d", "a.npz")
    done("run f.onnx --data x.npz -o out")
    np.savez("out/0.npz", y=floats(1, 80))
    refused("run f.onnx --data x.npz -o out", "0.npz")


def test_the_working_folder_is_not_replaced(monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    refused("run ../f.onnx --data ../x.npz -o .", "Name a folder inside it")


@posix
def test_a_replaced_folder_keeps_its_modes_and_its_link():
    done("run f.onnx --data x.npz -o out")
    os.chmod("out", 0o750)
    os.chmod("out/0.npz", 0o600)
    os.symlink("out", "link")
    done("run f.onnx --data x.npz -o link")
    assert (mode("out"), mode("out/0.npz"), os.readlink("link")) == (0o750, 0o600, "out")


def test_a_folder_is_checked_again_before_it_is_replaced():
    def check(folder):
        raise QtoolError("Somebody's file has arrived")

    before = files_here()
    with pytest.raises(QtoolError, match="arrived"), atomic_folder(Path("d"), check) as new:
        (new / "b.npz").touch()
    assert files_here() == before
