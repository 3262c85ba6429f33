import json
import sys
from importlib import metadata
from pathlib import Path

import onnxruntime
import pytest
from click.testing import CliRunner

from qtool.cli import main
from qtool.evaluation.options import EvalOptions
from qtool.kernels.mkl import blas
from tests.kernels.backends import ISAS, needs_native, open_backend

SAMPLE = Path(__file__).parents[2] / "sample_models" / "cnn"
JOB = [str(SAMPLE / "model.onnx"), "--data", str(SAMPLE / "calib.npz"), "-o", "out.npz"]


def qtool(*arguments):
    return CliRunner().invoke(main, arguments)


@pytest.fixture(autouse=True)
def in_a_folder_with_no_cuda(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])


@pytest.fixture
def no_extras(monkeypatch):
    def files(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.setattr(metadata, "files", files)
    blas.load_library.cache_clear()


@needs_native
@pytest.mark.usefixtures("no_extras")
def test_info_names_the_chosen_path_and_why_backends_are_missing(monkeypatch):
    monkeypatch.delenv("QTOOL_ISA", raising=False)
    found = json.loads(qtool("info", "--json").stdout)
    assert found["isa"] == ISAS[-1]
    assert set(ISAS) - {"scalar"} <= set(found["features"])
    assert [b["name"] for b in found["backends"] if b["usable"]] == ["native", "reference"]
    monkeypatch.setenv("QTOOL_ISA", "scalar")
    text = " ".join(qtool("info").stdout.split())
    assert "Chosen path: scalar" in text
    assert 'pip install "qtool[mkl]"' in text


@pytest.mark.usefixtures("no_extras")
@pytest.mark.parametrize("backend", ["mkl", "xla"])
def test_a_missing_backend_exits_2_with_its_install_command(backend):
    result = qtool("run", *JOB, "--backend", backend)
    assert result.exit_code == 2
    assert f'pip install "qtool[{backend}]"' in result.stderr


def test_a_missing_gpu_exits_2_with_its_install_command(monkeypatch):
    def devices(kind):
        raise RuntimeError(f"Unknown backend {kind}")

    open_backend("xla")
    monkeypatch.setattr("jax.devices", devices)
    result = qtool("run", *JOB, "--backend", "xla", "--device", "gpu")
    assert result.exit_code == 2
    assert 'pip install "jax[cuda12]"' in result.stderr


@pytest.mark.parametrize("name", ["calibrate", "quantize"])
def test_calibration_never_leaves_the_gpu_in_silence(name, tmp_path):
    result = qtool(name, *JOB[:-1], "out.onnx", "--device", "gpu")
    assert result.exit_code == 2
    assert "onnxruntime-gpu" in result.stderr
    assert not list(tmp_path.iterdir())


def test_beside_xla_the_float_model_may_stay_on_the_cpu_with_a_warning(caplog):
    options = EvalOptions(backend="xla", device="gpu")
    assert (options.int8_device, options.float_device) == ("gpu", "cpu")
    assert "The float model runs on the CPU" in caplog.text
