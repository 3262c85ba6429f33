"""Models that come with quantizers, from training or from another tool."""

import numpy as np
import pytest

from qtool import QtoolError
from qtool.quantization.pairs import can_saturate
from tests.quantization.kit import kernel, matrix, normal, quantized
from tests.quantization.test_other_weights import model_of, node

STEP = np.float32(0.02)


def pair(source, name, **attributes):
    parameters = [f"{name}_scale", f"{name}_zero"]
    return [
        node("QuantizeLinear", [source, *parameters], [f"{name}_codes"], **attributes),
        node("DequantizeLinear", [f"{name}_codes", *parameters], [name], **attributes),
    ]


def trained(largest_code):
    """Two Convs, with a BatchNorm between. The ranges clip, so the model relies on them."""
    constants = {"w": kernel(16, 16, 3, 3), "v": kernel(16, 16, 3, 3, seed=1)}
    for name in ("w", "v"):
        constants[f"{name}q_scale"] = np.abs(constants[name]).max((1, 2, 3)) / largest_code
        constants[f"{name}q_zero"] = np.zeros(16, np.int8)
    constants |= {
        "xq_scale": STEP,
        "xq_zero": np.int8(0),
        "rq_scale": STEP / 2,
        "rq_zero": np.int8(0),
    }
    constants |= {"gain": 1 + np.abs(normal(16)), "shift": normal(16)}
    nodes = [
        *pair("x", "xq"),
        *pair("w", "wq", axis=0),
        node("Conv", ["xq", "wq"], ["c"], "first", pads=[1] * 4),
        node("BatchNormalization", ["c", "gain", "shift", "shift", "gain"], ["b"]),
        node("Relu", ["b"], ["r"]),
        *pair("r", "rq"),
        *pair("v", "vq", axis=0),
        node("Conv", ["rq", "vq"], ["y"], "second", pads=[1] * 4),
    ]
    return *model_of(nodes, {"x": normal(32, 16, 6, 6)}, constants, [16, 6, 6]), constants


@pytest.mark.parametrize(
    ("largest_code", "options"),
    [(63, {}), (63, {"format": "qoperator"}), (127, {"target": "vnni"})],
)
def test_trained_scales_are_kept_and_the_layers_run_in_integers(tmp_path, largest_code, options):
    model, data, given = trained(largest_code)
    result = quantized(tmp_path, model, data, **options, allow_collapse=True)
    stored = result.constants
    np.testing.assert_allclose(stored["second_weight_scale"], given["vq_scale"], rtol=1e-6)
    for layer, name in (("first", "w"), ("second", "v")):
        codes = np.rint(given[name] / given[f"{name}q_scale"].reshape(-1, 1, 1, 1))
        np.testing.assert_array_equal(stored[f"{layer}_weight_codes"], codes)
    assert {STEP, STEP / 2} <= {x.item() for x in stored.values() if x.size == 1}
    assert result.fused_ops["QLinearConv"] == 2
    assert result.report.runtimes["qtool"].sqnr_db > 38


def test_trained_weights_that_could_saturate_are_rounded_again_for_any_cpu(tmp_path):
    result = quantized(tmp_path, *trained(127)[:2])
    assert not can_saturate(result.constants["second_weight_codes"].reshape(1, 16, 16, 9))
    assert result.report.lowest_sqnr_db > 32


def test_trained_ranges_hold_without_data(tmp_path):
    model, data, _ = trained(63)
    assert quantized(tmp_path, model, data, data=None, eval_data=data).report.lowest_sqnr_db > 45


def partly_quantized(is_second_float):
    codes = np.rint(matrix(64, 64) * 100).astype(np.int8)
    constants = {"codes": codes, "step": np.float32(0.01), "w": matrix(64, 64, seed=1)}
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        node("MatMulInteger", ["q", "codes", "zero"], ["sums"], "old"),
        node("Cast", ["sums"], ["wide"], to=1),
        node("Mul", ["scale", "step"], ["unit"]),
        node("Mul", ["wide", "unit"], ["h"]),
        node("MatMul", ["h", "w"], ["y"], "new") if is_second_float else node("Neg", ["h"], ["y"]),
    ]
    return model_of(nodes, {"x": normal(32, 64)}, constants, [64])


def test_the_rest_of_a_partly_quantized_model_is_quantized(tmp_path):
    result = quantized(tmp_path, *partly_quantized(True))
    assert (list(result.layers), result.ops["MatMulInteger"]) == (["new"], 1)
    assert result.report.lowest_sqnr_db > 34
    with pytest.raises(QtoolError, match="already quantized"):
        quantized(tmp_path, *partly_quantized(False))
