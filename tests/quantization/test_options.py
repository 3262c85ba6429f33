import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qtool
from qtool import QtoolError
from tests.engine.models import oracle, parse, sqnr_db
from tests.quantization.kinds import KINDS, N, rows
from tests.quantization.kit import kernel, quantized


def named_mlp():
    model, data = rows("a = MatMul(x, W) r = Relu(a) y = MatMul(r, V)")
    for node, name in zip(model.graph.node, ("encoder/fc[0]", "act", "head/fc"), strict=True):
        node.name = name
    return model, data


@pytest.mark.parametrize(
    ("options", "floats"),
    [
        ({"exclude": "head/*"}, ["head/fc"]),
        ({"exclude": ["encoder/fc[0]"]}, ["encoder/fc[0]"]),
        ({"include": "head/fc"}, ["encoder/fc[0]"]),
        ({"include": "MatMul", "exclude": "head/fc"}, ["head/fc"]),
    ],
)
def test_patterns_choose_the_float_layers(tmp_path, options, floats):
    result = quantized(tmp_path, *named_mlp(), **options)
    assert [name for name, layer in result.layers.items() if layer.treatment == "float"] == floats
    kept = result.constants["V" if floats == ["head/fc"] else "W"]
    assert any(
        np.array_equal(kept, onnx.numpy_helper.to_array(t)) for t in result.source.graph.initializer
    )


def test_a_pattern_that_matches_nothing_suggests_names(tmp_path):
    with pytest.raises(QtoolError, match="Did you mean 'head/fc'"):
        quantized(tmp_path, *named_mlp(), exclude="head/fx")


def test_an_excluded_operator_leaves_the_chain(tmp_path):
    ops = quantized(tmp_path, *KINDS["squeeze_and_excite"](), exclude="Sigmoid").fused_ops
    assert (ops["QLinearSigmoid"], ops["Sigmoid"], ops["QLinearConv"]) == (0, 1, 3)


@pytest.mark.parametrize("options", [{}, {"format": "qoperator"}, {"activations": "dynamic"}])
def test_layers_keep_their_names_and_the_model_its_metadata(tmp_path, options):
    model, data = named_mlp()
    model.doc_string, model.producer_name = "about", "exporter"
    onnx.helper.set_model_props(model, {"classes": "a,b"})
    written = quantized(tmp_path, model, data, **options).model
    ops = {node.name: node.op_type for node in written.graph.node}
    assert {ops["encoder/fc[0]"], ops["head/fc"]} <= {"Gemm", "MatMulInteger"}
    assert (written.doc_string, written.producer_name) == ("about", "exporter")
    assert {p.key: p.value for p in written.metadata_props}["classes"] == "a,b"


def test_granularity(tmp_path):
    for per_channel, shape in ((True, (32,)), (False, ())):
        result = quantized(tmp_path, *named_mlp(), per_channel=per_channel)
        assert result.constants["head/fc_weight_scale"].shape == shape


def test_vnni_uses_the_whole_weight_range(tmp_path):
    codes = quantized(tmp_path, *named_mlp(), target="vnni").constants
    (weights,) = (
        value for name, value in codes.items() if name.startswith("head") and value.ndim == 2
    )
    assert (np.abs(weights).max(0) == 127).all()


@pytest.mark.parametrize("name", ["residual_block", "grouped_conv_transpose", "tied_embedding"])
def test_tensorrt_gets_symmetric_int8_and_float_biases(tmp_path, name):
    result = quantized(tmp_path, *KINDS[name](), target="tensorrt")
    constants = result.constants
    quantizers = [n for n in result.model.graph.node if "uantizeLinear" in n.op_type]
    assert {node.op_type for node in quantizers} == {"QuantizeLinear", "DequantizeLinear"}
    for node in quantizers:
        zero_point = constants[node.input[2]]
        assert zero_point.dtype == np.int8
        assert not zero_point.any()
    assert not any(value.dtype == np.int32 for value in constants.values())
    assert (
        sqnr_db(oracle(result.source, result.data)["y"], oracle(result.model, result.data)["y"])
        > 28
    )


def test_tensorrt_refuses_integer_operators(tmp_path):
    with pytest.raises(QtoolError, match="lacks the operators"):
        quantized(tmp_path, *named_mlp(), target="tensorrt", format="qoperator")


def test_without_data_the_model_is_unmeasured_and_the_next_command_is_given(tmp_path):
    for name, treatment in (("residual_block", "weight_only"), ("wide_softmax", "dynamic")):
        result = quantized(tmp_path, *KINDS[name](), data=None)
        assert set(result.treatments) == {treatment}
        assert result.report.data.measured_on == "unmeasured"
        assert "--data" in result.report.next_steps[0]
        assert result.sqnr_db() > 30


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("name", ["residual_block", "every_gemm_attribute"])
def test_a_quantized_interface(tmp_path, name, dtype):
    result = quantized(tmp_path, *KINDS[name](), input_type=dtype, output_type=dtype)
    interface = json.loads({p.key: p.value for p in result.model.metadata_props}["qtool.interface"])
    assert interface == result.report.quantization.interface.model_dump()
    assert not {"Conv", "Gemm"} & set(result.fused_ops)
    source, sink, limits = interface["inputs"]["x"], interface["outputs"]["y"], np.iinfo(dtype)
    steps = np.rint(result.data["x"] / source["scale"]) + source["zero_point"]
    feeds = {"x": steps.clip(limits.min, limits.max).astype(dtype)}
    for codes in (
        ort.InferenceSession(result.path).run(None, feeds)[0],
        qtool.Session(result.path).run(feeds)["y"],
    ):
        assert codes.dtype == dtype
        real = (codes.astype(np.float32) - sink["zero_point"]) * sink["scale"]
        assert sqnr_db(oracle(result.source, result.data)["y"], real) > 28


@pytest.mark.parametrize("file_format", ["qdq", "qoperator"])
@pytest.mark.parametrize("mean", [[127.5] * 3, [123.7, 116.3, 103.5]])
def test_a_uint8_input_is_never_rounded_again(tmp_path, mean, file_format):
    text = """(uint8[N,6,6,3] x) => (float[N,8,6,6] y) { f = Cast<to=1>(x) c = Sub(f, mean)
        t = Transpose<perm=[0,3,1,2]>(c) s = Div(t, std) y = Conv<pads=[1,1,1,1]>(s, W) }"""
    model = parse(
        text, mean=mean, std=np.reshape([58.0, 40.0, 70.0], (3, 1, 1)), W=kernel(8, 3, 3, 3)
    )
    data = {"x": np.random.default_rng(0).integers(0, 256, (N, 6, 6, 3), np.uint8)}
    result = quantized(tmp_path, model, data, format=file_format)
    assert result.ops["Cast"] == 0
    assert result.ops["QuantizeLinear"] == (file_format == "qdq")  # the result's
    assert result.sqnr_db() > 35
