"""What tends to break on Windows. These run on every system; .ci/windows runs them under Wine."""

import json
import mmap
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.errors import QtoolError
from qtool.files import write_atomically
from tests.kernels.backends import needs_native

SAMPLE = Path(__file__).parents[1] / "sample_models" / "cnn"
FOREIGN = os.environ.get("QTOOL_TEST_FOREIGN")
on_windows = pytest.mark.skipif(os.name != "nt", reason="only Windows locks open files")


def command(*arguments):
    """Runs qtool with a console that has neither box drawing nor any Chinese."""
    done = subprocess.run(
        [sys.executable, "-m", "qtool", *map(str, arguments)],
        input=b"",
        capture_output=True,
        env={**os.environ, "PYTHONIOENCODING": "cp1252", "PYTHONUTF8": "0"},
    )
    assert done.returncode == 0, done.stderr.decode("cp1252")
    return done.stdout.decode("cp1252")


@needs_native
def test_the_whole_job_with_awkward_paths_and_a_narrow_console(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "mes modèles 模型")
    model, ranges, out = (folder / name for name in ("model.onnx", "é 校准.calib", "量 8.onnx"))
    command("calibrate", model, "--data", folder / "calib.npz", "--samples", 32, "-o", ranges)
    out.write_bytes(b"an older model")
    assert "\\u91cf 8.onnx" in command("quantize", model, "--calibration", ranges, "-o", out)
    data = "--data", folder / "eval.npz", "--samples", 200
    report = json.loads(command("eval", model, out, *data, "--backend", "native", "--json"))
    assert report["engine"]["backend"] == "native"
    assert report["outputs"]["logits"]["sqnr_db"] > 25
    assert "量 8.onnx" in (folder / "量 8.report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not FOREIGN, reason="needs a model and its outputs from another system")
def test_a_model_from_another_system_gives_the_same_bits():
    images = np.load(SAMPLE / "eval.npz")["image"]
    logits = qtool.Session(f"{FOREIGN}.onnx", backend="native").run({"image": images})["logits"]
    np.testing.assert_array_equal(logits, np.load(f"{FOREIGN}.npz")["logits"])


def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    closing = threading.Timer(0.1, path.open("rb").close)
    closing.start()
    write_atomically(path, b"new")
    closing.join()
    assert path.read_bytes() == b"new"


def test_a_map_that_was_dropped_does_not_hold_its_file(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with path.open("rb") as file:
        cycle = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)]
    cycle.append(cycle)
    del cycle
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


@on_windows
def test_a_reader_that_allows_deletion_keeps_the_old_bytes(tmp_path):
    import _winapi
    import msvcrt

    path = tmp_path / "out"
    path.write_bytes(b"old")
    share_all, read, existing = 7, _winapi.GENERIC_READ, _winapi.OPEN_EXISTING
    handle = _winapi.CreateFile(str(path), read, share_all, 0, existing, 0, 0)
    with open(msvcrt.open_osfhandle(handle, os.O_RDONLY), "rb") as reader:
        write_atomically(path, b"new")
        assert (reader.read(), path.read_bytes()) == (b"old", b"new")
    assert list(tmp_path.iterdir()) == [path]


@on_windows
def test_a_file_that_stays_open_is_left_whole(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with path.open("rb"), pytest.raises(QtoolError, match="open in a program"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
