"""External-data paths stay in the model's folder, and the limits hold."""

import os
from contextlib import suppress

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper

import qtool
from qtool.cli import main
from qtool.graph import limits, save
from qtool.graph.load import load_model

HEADER = '<ir_version: 8, opset_import: ["": 17, "local": 1]>\n'
WIDTH = 40
PORTS = f"m (float[N,{WIDTH}] x) => (float[N,{WIDTH}] y)"
WEIGHT = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32)
PLACES = ["initializer", "constant", "subgraph", "function"]


def parsed(body, functions=""):
    return onnx.parser.parse_model(f"{HEADER}{PORTS} {{ {body} }} {functions}")


def with_external_weight(location, place="initializer"):
    tensor = numpy_helper.from_array(WEIGHT, "w")
    onnx.external_data_helper.set_external_data(tensor, location, 0, WEIGHT.nbytes)
    tensor.ClearField("raw_data")
    model = parsed("y = MatMul (x, w)")
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    elif place == "sparse":
        indices = numpy_helper.from_array(np.arange(WEIGHT.size))
        model.graph.sparse_initializer.add(values=tensor, indices=indices, dims=WEIGHT.shape)
    elif place == "function":
        function = (
            '<domain: "local", opset_import: ["": 17]> F (a) => (b) '
            "{ w = Constant <value = float {0}> () b = MatMul (a, w) }"
        )
        model = parsed("y = local.F (x)", function)
        model.functions[0].node[0].attribute[0].t.CopyFrom(tensor)
    else:
        branch = "g () => (float[N,?] {0}) {{ {0} = MatMul (x, w) }}"
        model = parsed(
            "s = Size (x) c = Cast <to = 9> (s) "
            f"y = If (c) <then_branch = {branch.format('t')}, else_branch = {branch.format('e')}>"
        )
        for attribute in model.graph.node[-1].attribute:
            attribute.g.initializer.append(tensor)
    return model


def link(target, path):
    """Windows needs a privilege for this, and Wine only pretends to do it."""
    with suppress(OSError):
        os.symlink(target, path)
    if os.name == "nt" and not path.is_symlink():
        pytest.skip("symbolic links cannot be made here")


def written(model, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def assert_works(path, tmp_path):
    found = qtool.Session(path).run({"x": WEIGHT})["y"]
    np.testing.assert_allclose(found, WEIGHT @ WEIGHT, atol=1e-4)
    report = qtool.quantize(path, tmp_path / "out" / "int8.onnx", data=WEIGHT[:4])
    assert report.outputs["y"].sqnr_db > 25


@pytest.mark.parametrize("place", [*PLACES, "sparse"])
@pytest.mark.parametrize("way", ["parent", "absolute", "file link", "folder link", "backslash"])
def test_weights_outside_the_folder_are_refused(way, place, tmp_path):
    WEIGHT.tofile(outside := tmp_path / "outside.bin")
    (folder := tmp_path / "model").mkdir()
    location = {
        "parent": "../outside.bin",
        "absolute": str(outside),
        "file link": "link",
        "folder link": "link/outside.bin",
        "backslash": "..\\outside.bin",
    }[way]
    if "link" in way:
        link(outside if way == "file link" else tmp_path, folder / "link")
    path = written(with_external_weight(location, place), folder / "model.onnx")
    for read in (load_model, qtool.Session):
        with pytest.raises(qtool.QtoolError, match=r"outside its own folder|names an external"):
            read(path)


def test_no_command_hands_such_a_model_to_onnx_runtime(tmp_path, monkeypatch):
    WEIGHT.tofile(tmp_path / "outside.bin")
    np.save(tmp_path / "data.npy", WEIGHT)
    path = written(with_external_weight("../outside.bin"), tmp_path / "model" / "model.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onnxruntime.InferenceSession", None)
    for command in (
        ["calibrate", "--data", "data.npy", "-o", "out"],
        ["quantize", "-o", "out"],
        ["eval", str(path), "--data", "data.npy", "--engine", "onnxruntime"],
        ["run", "--data", "data.npy", "-o", "out.npz"],
        ["inspect"],
        ["bench"],
    ):
        result = CliRunner().invoke(main, [*command, str(path)])
        assert (result.exit_code, "outside its own folder" in result.stderr) == (2, True), command


def test_a_second_location_cannot_hide_behind_the_first(tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    model = with_external_weight("../outside.bin")
    model.graph.initializer[0].external_data.add(key="location", value="w.bin")
    with pytest.raises(qtool.QtoolError, match="names an external file"):
        load_model(written(model, tmp_path / "model.onnx"))


@pytest.mark.parametrize("place", PLACES)
def test_a_file_of_the_same_name_in_the_working_directory_is_not_read(place, tmp_path, monkeypatch):
    path = written(with_external_weight("w.bin", place), tmp_path / "model" / "model.onnx")
    WEIGHT.tofile(path.with_name("w.bin"))
    np.zeros_like(WEIGHT).tofile(tmp_path / "w.bin")
    monkeypatch.chdir(tmp_path)
    assert_works(path, tmp_path)


@pytest.mark.parametrize("single_file_bytes", [0, save.MAX_SINGLE_FILE_BYTES])
def test_a_model_cache_of_links_works(single_file_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MAX_SINGLE_FILE_BYTES", single_file_bytes)
    blob = written(with_external_weight("w.bin"), tmp_path / "blobs" / "1")
    WEIGHT.tofile(blob.with_name("2"))
    (folder := tmp_path / "snapshot").mkdir()
    link("../blobs/1", folder / "model.onnx")
    link("../blobs/2", folder / "w.bin")
    assert_works(folder / "model.onnx", tmp_path)


def cached(tmp_path, model_blob, data_blob):
    """As Hugging Face lays it out: a snapshot links to the repository's blobs, and they link on."""
    repository = tmp_path / "hub" / "models--a--b"
    (folder := repository / "snapshots" / "main" / "onnx").mkdir(parents=True)
    (repository / "blobs").mkdir()
    for name, blob, content in (
        ("model.onnx", model_blob, with_external_weight("w.bin").SerializeToString()),
        ("w.bin", data_blob, WEIGHT.tobytes()),
    ):
        (repository / blob).parent.mkdir(parents=True, exist_ok=True)
        (repository / blob).write_bytes(content)
        link(f"../{blob}", repository / "blobs" / f"etag-{name}")
        link(f"../../../blobs/etag-{name}", folder / name)
    return folder / "model.onnx"


@pytest.mark.parametrize(
    "blobs",
    [
        ("../blobs/0a/1", "../blobs/f3/2"),
        ("blobs/1", "../blobs/f3/2"),
        ("../blobs/0a/1", "blobs/2"),
        ("blobs/0a/1", "blobs/f3/2"),
    ],
)
def test_every_command_reads_a_hugging_face_cache(blobs, tmp_path, monkeypatch):
    path = str(cached(tmp_path, *blobs))
    assert_works(path, tmp_path)
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", WEIGHT)
    for command in (
        ["calibrate", path, "--data", "data.npy", "-o", "out.calib"],
        ["eval", path, "out/int8.onnx", "--data", "data.npy", "--layers"],
        ["run", path, "--data", "data.npy", "-o", "out.npz"],
        ["inspect", path],
    ):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "blob", ["../token", "../f3/2", "../blobs/key/2", "../../blobs/f3/2", "../models--c/blobs/2"]
)
def test_a_link_that_leaves_the_caches_blobs_is_refused(blob, tmp_path):
    with pytest.raises(qtool.QtoolError, match="outside its own folder"):
        load_model(cached(tmp_path, "../blobs/0a/1", blob))


def nested(depth):
    body = "y0 = Relu (x)"
    for level in range(depth):
        inner, other = f"t () => (y{level}) {{ {body} }}", "e () => (z) { z = Relu (x) }"
        body = f"y{level + 1} = If (c) <then_branch = {inner}, else_branch = {other}>"
    return parsed(f"s = Size (x) c = Cast <to = 9> (s) {body} y = Relu (y{depth})")


def chain_of_functions(length, calls, last="Relu"):
    functions = ""
    for index in range(length):
        callee = f"local.F{index + 1}" if index + 1 < length else last
        body = " ".join(f"v{i + 1} = {callee} (v{i})" for i in range(calls))
        functions += '<domain: "local", opset_import: ["": 17, "local": 1]>'
        functions += f"F{index} (v0) => (v{calls}) {{ {body} }}\n"
    return parsed("y = local.F0 (x)", functions)


def filled(elements, more=0):
    sums = " ".join(f"c{i + 1} = Add (c{i}, c0)" for i in range(more))
    return parsed(
        f"n = Constant <value = int64[1] {{{elements}}}> () c0 = ConstantOfShape (n) {sums} "
        f"t = ReduceSum (c{more}) y = Add (x, t)"
    )


def looping(turns, condition="Identity (go)"):
    return parsed(
        f"n = Constant <value = int64 {{{turns}}}> () c = Constant <value = bool {{1}}> () "
        "y = Loop (n, c, x) <body = b (int64 i, bool go, float[?,?] h) => "
        f"(bool on, float[?,?] r) {{ on = {condition} r = Relu (h) }}>"
    )


def huge_weight():
    model = parsed("y = MatMul (x, w)")
    model.graph.initializer.add(name="w", dims=[1 << 20, 1 << 20], data_type=1)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (huge_weight(), "limit of 4,294,967,296 elements"),
        (filled(1 << 40), "limit of 4,294,967,296 elements"),
        (filled(1 << 20, more=8), "constant nodes make over"),
        (nested(limits.MAX_SUBGRAPH_DEPTH + 1), "more than 16 deep"),
        (chain_of_functions(40, calls=2), "over 1,048,576 nodes"),
        (chain_of_functions(2, calls=1, last="local.F0"), "calls itself"),
        (looping(1 << 40), "cannot stop"),
    ],
    ids=["stored", "computed", "folding", "nesting", "inlining", "recursion", "turns"],
)
def test_a_model_past_a_limit_is_refused(model, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_FOLDING_BYTES", 1 << 24)
    path = written(model, tmp_path / "model.onnx")
    with pytest.raises(qtool.QtoolError, match=message):
        qtool.calibrate(path, WEIGHT[:1])
    with pytest.raises(qtool.QtoolError, match=message):
        qtool.Session(path).run({"x": WEIGHT})


@pytest.mark.parametrize(
    "model",
    [
        nested(limits.MAX_SUBGRAPH_DEPTH),
        chain_of_functions(4, calls=2),
        filled(1 << 21),
        looping(1 << 62, "Not (go)"),
    ],
)
def test_a_model_within_the_limits_runs(model, tmp_path):
    path = written(model, tmp_path / "model.onnx")
    assert qtool.calibrate(path, WEIGHT[:1]).samples == 1
    assert qtool.Session(path).run({"x": WEIGHT})["y"].shape == WEIGHT.shape
