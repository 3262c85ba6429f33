import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from qtool.cli import main
from tests.engine.models import floats, oracle, parse, scales, weights

BODY = """q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)
    wf = DequantizeLinear (w, ws)  y = MatMul (d, wf)"""


def saved(path, signature, more=""):
    model = parse(
        f"{signature} {{ {BODY}  {more} }}", s=0.03, z=np.uint8(121), w=weights(8, 4), ws=scales(4)
    )
    onnx.save(model, path)
    return model


def run(*arguments):
    return CliRunner().invoke(main, ["run", *map(str, arguments)])


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=floats(19, 8))


@pytest.mark.parametrize("batch", ["n", 4])
def test_outputs_have_one_row_for_each_sample(batch):
    saved("model.onnx", f"(float[{batch},8] x) => (float[{batch},4] y)")
    result = run("model.onnx", "--data", "data.npz", "-o", "out.npz")
    assert result.exit_code == 0, result.output
    assert "y: float32[19, 4]" in result.stdout
    assert "100.00% of multiply-accumulates ran in int8" in result.stdout
    model = saved("open.onnx", "(float[n,8] x) => (float[n,4] y)")
    expected = oracle(model, {"x": floats(19, 8)})["y"]
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5)


def test_feeds_give_one_file_for_each_call(tmp_path):
    model = saved("model.onnx", "(float[n,8] x, float gain) => (float[] e)", "e = Mul (y, gain)")
    (tmp_path / "calls").mkdir()
    calls = {f"step{n}": {"x": floats(n, 8), "gain": np.array(n, np.float32)} for n in (2, 3)}
    for name, feeds in calls.items():
        np.savez(f"calls/{name}.npz", **feeds)
    assert run("model.onnx", "--data", "calls", "--feeds", "-o", "out").exit_code == 0
    for name, feeds in calls.items():
        expected = oracle(model, feeds)["e"]
        np.testing.assert_allclose(np.load(f"out/{name}.npz")["e"], expected, atol=1e-5)
    for output, message in (("out.npz", "Give -o a folder"), ("calls", "holds the data")):
        result = run("model.onnx", "--data", "calls", "--feeds", "-o", output)
        assert result.exit_code == 2
        assert message in result.stderr
    assert not list(tmp_path.glob("*out.npz*"))


def test_an_output_without_a_sample_axis_gets_batches_of_one():
    saved("model.onnx", "(float[n,8] x) => (float e)", "e = ReduceSum <keepdims = 0> (y)")
    arguments = ("model.onnx", "--data", "data.npz", "-o", "out.npz")
    assert "--batch-size 1" in run(*arguments, "--batch-size", 4).stderr
    assert run(*arguments).exit_code == 0
    assert np.load("out.npz")["e"].shape == (19,)


def test_the_data_is_never_overwritten():
    saved("model.onnx", "(float[n,8] x) => (float[n,4] y)")
    assert run("model.onnx", "--data", "data.npz", "-o", "data.npz").exit_code == 2
    assert list(np.load("data.npz")) == ["x"]


def test_outputs_for_shorter_texts_are_padded_with_zeros(tmp_path):
    signature = "(float[n,t,8] x, int64[n,t] attention_mask) => (float[n,t,4] y)"
    model = saved("model.onnx", signature)
    (tmp_path / "texts").mkdir()
    parts = [{"x": floats(2, t, 8), "attention_mask": np.ones((2, t), np.int64)} for t in (3, 5)]
    for index, feeds in enumerate(parts):
        np.savez(f"texts/{index}.npz", **feeds)
    result = run("model.onnx", "--data", "texts", "-o", "out.npz")
    assert result.exit_code == 0, result.output
    short, long = (oracle(model, feeds)["y"] for feeds in parts)
    expected = np.concatenate([np.pad(short, [(0, 0), (0, 2), (0, 0)]), long])
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, atol=1e-5)
