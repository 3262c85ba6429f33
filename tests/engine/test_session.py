import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from qtool import QTensor, QtoolError, Session
from qtool.engine import coverage, region
from tests.engine.models import codes, floats, open_session, oracle, parse, scales, weights

CONSTANTS = {"s": 0.03, "z": np.uint8(121), "w": weights(8, 64), "ws": scales(64)}
PRODUCT = "d = DequantizeLinear (q, s, z)  wf = DequantizeLinear (w, ws)  y = MatMul (d, wf)"
LAYER = parse(
    f"(float[n,8] x) => (float[n,64] y) {{ q = QuantizeLinear (x, s, z)  {PRODUCT} }}", **CONSTANTS
)
WITH_ISLAND = parse(
    f"""(float[n,8] x) => (float[n,64] e) {{ q = QuantizeLinear (x, s, z)  {PRODUCT}
        e = Erf (y) }}""",
    **CONSTANTS,
)
BYTE_INPUT = parse(f"(uint8[n,8] q) => (float[n,64] y) {{ {PRODUCT} }}", **CONSTANTS)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "is missing"),
        ({"x": floats(2, 8), "xx": floats(2, 8)}, "no input 'xx'"),
        ({"x": floats(2, 7)}, r"shape \[2, 7\]"),
        ({"x": floats(8)}, r"shape \[8\]"),
        ({"x": floats(2, 8).astype(float)}, "float64"),
        ({"x": [["a"]]}, "needs a NumPy array"),
        ([floats(2, 8)], "dictionary"),
    ],
)
def test_bad_feeds(feeds, message):
    with pytest.raises(QtoolError, match=message):
        open_session(LAYER).run(feeds)


def test_an_index_out_of_range_is_an_error_and_the_session_survives():
    body = "rows = Gather (w, ids)  y = DequantizeLinear (rows, s)"
    session = open_session(parse(f"(int64[n] ids) => (float[] y) {{ {body} }}", **CONSTANTS))
    with pytest.raises(QtoolError):
        session.run({"ids": np.array([8])})
    assert session.run({"ids": np.array([7])})["y"].shape == (1, 64)


def test_a_qtensor_is_used_as_it_is_or_requantized():
    session, q = open_session(BYTE_INPUT), codes(3, 8) // 2
    expected = session.run({"q": q})["y"]
    for tensor in (QTensor(q, 0.03, 121), QTensor(q + 10, 0.03, 131)):
        np.testing.assert_array_equal(session.run({"q": tensor})["y"], expected)
    with pytest.raises(QtoolError, match="QTensor"):
        session.run({"q": floats(3, 8)})


@pytest.mark.parametrize("rows", [2, 5000])
def test_outputs_belong_to_the_caller(rows):
    session = open_session(LAYER)
    first, second = ({"x": floats(rows, 8, seed=seed)} for seed in (0, 1))
    part = session.run(first)["y"][1:]
    kept = part.copy()
    for _ in range(2):
        other = session.run(second)["y"]
        np.testing.assert_allclose(other, oracle(LAYER, second)["y"], atol=1e-5)
        other[:] = 0
        del other
    np.testing.assert_array_equal(part, kept)


def test_an_output_that_is_an_input_or_a_constant_is_a_copy():
    session = open_session(parse("(float[8] x) => (float[8] x, float[64] ws) {}", ws=scales(64)))
    x = floats(8)
    for output in session.run({"x": x}).values():
        output[:] = 0
    assert x.any()
    assert session.run({"x": x})["ws"].any()


def test_many_shapes_stay_right_and_counted_in_bounded_caches(monkeypatch):
    monkeypatch.setattr(region, "CACHED_SHAPES", 3)
    monkeypatch.setattr(coverage, "_TALLIED_SHAPES", 4)
    session, x = open_session(LAYER), floats(40, 8)
    whole, lengths = oracle(LAYER, {"x": x})["y"], [1, 2, 30, 1, 0, 7, 40, 2, 9, 30, 1]
    for length in lengths:
        np.testing.assert_allclose(session.run({"x": x[:length]})["y"], whole[:length], atol=1e-5)
    assert session.coverage().int8_macs == sum(lengths) * 8 * 64


def test_several_threads_share_a_session():
    session, batches = open_session(WITH_ISLAND), [floats(n % 5 + 60, 8, seed=n) for n in range(60)]
    expected = [session.run({"x": x})["e"] for x in batches]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(
            pool.map(lambda x: session.run({"x": x}), batches), expected, strict=True
        ):
            np.testing.assert_array_equal(actual["e"], wanted)
    assert session.coverage().int8_macs == 2 * sum(map(len, batches)) * 8 * 64


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_session_works_after_fork():
    session, feeds = open_session(WITH_ISLAND, threads=2), {"x": floats(4000, 8)}
    expected = session.run(feeds)["e"]
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(session.run(feeds)["e"], expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_damaged_model_runs_or_is_refused(tmp_path):
    content, chance, refused = WITH_ISLAND.SerializeToString(), random.Random(0), 0
    for path in (tmp_path / f"{n}.onnx" for n in range(150)):
        damaged = bytearray(content)
        damaged[chance.choice([*range(330), *range(-120, 0)])] = chance.randrange(128)
        path.write_bytes(damaged)
        try:
            Session(path).run({"x": floats(2, 8)})
        except QtoolError:
            refused += 1
    assert refused > 50


def test_external_weights(tmp_path):
    model, feeds = onnx.ModelProto.FromString(LAYER.SerializeToString()), {"x": floats(2, 8)}
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    actual = Session(tmp_path / "model.onnx").run(feeds)["y"]
    np.testing.assert_array_equal(actual, open_session(LAYER).run(feeds)["y"])


def test_large_weights_are_read_without_onnx_runtime(tmp_path):
    signature = "(uint8[n,300] q) => (float[n,301] y)"
    model = parse(
        f"{signature} {{ {PRODUCT} }}", **CONSTANTS | {"w": weights(300, 301), "ws": scales(301)}
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    feeds = {"q": codes(2, 300)}
    np.testing.assert_array_equal(
        Session(path).run(feeds)["y"], open_session(model).run(feeds)["y"]
    )
    script = (
        "import sys, qtool; qtool.Session(sys.argv[1]); assert 'onnxruntime' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(QtoolError, match="truncated"):
        Session(path)


def test_local_functions_and_unsorted_nodes(tmp_path):
    model = parse(
        """(float[n,8] x) => (float[n,8] y) { y = local.Twice (a)  a = Neg (x) }
        <domain: "local", opset_import: ["": 17]> Twice (v) => (w) { w = Add (v, v) }"""
    )
    model.opset_import.add(domain="local", version=1)
    onnx.save(model, tmp_path / "model.onnx")
    x = floats(2, 8)
    np.testing.assert_array_equal(Session(tmp_path / "model.onnx").run({"x": x})["y"], -2 * x)


def test_large_inputs_and_outputs_are_used_in_place_and_stay_the_callers():
    text = """(float[2,600000] x) => (float[] y) {
        q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)
        y = Concat <axis = 0> (d, x) }"""
    session = open_session(parse(text, s=0.5, z=np.array(128, np.uint8)))
    given = [floats(2, 600000, seed=1), floats(600000, 2, seed=2).T, floats(2, 600000, seed=3)]
    given[2].flags.writeable = False
    results = [session.run({"x": x})["y"] for x in given]
    for x, y in zip(given, results, strict=True):
        np.testing.assert_array_equal(y, np.r_[np.rint(x * 2) / 2, x])
    del results, y
    for x in given:  # into memory that has come back
        np.testing.assert_array_equal(session.run({"x": x})["y"][2:], x)


def test_a_session_does_not_need_its_file_once_it_is_open(tmp_path):
    text = "(uint8[400000] q) => (float[] y) { x = DequantizeLinear (q, s)  y = Add (x, table) }"
    table, path = floats(400000), tmp_path / "model.onnx"
    onnx.save(parse(text, s=1.0, table=table), path)
    session = Session(path)
    assert session.files == (path,)
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(session.run({"q": np.ones(400000, np.uint8)})["y"], table + 1)


@pytest.mark.parametrize("damage", ["shape", "truncated"])
def test_large_weights_that_do_not_fit_are_refused(tmp_path, damage):
    model = parse("(float[1] x) => (float[] y) { y = Add (x, table) }", table=floats(400000))
    model.graph.initializer[0].dims[0] += damage == "shape"
    content = model.SerializeToString()
    (tmp_path / "model.onnx").write_bytes(content[: -999 if damage == "truncated" else None])
    with pytest.raises(QtoolError, match=r"do not fit|not a valid ONNX model"):
        Session(tmp_path / "model.onnx")
