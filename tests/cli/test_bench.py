import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from qtool.cli import main
from tests.engine.decoders import spelled_out
from tests.engine.models import parse, scales, weights


@pytest.fixture
def bench(tmp_path):
    model = parse(
        """(float[batch,tokens,8] x) => (float[batch,tokens,4] y) {
            q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)
            wf = DequantizeLinear (w, ws)  ["[red]head"] y = MatMul (d, wf) }""",
        s=0.03,
        z=np.uint8(121),
        w=weights(8, 4),
        ws=scales(4),
    )
    onnx.save(model, tmp_path / "model.onnx")
    start = ["bench", str(tmp_path / "model.onnx"), "--seconds", "0.01"]
    runtimes = ["--runtime", "onnxruntime", "--runtime", "qtool"]
    return lambda *arguments: CliRunner().invoke(main, [*start, *runtimes, *arguments])


@pytest.mark.parametrize(
    "shape", [("--shape", "tokens=5", "--batch-size", "2"), ("--shape", "x=2x5x8")]
)
def test_json_has_times_and_a_profile(bench, shape):
    result = json.loads(bench(*shape, "--profile", "--json").stdout)
    assert list(result["inputs"].values()) == [["x: float32[2, 5, 8]"]]
    assert [entry["engine"] for entry in result["entries"]] == ["onnxruntime", "qtool"]
    for entry in result["entries"]:
        assert 0 < entry["quartiles_ms"][0] <= entry["median_ms"] <= entry["quartiles_ms"][1]
    (layers,) = result["profiles"].values()
    assert (layers[-1]["name"], layers[-1]["macs"]) == ("[red]head", 2 * 5 * 8 * 4)


def test_tables_show_names_as_they_are(bench):
    printed = bench("--profile").stdout
    assert "[red]head" in printed
    assert "ONNX Runtime" in printed


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("token=5", "Did you mean 'tokens'"),
        ("tokens=0", "Cannot read"),
        ("x=2x5", "the shape [2, 5]"),
    ],
)
def test_bad_shapes(bench, shape, message):
    result = bench("--shape", shape)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_decoder_is_timed_in_tokens_a_second(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.api.bench.read_bandwidth", lambda threads: 2e9)
    onnx.save(spelled_out(), tmp_path / "model.onnx")
    result = json.loads(bench("--json").stdout)
    peer, own = result["decoders"]
    assert (peer["engine"], peer["bandwidth_share"], result["entries"]) == ("onnxruntime", None, [])
    # Two layers and a head of 4-bit weights with a float32 scale for every 16, and their cache.
    weights, cache = (2 * 64 * (192 + 3 * 96) + 64 * 50) * 3 // 4, 2 * 144 * 64 * 4
    assert own["bandwidth_share"] * 2e9 / own["tokens_per_s"] == pytest.approx(
        weights + cache, 0.02
    )
    assert "2.0 GB/s" in bench().stdout
