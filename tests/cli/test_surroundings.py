"""Odd names, closed streams, no memory and Ctrl-C: none is a bug or a failed gate."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from qtool.cli import console, main
from qtool.errors import QtoolError
from tests.cli.probe import run_function
from tests.engine.models import floats, parse

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's names and limits")
FORGED = "a\n::error::b\r::error::c\u2028::error::d"


def write_model(path, tensor="y"):
    model = parse("(float[n,8] x) => (float[n,4] y) { y = MatMul (x, w) }", w=floats(8, 4))
    node = model.graph.node[0]
    node.name = node.output[0] = model.graph.output[0].name = tensor
    Path(path).write_bytes(model.SerializeToString())


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.delenv("QTOOL_DEBUG", raising=False)
    monkeypatch.chdir(tmp_path)
    write_model("f.onnx")
    np.savez("x.npz", x=floats(6, 8))


def every_command(model="f.onnx", data="x.npz", out="o"):
    for command in (
        ["calibrate", model, "--data", data, "-o", f"{out}.calib"],
        ["merge", f"{out}.calib", "-o", f"{out}2.calib"],
        ["quantize", model, "--data", data, "-o", f"{out}.onnx"],
        ["eval", model, f"{out}.onnx", "--data", data, "--layers", "--report", f"{out}.xml"],
        ["run", model, "--data", data, "-o", out],
        ["inspect", model, "--all-layers"],
        ["bench", model, "--data", data, "--seconds", "0.01", "--profile"],
    ):
        yield CliRunner().invoke(main, command)


def program(*arguments, before="", **streams):
    code = f"import os, signal, sys\n{before}\nfrom qtool.__main__ import main\nmain()"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    done = subprocess.run([sys.executable, "-c", code, *arguments], timeout=120, **streams)
    assert b"Traceback" not in (done.stderr or b"")
    return done


def assert_no_forged_line(text):
    assert "error::" in text
    assert not [line for line in text.splitlines() if line.lstrip().startswith("::")]


@linux
def test_a_name_starts_no_line_in_any_command():
    write_model(f"{FORGED}.onnx", FORGED)
    shutil.copy("x.npz", f"{FORGED}.npz")
    for result in every_command(f"{FORGED}.onnx", f"{FORGED}.npz", f"{FORGED}o"):
        assert result.exit_code == 0, result.output
        assert_no_forged_line(result.output)


@pytest.mark.parametrize("error", [QtoolError(FORGED), OSError(2, "No", FORGED), KeyError(FORGED)])
def test_a_name_starts_no_line_of_a_warning_an_error_or_a_traceback(error, monkeypatch):
    def fail():
        logging.getLogger("qtool").warning("%s", FORGED)
        logging.Logger("a library").warning("%s", FORGED)
        raise error

    monkeypatch.setenv("QTOOL_DEBUG", "1")
    stderr = run_function(fail).stderr
    assert stderr.count(r"Warning: a\n::error::b\r") == 2
    assert_no_forged_line(stderr)


def test_wrapping_makes_no_command_either():
    def show():
        console.out.print("x" * (console.out.width - 3) + " ::error::b onnx::Add ##[error]c")

    assert run_function(show).stdout.splitlines()[-1] == r"\x3a:error::b onnx::Add \x23#[error]c"


@linux
@pytest.mark.parametrize("odd", ["model", "data", "out", "folder"])
def test_a_name_that_is_not_utf8_works_or_is_named(odd, monkeypatch):
    name = os.fsdecode(b"caf\xe9")
    names = {"model": f"{name}.onnx", "data": f"{name}.npz", "out": f"{name}o"}
    shutil.copy("f.onnx", names["model"])
    shutil.copy("x.npz", names["data"])
    if odd == "folder":
        monkeypatch.chdir(shutil.copytree(".", name))
    else:
        CliRunner().invoke(main, ["quantize", "f.onnx", "-o", "o.onnx"])
        shutil.copy("o.onnx", f"{name}o.onnx")
    for result in every_command(**({odd: names[odd]} if odd in names else {})):
        if result.exit_code:
            assert odd in ("model", "out")
            assert (result.exit_code, "is not UTF-8" in result.stderr) == (2, True), result.output


@linux
@pytest.mark.parametrize("closed", [1, 2])
def test_a_closed_stream_changes_no_status(closed):
    def status(*arguments):
        return program(*arguments, preexec_fn=lambda: os.close(closed)).returncode

    assert status("quantize", "f.onnx", "-o", "q.onnx", "--json") == 0
    assert onnx.load("q.onnx").graph.node
    assert status("merge") == 2


@linux
@pytest.mark.parametrize("arguments", [[], ["--help"], ["merge"]], ids=str)
def test_streams_that_nobody_reads_are_the_environments_fault(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    assert program(*arguments, stdout=writer, stderr=writer).returncode == 2
    os.close(writer)


@pytest.mark.parametrize(
    "cause",
    [
        RuntimeError("can't start new thread"),
        RuntimeError("std::bad_alloc"),
        ImportError("libonnx.so: failed to map segment from shared object"),
        OSError(12, "Not enough space"),
    ],
)
@pytest.mark.parametrize("wrapper", [QtoolError("The model is damaged"), RuntimeError("A bug")])
def test_lack_of_memory_is_known_in_any_words_and_any_wrapping(cause, wrapper):
    def fail():
        raise wrapper from cause

    result = run_function(fail)
    assert (result.exit_code, result.stderr[:20]) == (2, "Error: Out of memory")


def on_import(module, action):
    """Code that makes a module's import do something, and fail as a compiled module's would."""
    return f"""
class Finder:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            try:
                {action}
            except KeyboardInterrupt:
                os.abort()
sys.meta_path.insert(0, Finder())"""


LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))\n"


@linux
@pytest.mark.parametrize(
    ("module", "action"),
    [("rich", "raise MemoryError"), ("numpy", "import ctypes; ctypes.CDLL(None).exit(1)")],
)
def test_lack_of_memory_during_an_import(module, action):
    assert program("inspect", "f.onnx", before=LIMIT + on_import(module, action)).returncode == 2


@linux
def test_a_memory_limit_changes_no_other_status():
    assert program("--version", before=LIMIT).returncode == 0
    gated = "quantize", "f.onnx", "-o", "q.onnx", "--max-size", "1B"
    assert program(*gated, before=LIMIT).returncode == 1


def test_onnx_runtime_starts_without_telemetry(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    watch = on_import("onnxruntime", "os._exit(40 + int(os.environ['ORT_DISABLE_TELEMETRY']))")
    assert program("inspect", "f.onnx", before=watch).returncode == 41
    script = f"import os, sys\n{watch}\nimport qtool\nqtool.quantize"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 41


@pytest.mark.parametrize("module", ["click", "qtool.cli.inspect", "numpy"])
def test_ctrl_c_during_an_import(module):
    ctrl_c = on_import(module, "signal.raise_signal(signal.SIGINT)")
    done = program("inspect", "f.onnx", before=ctrl_c)
    assert (done.returncode, done.stdout) == (130, b"")


def test_ctrl_c_is_not_lost_in_a_finalizer_or_in_another_error():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def lost():
        Finalized()
        console.out.print("went on")

    def converted():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError from None

    for function in (lost, converted):
        result = run_function(function)
        assert (result.exit_code, result.output) == (130, "Interrupted.\n")
