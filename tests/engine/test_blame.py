"""A failure is the user's (status 2) only if ONNX Runtime fails too, or memory ran out."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from qtool import QtoolError, Session
from qtool.cli import main
from tests.engine.models import floats, parse, scales, weights

MODEL = parse(
    """(float[n,k] x) => (float[n,64] y) { q = QuantizeLinear (x, s, z)
    d = DequantizeLinear (q, s, z)  wf = DequantizeLinear (w, ws)  y = MatMul (d, wf) }""",
    s=0.03,
    z=np.uint8(121),
    w=weights(8, 64),
    ws=scales(64),
)
RUN = ["run", "model.onnx", "--data", "x.npy", "-o", "y.npz"]
AT_LOAD, AT_RUN = "qtool.engine.program.standardise", "qtool.engine.steps.Builder.step"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.save("x.npy", floats(2, 8))


@pytest.mark.parametrize(
    ("command", "place"), [(RUN, AT_LOAD), (RUN, AT_RUN), (["inspect", "model.onnx"], AT_LOAD)]
)
@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (AttributeError("no such field"), 3, "no such field"),
        (ValueError("wrong shape"), 3, "wrong shape"),
        (QtoolError("The kernel's x has the wrong shape."), 3, "wrong shape"),
        (MemoryError(), 2, "memory"),
        (RuntimeError("std::bad_alloc"), 2, "memory"),
    ],
)
def test_a_failure_on_a_sound_model(command, place, error, status, words, monkeypatch):
    def broken(*arguments, **options):
        raise error

    monkeypatch.setattr(place, broken)
    result = CliRunner().invoke(main, command)
    assert (result.exit_code, words in result.stderr) == (status, True), result.stderr


def test_data_that_onnx_runtime_refuses_too_is_the_users_fault():
    with pytest.raises(QtoolError, match=r"ONNX Runtime cannot run .* dimension mismatch"):
        Session("model.onnx").run({"x": floats(2, 7)})


@pytest.mark.parametrize(
    "body",
    [
        "wf = DequantizeLinear <axis = 0> (w, five)  y = Conv (d, wf)",
        "wf = DequantizeLinear <axis = 0> (w, six)  y = Conv <group = 4> (d, wf)",
        "wf = DequantizeLinear <axis = 4> (w, six)  y = Add (d, wf)",
        "g = Gather (five, seven)  y = Add (d, g)",
    ],
)
def test_weights_that_onnx_runtime_refuses_only_when_it_runs_them(body):
    text = f"(uint8[1,4,3,3] q) => (float[] y) {{ d = DequantizeLinear (q, s)  {body} }}"
    model = parse(text, s=0.03, w=weights(6, 4, 3, 3), five=scales(5), six=scales(6), seven=7)
    onnx.save(model, "model.onnx")
    with pytest.raises(QtoolError):
        Session("model.onnx").run({"q": np.zeros((1, 4, 3, 3), np.uint8)})
    assert CliRunner().invoke(main, ["inspect", "model.onnx"]).exit_code in (0, 2)


def test_a_bug_in_matching_layers_is_not_taken_for_an_unknown_form(monkeypatch):
    onnx.save(
        parse("(float[n,8] x) => (float[n,64] y) { y = MatMul (x, w) }", w=floats(8, 64)), "f.onnx"
    )
    assert CliRunner().invoke(main, ["quantize", "f.onnx", "-o", "q.onnx"]).exit_code == 0
    monkeypatch.setattr("qtool.evaluation.layers.reading._quantized_weights", None)
    command = ["eval", "f.onnx", "q.onnx", "--data", "x.npy", "--layers"]
    assert CliRunner().invoke(main, command).exit_code == 3
