from dataclasses import replace

import numpy as np
import pytest

import qtool
from qtool.quantization.targets import CALIBRATED, TARGETS, Target
from tests.quantization.kinds import KINDS
from tests.quantization.kit import planned, quantized

INTEGER_OPS = {
    "QLinearConv",
    "QGemm",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QLinearMatMul",
}


@pytest.mark.parametrize("file_format", ["qdq", "qoperator"])
@pytest.mark.parametrize("name", KINDS)
def test_comes_out_accurate_and_runs_in_integers(tmp_path, name, file_format):
    model, data = KINDS[name]()
    make = quantized if file_format == "qdq" else planned
    result = make(tmp_path, model, data, format=file_format)
    assert result.sqnr_db() > 32
    assert "float" not in result.treatments
    fused = result.fused_ops
    assert not {"Conv", "FusedConv", "Gemm", "FusedGemm"} & set(fused)
    assert INTEGER_OPS & set(fused)
    assert {node.domain for node in result.model.graph.node} == {""}
    weights = {tensor.name for tensor in model.graph.initializer}
    for side in ("input", "output"):
        wanted = [v for v in getattr(model.graph, side) if v.name not in weights]
        assert list(getattr(result.model.graph, side)) == wanted


@pytest.mark.parametrize(
    "options",
    [
        {"target": "tensorrt"},
        {"effort": "high"},
        {"per_channel": False, "method": "entropy", "activations": "dynamic"},
        {"data": None},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("name", list(KINDS)[::3])
def test_other_options_give_a_sound_model(tmp_path, name, options):
    make = quantized if "effort" in options else planned
    # TensorRT's full-range weights would saturate in stock ONNX Runtime on some CPUs.
    is_safe = options.get("target") != "tensorrt"
    assert make(tmp_path, *KINDS[name](), **options).sqnr_db(stock=is_safe) > 32


def test_a_new_target_is_one_row(tmp_path, monkeypatch):
    wide = replace(CALIBRATED, dtype="uint16")
    row = Target(inputs={"Conv": (wide,), "Gemm": (wide,)}, activations=wide, int32_bias=False)
    model, data = KINDS["opset_twenty_one"]()
    narrow = planned(tmp_path, model, data, target="vnni")
    monkeypatch.setitem(TARGETS, "vnni", row)
    result = planned(tmp_path, model, data, target="vnni")
    assert np.dtype(np.uint16) in {value.dtype for value in result.constants.values()}
    assert result.sqnr_db() > narrow.sqnr_db(stock=False) + 5


@pytest.mark.parametrize(
    "options",
    [{}, {"activations": "dynamic"}, {"target": "vnni", "effort": "high", "format": "qoperator"}],
    ids=str,
)
def test_shared_weights_are_measured_without_saturation(tmp_path, options):
    model, data = KINDS["shared_weights_with_unlike_inputs"]()
    result = quantized(tmp_path, model, data, **options)
    report = qtool.evaluate(result.report.models.float.path, result.path, data, layers=True)
    assert len(report.layers) == 2
    assert min(layer.accumulated_sqnr_db for layer in report.layers) > 30
