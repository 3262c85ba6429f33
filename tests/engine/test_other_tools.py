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
    open_session,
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
        ("y = com.microsoft.MatMulIntegerToFloat (q, w, ws, s, z, wz)", 1e-5),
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


def test_int8_left_in_an_island_does_not_saturate():
    def lstm(code, zero):
        return parse(
            """(float[3,1,64] x) => (float[] y) { y = com.microsoft.DynamicQuantizeLSTM
                <hidden_size = 32> (x, w, r, , , , , , s, z, s, z) }""",
            w=np.full((1, 64, 128), code),
            r=np.full((1, 32, 128), code),
            s=[1e-4],
            z=[zero],
        )

    feeds, session = {"x": 1 + floats(3, 1, 64) / 10}, open_session(lstm(np.int8(127), np.int8(0)))
    exact = oracle(lstm(np.uint8(255), np.uint8(128)), feeds)["y"]
    np.testing.assert_allclose(session.run(feeds)["y"], exact, rtol=1e-5)
    assert session.coverage().total_macs == 3 * 128 * (64 + 32)


def test_an_attention_mask_of_ends_and_starts():
    model = parse(
        """(float[2,5,8] x, int32[4] mask) => (float[] y) { q = QuantizeLinear (x, s, z)
            y = com.microsoft.QAttention <num_heads = 2> (q, w, b, s, s, mask, z) }""",
        s=0.03,
        z=np.uint8(121),
        w=weights(8, 24),
        b=floats(24),
    )
    compare(model, {"x": floats(2, 5, 8), "mask": np.int32([4, 5, 1, 0])})


def test_4_bit_weights_keep_a_float_input_below_accuracy_level_4():
    def product(level):
        return parse(
            f"""(float[3,32] x) => (float[] y) {{ y = com.microsoft.MatMulNBits <K = 32,
                N = 8, bits = 4, block_size = 32, accuracy_level = {level}> (x, w, s) }}""",
            w=codes(8, 1, 16),
            s=scales(8),
        )

    feeds = {"x": floats(3, 32)}
    exact = oracle(product(1), feeds)["y"]
    for level in range(4):
        np.testing.assert_allclose(open_session(product(level)).run(feeds)["y"], exact, atol=1e-6)
