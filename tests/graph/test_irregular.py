"""A file that ONNX Runtime loads is read as it reads it, and is never called corrupt."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import qtool
from qtool.graph.load import load_model
from tests.engine.models import floats, parse

X = floats(8, 16)


def model_of(body="y = Gemm (x, w, b)", opset=17, **more):
    text = f"(float[N,16] x) => (float[N,16] y) {{ {body} }}"
    return parse(text, opset, w=floats(16, 16), b=floats(16), **more)


def saved(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString().replace(b"@@", b"\xff\xfe"))
    return folder / "model.onnx"


def sparse(name, indices, shape):
    values = numpy_helper.from_array(floats(len(indices)), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


def sparse_weight(model):
    del model.graph.initializer[0]
    model.graph.sparse_initializer.append(sparse("w", [[0, 1], [3, 2], [9, 9]], [16, 16]))


def sparse_constant(model):
    del model.graph.initializer[1]
    value = sparse("b", [1, 7], [16])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["b"], sparse_value=value))


def names_in_another_encoding(model):
    node = model.graph.node[0]
    node.name = node.input[1] = model.graph.initializer[0].name = "@@"
    model.metadata_props.add(key="author", value="@@")


def weight_given_twice(model):
    model.graph.initializer.append(model.graph.initializer[0])


def unused_operator_set(model):
    model.opset_import.add(domain="other", version=0)


def withdrawn_operator(model):
    body = """h = Gemm (x, w, b)  r = Reshape (h, deep)
        g = GroupNormalization <num_groups = 4> (r, ones, ones)  y = Reshape (g, flat)"""
    model.CopyFrom(model_of(body, 18, deep=[-1, 4, 4], flat=[-1, 16], ones=np.ones(4)))


@pytest.mark.parametrize(
    "change",
    [
        sparse_weight,
        sparse_constant,
        names_in_another_encoding,
        weight_given_twice,
        unused_operator_set,
        withdrawn_operator,
    ],
)
def test_an_irregular_model_runs_and_is_quantized(change, tmp_path):
    change(model := model_of())
    path = saved(model, tmp_path)
    (expected,) = ort.InferenceSession(path).run(None, {"x": X})
    np.testing.assert_allclose(qtool.Session(path).run({"x": X})["y"], expected, atol=1e-4)
    assert qtool.quantize(path, tmp_path / "out.onnx", data=X).outputs["y"].sqnr_db > 20


def test_an_output_of_maps_keeps_its_type(tmp_path):
    model = model_of()
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.node.append(
        helper.make_node("ZipMap", ["y"], ["z"], domain="ai.onnx.ml", classlabels_int64s=range(16))
    )
    scores = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    model.graph.output.add(name="z", type=helper.make_sequence_type_proto(scores))
    qtool.quantize(saved(model, tmp_path), tmp_path / "out.onnx", data=X)
    assert onnx.load(tmp_path / "out.onnx").graph.output[1] == model.graph.output[1]
    outputs = qtool.Session(tmp_path / "out.onnx").run({"x": X})
    assert outputs["z"][2][5] == outputs["y"][2, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.graph.initializer.add(name="u", dims=[3], data_type=1), "cannot read"),
        (lambda m: m.graph.initializer.add(name="u", dims=[0] * 33, data_type=1), "limit of 32"),
        (lambda m: m.graph.initializer.add(name="w", dims=[0], data_type=1), "named 'w'"),
        (lambda m: m.graph.ClearField("output"), "no outputs"),
    ],
)
def test_a_refusal_gives_the_reason_and_no_verdict(change, message, tmp_path):
    change(model := model_of())
    with pytest.raises(qtool.QtoolError, match=message) as refusal:
        load_model(saved(model, tmp_path))
    assert "valid" not in str(refusal.value)


@pytest.mark.parametrize("check", ["check_proto", "check_wiring", "check_loops"])
@pytest.mark.parametrize("bug", [AttributeError, ValueError])
def test_a_bug_in_a_check_is_not_blamed_on_the_file(check, bug, tmp_path, monkeypatch):
    def broken(*arguments):
        raise bug

    monkeypatch.setattr(f"qtool.graph.load.{check}", broken)
    with pytest.raises(bug):
        load_model(saved(model_of(), tmp_path))
