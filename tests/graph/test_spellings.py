"""Other spellings of a layer become Conv, Gemm or MatMul, and compute the same."""

import numpy as np
import onnx
import pytest
from onnx import helper

from qtool.graph.layers import find_layers, find_other_weights
from qtool.graph.save import open_in_ort
from tests.engine.models import oracle, parse, sqnr_db
from tests.graph.test_normalise import normalised
from tests.quantization.kit import kernel, matrix, normal, quantized

SIZES = dict(zip("abcdehk", (2, 3, 4, 5, 6, 7, 8), strict=True))


def model_of(body, x, opset=17, **constants):
    sizes = ",".join("?" * x.ndim)
    model = parse(f"(float[{sizes}] x) => (float[] y) {{ {body} }}", opset, **constants)
    model.graph.node[-1].name = "mine"
    return model


def rewritten(tmp_path, model, x, expected=None):
    result = normalised(tmp_path, model)[1]
    expected = oracle(model, {"x": x})["y"] if expected is None else expected
    actual = open_in_ort(result).run({"x": x})["y"]
    assert actual.shape == expected.shape
    assert sqnr_db(expected, actual) > 95
    return result


def the_layer(model, was):
    (layer,) = find_layers(model)
    assert (layer.name, layer.node.meta.get("original_op_type", layer.node.op_type)) == (
        "mine",
        was,
    )
    return layer


def einsum(equation, weight_first=False, hidden="ab"):
    terms = equation.replace(" ", "").partition("->")[0].replace("...", hidden).split(",")
    x, weight = (normal(*map(SIZES.get, term)) for term in terms[:: -1 if weight_first else 1])
    operands = "W, x" if weight_first else "x, W"
    return model_of(f'y = Einsum<equation="{equation}">({operands})', x, W=weight), x


@pytest.mark.parametrize(
    ("equation", "weight_first"),
    [
        ("abc,cde->abde", False),
        ("abcd,cde->abe", False),
        ("abc, edc -> adbe", False),
        ("ac,dc->ad", False),
        ("c,cd->d", False),
        ("...c,cd->...d", False),
        ("...c,dc", False),
        ("a...c,cd->...da", False),
        ("abhd,hde->abhe", False),
        ("ahbd,hed->ahbe", False),
        ("hd,hde->eh", False),
        ("...hc,...cd->...hd", False),
        ("dc,acbe->adbe", True),
        ("hkd,abdk->abh", True),
    ],
)
def test_an_einsum_with_a_constant_becomes_a_layer(tmp_path, equation, weight_first):
    the_layer(rewritten(tmp_path, *einsum(equation, weight_first)), "Einsum")


@pytest.mark.parametrize("equation", ["acc,cd->ad", "abc,bc->abc", "abc,cd->ad", "ac,cde->ad"])
def test_an_einsum_that_is_no_matrix_product_stays(tmp_path, equation):
    assert [node.op_type for node in rewritten(tmp_path, *einsum(equation)).graph] == ["Einsum"]


def test_an_einsum_that_stretches_a_summed_axis_stays(tmp_path):
    model = model_of('y = Einsum<equation="ac,cd->ad">(x, W)', x := normal(3, 4), W=normal(1, 5))
    assert not find_layers(rewritten(tmp_path, model, x))


def test_an_einsum_needs_no_rank_for_axes_that_pass_through(tmp_path):
    body = 'r = Squeeze(x) y = Einsum<equation="...c,dc->...d">(r, W)'
    x = normal(2, 1, 3, 4)
    the_layer(rewritten(tmp_path, model_of(body, x, W=normal(5, 4)), x), "Einsum")


@pytest.mark.parametrize(
    ("body", "x", "weight"),
    [
        ("y = MatMul(x, W)", (2, 3, 8), (1, 8, 5)),
        ("y = MatMul(x, W)", (3, 8), (1, 1, 8, 5)),
        ("y = MatMul(x, W)", (8,), (1, 8, 5)),
        ("y = MatMul(W, x)", (2, 8, 3), (1, 5, 8)),
        ("y = MatMul(W, x)", (8, 3), (1, 5, 8)),
        ("V = Unsqueeze(W, first) y = MatMul(x, V)", (2, 3, 8), (8, 5)),
        ("V = Squeeze(W, first) y = MatMul(x, V)", (2, 3, 8), (1, 8, 5)),
    ],
)
def test_unit_axes_leave_a_plain_matrix(tmp_path, body, x, weight):
    x = normal(*x)
    result = rewritten(tmp_path, model_of(body, x, W=normal(*weight), first=[0]), x)
    assert the_layer(result, "MatMul").tensor.shape == (8, 5)


def test_unit_axes_leave_a_plain_table(tmp_path):
    body = "a = Abs(x) i = Cast<to=7>(a) y = Gather<axis=1>(W, i)"
    x = normal(2, 3)
    (table,) = find_other_weights(rewritten(tmp_path, model_of(body, x, W=normal(1, 9, 4)), x))
    assert table.tensor.shape == (9, 4)


@pytest.mark.parametrize(
    ("op_type", "rest", "x", "weight"),
    [
        ("FusedConv", '<activation="Relu", pads=[1,1,1,1]>(x, W, B)', (2, 4, 5, 5), (4, 4, 3, 3)),
        ("FusedConv", '<activation="Tanh">(x, W, "", x)', (2, 4, 5, 5), (4, 4, 1, 1)),
        *(
            ("FusedConv", f'<activation="{a}", activation_params={p}>(x, W)', (2, 4, 5), (4, 4, 3))
            for a, p in (("Clip", [0.0, 0.5]), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.1, 0.4]))
        ),
        ("FusedGemm", '<activation="Relu", transB=1, alpha=0.5>(x, W, B)', (3, 6), (4, 6)),
        ("FusedGemm", '<activation="LeakyRelu", activation_alpha=0.2>(x, W)', (3, 6), (6, 4)),
        (
            "FusedGemm",
            '<activation="ScaledTanh", activation_alpha=2.0, activation_beta=0.3>(x, W)',
            (3, 6),
            (6, 4),
        ),
        ("FusedMatMul", "<alpha=0.25, transB=1>(x, W)", (2, 3, 6), (4, 6)),
        ("FusedMatMul", "<alpha=0.25, transA=1>(W, x)", (2, 6, 3), (6, 4)),
        ("FusedMatMul", "<transA=1, transBatchA=1>(x, W)", (6, 2, 3), (2, 6, 4)),
        ("FusedMatMul", "<transBatchB=1>(x, W)", (2, 3, 6), (6, 2, 4)),
        ("TransposeMatMul", "<transA=1>(x, W)", (2, 6, 3), (6, 4)),
    ],
)
def test_a_fused_operator_is_taken_apart(tmp_path, op_type, rest, x, weight):
    x = normal(*x)
    model = model_of(f"y = com.microsoft.{op_type}{rest}", x, W=kernel(*weight), B=normal(4))
    result = rewritten(tmp_path, model, x)
    the_layer(result, op_type)
    assert not any(node.domain for node in result.graph)


@pytest.mark.parametrize(
    ("op_type", "plain", "x", "weight"),
    [
        ("GemmFastGelu", "m = MatMul(x, W) y = com.microsoft.FastGelu(m, B)", (2, 3, 6), (6, 4)),
        (
            "NhwcConv",
            """t = Transpose<perm=[0,3,1,2]>(x) V = Transpose<perm=[0,3,1,2]>(W)
            c = Conv(t, V, B) y = Transpose<perm=[0,2,3,1]>(c)""",
            (2, 5, 6, 7),
            (4, 3, 2, 7),
        ),
    ],
)
def test_an_operator_for_gpus_becomes_one_that_runs(tmp_path, op_type, plain, x, weight):
    x, constants = normal(*x), {"W": kernel(*weight), "B": normal(4)}
    expected = oracle(model_of(plain, x, **constants), {"x": x})["y"]
    model = model_of(f"y = com.microsoft.{op_type}(x, W, B)", x, **constants)
    the_layer(rewritten(tmp_path, model, x, expected), op_type)


def test_a_respelled_layer_is_quantized_and_excluded_by_its_old_operator(tmp_path):
    text = """(float[N,6,32] x) => (float[N,6,32] y) {
        h = Einsum<equation="abc,cde->abde">(x, H) r = Reshape(h, flat)
        y = com.microsoft.FusedMatMul<alpha=0.5>(r, W) }"""
    model = parse(text, H=matrix(32, 32).reshape(32, 4, 8), W=matrix(32, 32, 1), flat=[0, 0, 32])
    data = {"x": normal(24, 6, 32)}
    result = quantized(tmp_path, model, data)
    assert "float" not in result.treatments
    assert result.sqnr_db() > 35
    assert quantized(tmp_path, model, data, exclude=["Einsum"]).treatments.count("float") == 1


def classifier(opset, labels, transform):
    """As scikit-learn's exporter writes a LogisticRegression."""
    kind, key = ("strings", 8) if isinstance(labels[0], str) else ("ints", 7)
    weights = {"coefficients": matrix(64, 3).T.ravel().tolist(), "intercepts": [0.1, 0.2, 0.3]}
    ml = {"domain": "ai.onnx.ml"}
    linear = {f"classlabels_{kind}": labels, "post_transform": transform, **weights, **ml}
    zipped = {f"classlabels_{kind.replace('ints', 'int64s')}": labels, **ml}
    nodes = [
        helper.make_node("LinearClassifier", ["x"], ["label", "scores"], "mine", **linear),
        helper.make_node("ZipMap", ["scores"], ["y"], **zipped),
    ]
    row = helper.make_map_type_proto(key, helper.make_tensor_type_proto(1, []))
    outputs = [
        helper.make_tensor_value_info("label", key, [None]),
        helper.make_value_info("y", helper.make_sequence_type_proto(row)),
    ]
    graph = helper.make_graph(
        nodes, "g", [helper.make_tensor_value_info("x", 1, [None, 64])], outputs
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=8)


@pytest.mark.parametrize(
    ("opset", "labels", "transform"),
    [(9, [3, 5, 9], "SOFTMAX"), (17, ["b", "c", "a"], "LOGISTIC"), (11, [0, 1, 2], "NONE")],
)
def test_a_linear_classifier_becomes_a_gemm(tmp_path, opset, labels, transform):
    model, feeds = classifier(opset, labels, transform), {"x": normal(24, 64)}
    result = normalised(tmp_path, model)[1]
    the_layer(result, "LinearClassifier")
    expected, actual = oracle(model, feeds), open_in_ort(result).run(feeds)
    assert actual["label"].tolist() == expected["label"].tolist()
    assert actual["y"] == [pytest.approx(row, abs=1e-5) for row in expected["y"]]
    assert quantized(tmp_path, model, feeds).model.graph.output == model.graph.output


def test_a_linear_regressor_becomes_a_gemm(tmp_path):
    body = "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0,2.0,3.0,4.0,5.0,6.0], "
    model = model_of(f"{body} intercepts=[0.5,1.5], targets=2>(x)", x := normal(4, 3))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    assert np.array_equal(
        the_layer(rewritten(tmp_path, model, x), "LinearRegressor").bias(), [0.5, 1.5]
    )
