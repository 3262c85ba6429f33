import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from qtool.cli import main
from tests.engine.models import SAMPLE_MODELS, floats, parse, scales, weights

CONV = "k = DequantizeLinear <axis = 0> (filters, ws, wz)  c = Conv (d, k)"
MATRIX = "k = DequantizeLinear <axis = 1> (w, ws, wz)  rows = Flatten (x)"
ROWS = f"{MATRIX}  rq = QuantizeLinear (rows, s, z)  r = DequantizeLinear (rq, s, z)"
SIGNED = "e = QuantizeLinear (m, s, zi)  y = DequantizeLinear (e, s, zi)"


def inspect(*arguments):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def quantized(tmp_path, body, filters=None):
    model = parse(
        f"""(float[n,{8 if filters is None else filters.shape[1]},1,1] x) => (float[] y) {{
            q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)  {body} }}""",
        s=0.03,
        z=np.uint8(121),
        zi=np.int8(3),
        w=weights(8, 4),
        filters=weights(4, 8, 1, 1) if filters is None else filters,
        ws=scales(4),
        wz=np.zeros(4, np.int8),
        bias=floats(4),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    if SIGNED in body:  # as an output, it cannot be turned into uint8
        model.graph.output.add(name="e")
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_float_model():
    path = SAMPLE_MODELS / "cnn" / "model.onnx"
    printed = inspect(path)
    assert "image: float32[batch, 1, 28, 28]" in printed
    assert "grey images, channels first" in printed
    found = json.loads(inspect(path, "--json"))
    layers = found["operators"]["Conv"] + found["operators"]["Gemm"]
    assert f"would quantize {layers} of {layers} layers" in printed
    assert found["planned"][0]["name"] in inspect(path, "--all-layers")


@pytest.mark.parametrize(
    ("body", "reason", "in_qtool"),
    [
        (f"{CONV}  e = QuantizeLinear (c, s, z)  y = DequantizeLinear (e, s, z)", "", True),
        (f"{CONV}  y = Neg (c)", "result is not quantized", True),
        (f"{CONV}  r = Relu (c)  e = QuantizeLinear (r, s, z) "
         "y = DequantizeLinear (e, s, z)", "Relu", True),
        (f"{ROWS}  y = MatMul (r, k)", "", True),
        (f"{ROWS}  m = MatMul (r, k)  {SIGNED}", "different 8-bit types", True),
        (f"{MATRIX}  r = Flatten (d)  y = MatMul (r, k)", "after the Flatten", True),
        (f"{ROWS}  y = Gemm (r, k, bias)", "bias is float", True),
        (f"{ROWS}  m = MatMul (r, k)  y = Add (m, bias)", "float Gemm", True),
        (f"{MATRIX}  y = MatMul (rows, k)", "only its weights", False),
    ],
)  # fmt: skip
def test_why_a_layer_is_float_in_onnx_runtime(tmp_path, body, reason, in_qtool):
    (layer,) = json.loads(inspect(quantized(tmp_path, body), "--json"))["layers"]
    assert layer["int8_in_onnxruntime"] == (not reason)
    assert reason in layer["reason"]
    assert layer["int8_in_qtool"] == in_qtool


@pytest.mark.parametrize(("second", "risky"), [(28, False), (29, True)])
def test_saturation_is_found_from_the_weights(tmp_path, second, risky):
    filters = np.zeros((4, 8, 1, 1), np.int8)
    filters[1, 2:4, 0, 0] = 100, second
    filters[2, 1:3, 0, 0] = 127  # neighbours, but not one pair
    path = quantized(tmp_path, f"{CONV}  y = Neg (c)", filters)
    assert ("1 layer can saturate" if risky else "No layer can saturate") in inspect(path)
    assert f"{int(risky)} of 4" in inspect(path, "--all-layers")


@pytest.mark.parametrize(("size", "needs_feeds"), [("3", True), ("n", False)])
def test_inputs_without_a_shared_batch_axis_are_sent_to_feeds(tmp_path, size, needs_feeds):
    text = f"(float[n,8] x, float[{size}] gains) => (float[] y) {{ y = MatMul (x, w) }}"
    onnx.save(parse(text, w=floats(8, 4)), tmp_path / "model.onnx")
    shown = inspect(tmp_path / "model.onnx")
    assert ("--feeds" in shown) == needs_feeds != ("samples on axis 0" in shown)


QLINEAR_CONV = "e = QLinearConv (q, s, z, filters, {}, s, z)  y = DequantizeLinear (e, s, z)"


@pytest.mark.parametrize(
    ("body", "inputs", "topic", "words"),
    [
        (f"{CONV}  y = Neg (c)", 8, None, ""),
        (QLINEAR_CONV.format("s, zi"), 8, None, ""),
        (QLINEAR_CONV.format("ws, wz"), 4, "openvino", "wrong results with no error"),
        (QLINEAR_CONV.format("ws, wz"), 8, "openvino", "cannot load"),
        ("f = Flatten (q)  e = QLinearMatMul (f, s, z, w, ws, wz, s, z) "
         "y = DequantizeLinear (e, s, z)", 8, "openvino", "cannot load"),
        ("m = ReduceMean <axes = [1, 2], keepdims = 0> (x)  u = Mul (m, ws) "
         "e = QuantizeLinear (u, s, z)  y = DequantizeLinear (e, s, z)",
         8, "openvino", "misapplies"),
        ("e, t, o = DynamicQuantizeLinear (x)  y = DequantizeLinear (e, t, o)",
         8, "batch", "depends on its batch"),
    ],
)  # fmt: skip
def test_it_says_where_a_file_is_right(tmp_path, body, inputs, topic, words):
    path = quantized(tmp_path, body, np.ones((4, inputs, 1, 1), np.int8))
    findings = json.loads(inspect(path, "--json"))["portability"]
    unsafe = {found["topic"]: found["text"] for found in findings if not found["is_safe"]}
    assert unsafe.keys() - {"saturation"} == {topic} - {None}
    assert words in unsafe.get(topic, "")
    assert words in " ".join(inspect(path).split())
