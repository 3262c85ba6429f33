import numpy as np
import pytest

from qtool.evaluation.portability import portability
from qtool.graph.load import load_model
from qtool.report.tables import left_in_float
from tests.engine.models import parse
from tests.quantization.kinds import KINDS, SAME, N, between_convs, images, rows
from tests.quantization.kit import kernel, matrix, normal, planned, quantized


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("residual_block", {"QLinearConv": 3, "QLinearAdd": 1}),
        (
            "squeeze_and_excite",
            {"QLinearGlobalAveragePool": 1, "QLinearSigmoid": 1, "QLinearMul": 1},
        ),
        (
            "silu_split_concat_resize",
            {"QLinearMul": 1, "QLinearConcat": 1, "Resize": 1, "Split": 1},
        ),
        ("batch_norm_and_pad", {"QLinearConv": 2, "Pad": 0, "BatchNormalization": 0}),
    ],
)
def test_a_chain_makes_no_trip_to_float(tmp_path, name, fused):
    ops = planned(tmp_path, *KINDS[name]()).fused_ops
    assert {op: ops[op] for op in fused} == fused
    assert (ops["QuantizeLinear"], ops["DequantizeLinear"]) == (1, 1)


def test_reshaping_carries_the_quantized_type(tmp_path):
    body = f"a = Conv{SAME}(x, W) t = Transpose<perm=[0,2,3,1]>(a) f = Flatten(t) y = Gemm(f, U)"
    ops = planned(tmp_path, *images(body, "N,16", U=matrix(288, 16)), rescale=False).fused_ops
    assert (ops["QuantizeLinear"], ops["DequantizeLinear"], ops["QGemm"]) == (1, 0, 1)


def test_a_spelled_out_hard_swish_stays_in_the_chain(tmp_path):
    ops = planned(tmp_path, *KINDS["spelled_out_hard_swish"]()).fused_ops
    assert (ops["QLinearMul"], ops["Div"], ops["Clip"]) == (1, 0, 0)


def test_unlike_tensors_are_joined_in_float_and_evened_out(tmp_path):
    middle = f"q = Conv{SAME}(x, U) z = Concat<axis=1>(a, q)"
    second = kernel(8, 16, 3, 3) * np.repeat([1, 500], 8).reshape(16, 1, 1)
    result = planned(tmp_path, *between_convs(middle, U=kernel(8, 8, 3, 3, seed=3) / 500, V=second))
    assert result.fused_ops["QLinearConcat"] == 0
    assert result.sqnr_db() > 30


def test_a_rare_large_result_is_not_clipped(tmp_path):
    model, data = images("y = Conv(x, W)", W=kernel(8, 8, 1, 1))
    data = {"x": normal(400, 8, 6, 6)}
    data["x"][0, :, 0, 0] *= 12
    ((expected, stock, _),) = planned(tmp_path, model, data, method="minmax").outputs()
    assert np.abs(stock).max() == pytest.approx(np.abs(expected).max(), rel=0.02)


@pytest.mark.parametrize(
    ("options", "treatment"),
    [({}, "dynamic"), ({"effort": "high"}, "dynamic"), ({"activations": "static"}, "weight_only")],
)
def test_an_unvisited_branch_gets_no_static_range(tmp_path, options, treatment):
    model, data = KINDS["both_branches_of_an_if"]()
    result = quantized(tmp_path, model, data | {"flag": np.ones(N, bool)}, **options)
    treatments = {layer.reason: layer.treatment for layer in result.layers.values()}
    assert treatments["calibration did not see its input"] == treatment
    assert result.sqnr_db(data | {"flag": np.zeros(N, bool)}) > 30


def test_an_infinite_input_gives_no_scale(tmp_path):
    model, data = rows(
        "a = MatMul(x, W) z = Div(a, zero) m = MatMul(z, V) n = IsNaN(m) y = Where(n, a, a)",
        zero=0.0,
    )
    result = planned(tmp_path, model, data)
    assert result.treatments[1] == "weight_only"
    assert all(np.isfinite(value).all() for value in result.constants.values())


def test_an_operator_of_another_domain_is_kept(tmp_path):
    result = planned(tmp_path, *rows("a = MatMul(x, W) g = com.microsoft.Gelu(a) y = MatMul(g, V)"))
    assert result.ops["Gelu"] == 1
    assert result.sqnr_db() > 30


def test_a_tied_table_is_stored_once(tmp_path):
    constants = planned(tmp_path, *KINDS["tied_embedding"]()).constants.values()
    assert [value.dtype for value in constants if value.size == 90 * 32] == [np.int8]


def test_a_shared_weight_is_stored_once(tmp_path):
    constants = planned(tmp_path, *KINDS["shared_weights_with_unlike_inputs"]()).constants
    assert [value.dtype for value in constants.values() if value.size == 32 * 32] == [np.int8]


def test_the_report_gives_float_attention_its_share_of_the_work(tmp_path):
    report = quantized(tmp_path, *KINDS["attention_under_infinite_masks"]()).report
    (row,) = left_in_float(report).rows
    attention, projections = 2 * 6 * 6 * 32, 2 * 6 * 32 * 32
    share = 100 * attention / (attention + projections)
    assert float(row[-1].rstrip("%")) == pytest.approx(share, abs=0.1)


@pytest.mark.parametrize("opset", [17, 18])
def test_a_smoothed_layer_after_pooled_tokens_has_a_form_that_openvino_reads(tmp_path, opset):
    pool = "<axes=[1], keepdims=0>(x)" if opset < 18 else "<keepdims=0>(x, Axes)"
    text = f"(float[N,6,32] x) => (float[N,32] y) {{ p = ReduceMean{pool} y = MatMul(p, W) }}"
    sizes = np.geomspace(0.1, 10, 32, dtype=np.float32)
    model = parse(text, opset, W=matrix(32, 32) / sizes[:, None], Axes=[1])
    result = planned(tmp_path, model, {"x": normal(N, 6, 32) * sizes}, activations="static")
    assert (result.ops["Mul"], result.ops["Squeeze"]) == (1, 1)
    assert all(finding.is_safe for finding in portability(load_model(result.path)))
    assert result.sqnr_db() > 30
