"""Valid models with unusual inputs and outputs go through every command."""

import numpy as np
import onnx
import pytest

import qtool
from qtool.api.run import run_on_data
from tests.engine.models import compare, oracle, parse
from tests.graph.test_spellings import classifier
from tests.quantization.kinds import between_convs, tokens
from tests.quantization.kit import kernel, matrix, normal, quantized


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_by_computed_sizes(tmp_path, mode):
    middle = f"""s = Shape(a) n = Slice(s, zero, two) t = Concat<axis=0>(n, size)
        z = Resize<mode="{mode}">(a, "", "", t)"""
    model, data = between_convs(middle, "N,8,9,9", zero=[0], two=[2], size=[9, 9])
    result = quantized(tmp_path, model, data)
    assert result.sqnr_db() > 30
    assert all(layer.local_sqnr_db for layer in result.layers.values())


@pytest.mark.parametrize(
    "node",
    [
        'Resize<mode="cubic">(b, "", uneven)',
        'Resize<mode="linear", antialias=1, coordinate_transformation_mode="tf_crop_and_resize">'
        "(b, region, uneven)",
        'Resize<mode="linear", axes=[2,3]>(b, "", two)',
        'Resize<mode="nearest", axes=[2,3]>(b, "", two)',
        'Pad<mode="reflect">(b, pads, "", axes)',
    ],
)
def test_what_follows_an_integer_conv_is_right_in_onnx_runtime(tmp_path, node):
    constants = {
        "U": kernel(8, 8, 1, 1),
        "uneven": [1.0, 1.0, 0.5, 1.5],
        "two": [1.5, 1.5],
        "region": [0.0, 0.0, 0.1, 0.1, 1.0, 1.0, 1.2, 1.2],
        "pads": [1, 2, 0, 1],
        "axes": [2, 3],
    }
    model, data = between_convs(
        f"r = Relu(a) b = Conv(r, U) z = {node}", "N,8,H,W", 19, **constants
    )
    assert quantized(tmp_path, model, data).sqnr_db() > 30


def test_attention_on_three_axes_can_be_analysed_by_layer(tmp_path):
    body = """q = MatMul(x, W) a = Attention<q_num_heads=4, kv_num_heads=4, softcap=9.0>(q, q, q)
        y = MatMul(a, V)"""
    model, data = tokens(body, 23)
    compare(model, data)
    result = quantized(tmp_path, model, data)
    onnx.save(model, tmp_path / "float.onnx")
    report = qtool.evaluate(tmp_path / "float.onnx", result.path, data=data, layers=True)
    assert len(report.layers) == 2


def test_an_output_that_is_empty_for_the_first_sample(tmp_path):
    text = """(float[1,32] x) => (float[1,K] y) {
        h = MatMul(x, W) big = Greater(h, one) at = Reshape(big, flat)
        y = Compress<axis=1>(h, at) }"""
    x = normal(24, 32)
    x[0] = 0
    assert quantized(tmp_path, parse(text, W=matrix(32, 32), one=1.0, flat=[-1]), {"x": x}).report


def test_run_saves_a_map_as_a_column_for_each_class(tmp_path):
    model, data = classifier(17, ["b", "c", "a"], "SOFTMAX"), {"x": normal(11, 64)}
    onnx.save(model, tmp_path / "model.onnx")
    run_on_data(tmp_path / "model.onnx", data, tmp_path / "y.npz")
    expected = [[row[label] for label in "abc"] for row in oracle(model, data)["y"]]
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], expected, atol=1e-6)


def test_float64_scores_before_zipmap_as_scikit_learn_exports_them(tmp_path):
    model = classifier(17, [0, 1, 2], "NONE")
    product = parse("(double[N,64] x) => (double[N,3] scores) { scores = MatMul(x, W) }").graph
    model.graph.input[0].CopyFrom(product.input[0])
    model.graph.node[0].CopyFrom(product.node[0])
    model.graph.initializer.append(onnx.numpy_helper.from_array(matrix(64, 3).astype(float), "W"))
    del model.graph.output[0]
    model.graph.output[
        0
    ].type.sequence_type.elem_type.map_type.value_type.tensor_type.elem_type = 11
    assert quantized(tmp_path, model, {"x": normal(24, 64)}).report.outputs["y"].sqnr_db > 30
