"""A kill, Ctrl-C or a full disk before each step that touches the output folder."""

import errno
import hashlib
import json
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import qtool
from qtool.cli import main
from qtool.graph import save
from qtool.graph.load import load_model
from qtool.report import build

_watchers = []


def _audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if _watchers and (writes or event in ("os.mkdir", "os.rename", "os.remove")):
        folder, watcher = held = _watchers.pop()
        try:
            if str(folder) in str(arguments[0]):
                watcher(event)
        finally:
            _watchers.append(held)


sys.addaudithook(_audit)


@contextmanager
def before_each_step(folder, watcher):
    _watchers.append((folder, watcher))
    try:
        yield
    finally:
        _watchers.clear()


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Its int8 version gets a data file."""
    monkeypatch.setattr(save, "MAX_SINGLE_FILE_BYTES", 0)
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "m (float[N,80] x) => (float[N,80] y) { y = MatMul (x, w) }"
    )
    weight = np.random.default_rng(0).normal(size=(80, 80)).astype(np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(proto, tmp_path / "float.onnx")
    np.save(tmp_path / "data.npy", weight[:2])
    return tmp_path / "float.onnx"


@pytest.fixture(params=["quantize", "calibrate", "run"])
def job(request, model, tmp_path, monkeypatch):
    """A folder with earlier outputs, and a function that replaces them with other ones."""
    # Reports say how long the run took, and their bytes are compared here.
    monkeypatch.setattr(build, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr("qtool.api.quantize.time", build.time)
    folder, data = tmp_path / "out", ["--data", tmp_path / "data.npy"]
    extras = ["--report", folder / "int8.md", "--save-plan", folder / "plan.json"]
    arguments, earlier = {
        "quantize": (["-o", folder / "int8.onnx", *extras], ["--per-tensor"]),
        "calibrate": (["-o", folder / "calib", *data], ["--samples", 1]),
        "run": (["-o", folder / "out.npz", *data], ["--samples", 1]),
    }[request.param]

    def run(*more):
        return CliRunner().invoke(main, list(map(str, [request.param, model, *arguments, *more])))

    assert run(*earlier).exit_code == 0
    return folder, run


def contents(folder, hidden=True):
    files = (path for path in folder.iterdir() if hidden or not path.name.startswith("."))
    return {path.name: path.is_file() and path.read_bytes() for path in files}


def assert_has_its_data(path):
    _, data = load_model(path).files
    assert hashlib.sha256(data.read_bytes()).hexdigest()[:16] in data.name


def failing_runs(folder, run, fail):
    """Fail the first step, then the second and so on, each time on the earlier outputs."""
    backup = shutil.copytree(folder, folder.with_name("backup"))
    for doomed in count():
        steps = []

        def watcher(event, steps=steps, doomed=doomed):
            steps.append(event)
            if len(steps) == doomed + 1:
                fail(event)

        with before_each_step(folder, watcher):
            result = run()
        if len(steps) <= doomed:
            assert doomed > 3
            return
        yield result
        shutil.rmtree(folder)
        shutil.copytree(backup, folder)


def test_a_kill_leaves_whole_files_and_the_right_data(job):
    folder, run = job
    before, states = contents(folder), []

    def what_a_kill_would_leave(event):
        states.append(contents(folder, hidden=False))
        if "int8.onnx" in before:
            assert_has_its_data(folder / "int8.onnx")

    with before_each_step(folder, what_a_kill_would_leave):
        assert run().exit_code == 0
    after = contents(folder)
    assert before != after
    assert len(before) == len(after)
    for state in states:
        assert state.keys() >= before.keys() & after.keys()
        assert all(state[name] in (before.get(name), after.get(name)) for name in state)


def test_a_full_disk_changes_nothing(job):
    def fill(event):
        if event in ("open", "os.mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder, run = job
    before, refusals = contents(folder), 0
    for result in failing_runs(folder, run, fill):
        if result.exit_code:
            refusals += 1
            assert (result.exit_code, "No space" in result.stderr) == (2, True)
            assert contents(folder) == before
    assert refusals > 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_old_outputs_or_all_the_new(job, number):
    folder, run = job
    before, states = contents(folder), []
    for result in failing_runs(folder, run, lambda event: signal.raise_signal(number)):
        assert result.exit_code == 130
        states.append(contents(folder, hidden=False))
    after = contents(folder)
    for state in states:
        assert state == before or state.items() >= after.items()


def test_a_folder_of_outputs_never_holds_two_runs(model, tmp_path):
    folder = tmp_path / "out" / "calls"

    def run(*more):
        arguments = ["run", model, "--data", tmp_path / "data.npy", "-o", folder, *more]
        return CliRunner().invoke(main, list(map(str, arguments)))

    def interrupt(event):
        signal.raise_signal(signal.SIGINT)

    assert run().exit_code == 0
    before = contents(folder)
    np.save(tmp_path / "data.npy", np.ones((1, 80), np.float32))
    states = [contents(folder) for _ in failing_runs(folder.parent, run, interrupt)]
    after = contents(folder)
    assert (len(before), len(after)) == (2, 1)
    assert {state.keys() == before.keys() for state in states} == {True, False}
    assert all(state in (before, after) for state in states)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot lock a folder")
def test_two_runs_for_one_output_take_turns(model, tmp_path, monkeypatch):
    """The first run renames a data file that the second is about to clear away as outdated."""
    output, replace, second = tmp_path / "out" / "int8.onnx", os.replace, []
    qtool.quantize(model, output)

    def overtaken(source, target):
        if target == output and threading.current_thread() is threading.main_thread():
            second.append(pool.submit(qtool.quantize, model, output, per_channel=False))
            with pytest.raises(TimeoutError):
                second[0].result(timeout=1)
        replace(source, target)

    monkeypatch.setattr(os, "replace", overtaken)
    with ThreadPoolExecutor(1) as pool:
        qtool.quantize(model, output)
        second[0].result()
    assert_has_its_data(output)
    report = json.loads(output.with_name("int8.report.json").read_text())
    assert report["models"]["quantized"]["sha256"] == load_model(output).sha256
    assert len(contents(output.parent)) == 4
