"""Models of other float types compute in float32, and keep their interface."""

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx import helper, numpy_helper

import qtool
from qtool.runtime import OrtSession
from tests.engine.models import oracle, parse, sqnr_db
from tests.graph.test_normalise import normalised
from tests.quantization.kit import kernel, matrix, normal, quantized


def typed(text, dtype, opset=17, **constants):
    model = parse(text, opset)
    arrays = {name: np.asarray(x).astype(dtype) for name, x in constants.items()}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


def test_float64_inputs_are_centred_before_they_lose_digits(tmp_path):
    text = """(double[N,32] x) => (double[N,32] y) {
        c = Sub(x, mean) h = MatMul(c, W) r = Max(h, least) y = MatMul(r, W) }"""
    model = typed(text, np.float64, W=matrix(32, 32), mean=np.full(32, 1e9), least=-1e300)
    result = quantized(tmp_path, model, {"x": normal(24, 32).astype(float) + 1e9})
    assert "float" not in result.treatments
    assert result.sqnr_db() > 30


def test_a_little_float64_in_a_float32_model_stays(tmp_path):
    text = """(float[N,32] x) => (float[N,32] y) {
        d = Cast<to=11>(x) s = Sin(d) m = Mul(s, D) f = Cast<to=1>(m) y = MatMul(f, W) }"""
    model = parse(text, W=matrix(32, 32))
    model.graph.initializer.append(numpy_helper.from_array(np.ones((1, 32)), "D"))
    assert normalised(tmp_path, model)[1].graph.initializers["D"].dtype.numpy() == np.float64


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("bfloat16", bfloat16)])
def test_a_model_that_onnx_runtime_cannot_run_is_its_own_reference(tmp_path, name, dtype):
    text = """(float[N,8,6,6] x) => (float[N,8,2,2] y) {
        V = Neg(W) a = Conv(x, W) r = Relu(a) y = Conv(r, V) }"""
    weight, data = kernel(8, 8, 3, 3), {"x": normal(24, 8, 6, 6)}
    model = typed(text.replace("float", name), dtype, 22, W=weight)
    result = quantized(tmp_path, model, data)
    assert result.treatments == ["static", "static"]
    assert result.report.outputs["y"].sqnr_db > 25
    assert "cannot run" in " ".join(result.report.warnings)
    graph = result.model.graph
    assert (graph.input, graph.output) == (model.graph.input, model.graph.output)
    expected = oracle(parse(text, W=weight), data)["y"]
    feeds = {"x": data["x"].astype(np.float64 if name == "double" else np.float32)}
    for session in (qtool.Session(result.path), OrtSession(result.path)):
        assert sqnr_db(expected, session.run(feeds)["y"]) > 25


def test_float32_weights_that_are_cast_to_bfloat16_are_quantized(tmp_path):
    text = """(float[N,32] x) => (float[N,32] y) {
        a = Cast<to=16>(x) V = Cast<to=16>(W) h = MatMul(a, V) y = Cast<to=1>(h) }"""
    result = quantized(tmp_path, parse(text, W=matrix(32, 32)), {"x": normal(24, 32)})
    assert "float" not in result.treatments
    assert result.report.outputs["y"].sqnr_db > 35


def test_a_custom_operator_keeps_its_float16(tmp_path):
    text = """(float16[N,32] x) => (float16[N,32] y) <float16[N,32] c> {
        h = MatMul(x, W) c = mine.Op(h, W) y = MatMul(c, W) }"""
    model = typed(text, np.float16, W=matrix(32, 32))
    model.opset_import.append(helper.make_opsetid("mine", 1))
    for node in normalised(tmp_path, model)[1].graph:
        if node.op_type != "Cast":
            wanted = onnx.TensorProto.FLOAT16 if node.domain else onnx.TensorProto.FLOAT
            assert {value.dtype for value in (*node.inputs, *node.outputs)} == {wanted}
