import subprocess
import sys

import pytest

from qtool.errors import QtoolError
from qtool.kernels import get_backend
from tests.kernels.backends import ISAS, needs_native


@pytest.fixture(autouse=True)
def _no_choices(monkeypatch):
    monkeypatch.delenv("QTOOL_BACKEND", raising=False)
    monkeypatch.delenv("QTOOL_ISA", raising=False)


@needs_native
def test_the_fastest_path_is_the_default_and_the_environment_overrides_it(monkeypatch):
    assert (get_backend().name, get_backend().isa) == ("native", ISAS[-1])
    monkeypatch.setenv("QTOOL_ISA", "scalar")
    assert get_backend(threads=3).isa == "scalar"
    monkeypatch.setenv("QTOOL_BACKEND", "reference")
    assert get_backend().name == "reference"


@needs_native
def test_a_missing_or_unsupported_path_is_an_error(monkeypatch):
    monkeypatch.setenv("QTOOL_ISA", "scaler")
    with pytest.raises(QtoolError, match=r"does not have.*Did you mean 'scalar'"):
        get_backend()
    monkeypatch.setattr("qtool.kernels.native.isa_support", lambda: {"scalar": True, "i8mm": False})
    monkeypatch.setenv("QTOOL_ISA", "i8mm")
    with pytest.raises(QtoolError, match="this CPU cannot run"):
        get_backend()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("nativ",), "Did you mean 'native'"), ((None, 0), "at least 1"), ((None, 1, "gpu"), "xla")],
)
def test_bad_choices(arguments, message):
    with pytest.raises(QtoolError, match=message):
        get_backend(*arguments)


def test_without_the_extension_the_reference_runs_and_says_so():
    script = """
import sys
sys.modules["qtool.kernels._native"] = None
from qtool.kernels import get_backend
print(get_backend().name)
get_backend("native")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "reference"
    assert "run on the NumPy reference backend" in done.stderr
    assert "QtoolError: The native backend is not available" in done.stderr
