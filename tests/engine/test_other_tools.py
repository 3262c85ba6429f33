"""Files written by ONNX Runtime's quantizer, in each of its formats."""

import logging

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as peer

from qtool import Session
from tests.engine.models import (
    SAMPLE_MODELS,
    codes,
    compare,
    floats,
    kernels_of,
    oracle,
    parse,
    scales,
    sqnr_db,
    weights,
)


class Reader(peer.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def static(form, dtype):
    def quantize(source, path, feeds):
        options = {"quant_format": form, "activation_type": dtype, "per_channel": True}
        peer.quantize_static(source, path, Reader(feeds), reduce_range=True, **options)

    return quantize


RECIPES = {
    "qdq_uint8": static(peer.QuantFormat.QDQ, peer.QuantType.QUInt8),
    "qdq_int8": static(peer.QuantFormat.QDQ, peer.QuantType.QInt8),
    "qoperator": static(peer.QuantFormat.QOperator, peer.QuantType.QUInt8),
    "dynamic": lambda source, path, feeds: peer.quantize_dynamic(
        source, path, weight_type=peer.QuantType.QUInt8
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_sample_model(name, recipe, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    feeds = {"image": np.load(SAMPLE_MODELS / name / "calib.npz")["image"][:4]}
    path = tmp_path / "model.onnx"
    RECIPES[recipe](SAMPLE_MODELS / name / "model.onnx", path, feeds)
    session = Session(path)
    actual = session.run(feeds)["logits"]
    assert sqnr_db(oracle(onnx.load(path), feeds)["logits"], actual) > 30
    assert "onnxruntime" not in kernels_of(session, feeds)
    assert session.coverage().int8_mac_fraction > 0.8


@pytest.mark.parametrize(
    ("body", "atol"),
    [
        ("y = com.microsoft.DynamicQuantizeMatMul (x, w, ws, wz, fb)", 1e-5),
        ("y = com.microsoft.MatMulIntegerToFloat (q, w, s, ws, z, wz, fb)", 1e-5),
        ("r = Flatten <axis = 2> (q) "
         "y = com.microsoft.QGemm <alpha = 0.5> (r, s, z, w, ws, wz, bias)", 1e-5),
        ("r = com.microsoft.QLinearMul (q, s, z, q, s, z, s, z) "
         "y = DequantizeLinear (r, s, z)", 0.031),
        ("r = com.microsoft.QLinearSigmoid (q, s, z, s, z)  y = DequantizeLinear (r, s, z)", 0.031),
        ("r = com.microsoft.QLinearConcat <axis = 1> (s, z, q, s, z, q, t, z) "
         "y = DequantizeLinear (r, s, z)", 0.031),
        ("y = com.microsoft.QAttention <num_heads = 2> (q, w, fb, s, ws, mask, z, wz)", 1e-4),
    ],
)  # fmt: skip
def test_contrib_operator(body, atol):
    model = parse(
        f"(float[2,5,8] x) => (float[] y) {{ q = QuantizeLinear (x, s, z)  {body} }}",
        s=0.03,
        t=0.02,
        z=np.uint8(121),
        w=weights(8, 24),
        ws=scales(24),
        wz=np.zeros(24, np.int8),
        fb=floats(24),
        bias=codes(24, dtype=np.int32),
        mask=np.array([[1, 1, 1, 0, 0], [1] * 5], np.int32),
    )
    coverage = compare(model, {"x": floats(2, 5, 8)}, atol=atol).coverage()
    assert coverage.int8_macs == (2 * 5 * 8 * 24 if " w," in body else 0)
