"""Each way of writing an int8 layer lands on the kernels, and gives what ONNX defines."""

import numpy as np
import pytest

from tests.engine.models import codes, compare, floats, open_session, parse, scales, weights

PARAMETERS = {
    "s": 0.03,
    "z": np.uint8(121),
    "t": 0.05,
    "u": np.uint8(90),
    "zi": np.int8(0),
    "ws": scales(8),
    "wz": np.zeros(8, np.int8),
    "bias": np.arange(-400, 400, 100, dtype=np.int32),
    "bs": np.float32(0.03) * scales(8),
    "fb": floats(8),
}
IMAGE = {"x": codes(2, 8, 7, 6)}
WEIGHTS = "wf = DequantizeLinear <axis = 0> (w, ws, wz)  b = DequantizeLinear <axis = 0> (bias, bs)"


def between_codes(body, rank=4, opset=17, **constants):
    """`body` makes `r` from `xf`, the dequantized input."""
    sizes = ",".join("abcde"[:rank])
    return parse(
        f"""(uint8[{sizes}] x) => (uint8[] y) {{
            xf = DequantizeLinear (x, s, z)  {body}  y = QuantizeLinear (r, t, u) }}""",
        opset,
        **{**PARAMETERS, **constants},
    )


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("pads = [1, 0, 2, 1], strides = [2, 1]", (8, 8, 3, 3)),
        ('auto_pad = "SAME_UPPER", strides = [2, 2]', (8, 8, 2, 3)),
        ('auto_pad = "SAME_LOWER", strides = [2, 2]', (8, 8, 2, 3)),
        ("group = 8, pads = [1, 1, 1, 1]", (8, 1, 3, 3)),
        ("group = 2, dilations = [2, 1]", (8, 4, 3, 2)),
        ("strides = [2]", (8, 8, 3)),
        ("pads = [1, 1, 1, 1, 1, 1]", (8, 8, 3, 3, 3)),
    ],
)
def test_convolution(attributes, shape):
    body = f"{WEIGHTS}  r = Conv <{attributes}> (xf, wf, b)"
    x = codes(2, 8, *(7, 6, 5)[: len(shape) - 2])
    session = compare(between_codes(body, x.ndim, w=weights(*shape)), {"x": x}, steps=1, atol=1)
    assert session.coverage().int8_mac_fraction == 1


def test_clip_residual_and_activation_join_the_convolution():
    body = f"""{WEIGHTS}  c = Conv (xf, wf, b)  k = Clip (c, low, high)
        kq = QuantizeLinear (k, t, u)  kf = DequantizeLinear (kq, t, u)  sum = Add (xf, kf)
        sq = QuantizeLinear (sum, t, z)  sf = DequantizeLinear (sq, t, z)  r = HardSwish (sf)"""
    model = between_codes(body, w=weights(8, 8, 1, 1), low=-0.5, high=1.0)
    compare(model, IMAGE, steps=1, atol=1)


def test_float_bias_and_float_result():
    model = parse(
        """(float[n,8,7,6] x) => (float[] y) {
            q = QuantizeLinear (x, s, zi)  xf = DequantizeLinear (q, s, zi)
            wq = QuantizeLinear <axis = 0> (w, ws, wz)
            wf = DequantizeLinear <axis = 0> (wq, ws, wz)
            c = Conv (xf, wf, fb)  y = Add (c, x) }""",
        w=floats(8, 8, 1, 1) / 9,
        **PARAMETERS,
    )
    assert compare(model, {"x": floats(2, 8, 7, 6)}, steps=2).coverage().int8_mac_fraction == 1


def test_depthwise_convolution_with_a_scale_for_each_input_channel():
    model = parse(
        """(float[n,8,7,6] x) => (float[] y) {
            k = Relu (x)  q = QuantizeLinear (k, xs, xz)  xf = DequantizeLinear (q, xs, xz)
            wf = DequantizeLinear <axis = 0> (w, ws, wz)
            y = Conv <group = 8, pads = [1, 1, 1, 1]> (xf, wf, fb) }""",
        xs=scales(8)[::-1] * 4,
        xz=np.zeros(8, np.uint8),
        w=weights(8, 1, 3, 3),
        **PARAMETERS,
    )
    assert compare(model, {"x": floats(2, 8, 7, 6)}, steps=2).coverage().int8_mac_fraction == 1


def test_convolutions_write_straight_into_a_concatenation():
    body = f"""{WEIGHTS}  c = Conv (xf, wf, b)  k = Conv (xf, wf)  r = Concat <axis = 1> (c, k)"""
    compare(between_codes(body, w=weights(8, 8, 3, 3)), IMAGE, steps=2, atol=1)


def test_bias_in_other_steps_is_not_added_to_the_accumulator():
    model = between_codes(f"{WEIGHTS}  r = Conv (xf, wf, b)", w=weights(8, 8, 1, 1), bs=scales(8))
    compare(model, IMAGE, steps=1, atol=1)


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        ("r = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (xf)", 2),
        ("r = AveragePool <kernel_shape = [3, 2], pads = [1, 1, 1, 0]> (xf)", 1),
        ("r = AveragePool <kernel_shape = [3, 3], pads = [1,1,1,1], "
         "count_include_pad = 1> (xf)", 1),
        ("p = GlobalAveragePool (xf)  r = Flatten (p)", 1),
        ("r = ReduceMean <axes = [-1, -2], keepdims = 0> (xf)", 1),
        ("r = ReduceMean <axes = [1]> (xf)", 1),
        ("g = Sigmoid (xf) gq = QuantizeLinear (g, s, "
         "u) h = DequantizeLinear (gq, s, u) r = Mul (xf, h)", 1),
        ("m = Mul (xf, s)  e = Elu (m)  r = Add (e, xf)", 1),
        ("p = GlobalAveragePool (xf) q = QuantizeLinear (p, s, "
         "z) g = DequantizeLinear (q, s, z) r = Mul (g, xf)", 2),
        ("h, k = Split <axis = 1> (xf)  r = Add (k, h)", 1),
        ("k = Transpose <perm = [0, 1, 3, 2]> (xf)  r = Relu (k)", 1),
        ("k = Relu (xf)  r = Concat <axis = 1> (k, xf)", 4),
        ('r = Resize <mode = "nearest"> (xf, , twice)', 3),
        ("r = Pad (xf, pads)", 5),
    ],
)  # fmt: skip
def test_operators_on_codes(body, steps):
    model = between_codes(body, twice=[1.0, 1, 2, 2], pads=[0, 0, 1, 0, 0, 0, 1, 2])
    compare(model, IMAGE, steps=steps, atol=1)


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        ("r = MatMul (xf, wf)", (6, 8), 1),
        ("r = Gemm <transB = 1> (xf, wf, b)", (8, 6), 0),
        ("r = Gemm <transA = 1, alpha = 2.0, beta = 0.5> (xf, wf, fb)", (5, 8), 1),
        ("r = Gemm <transB = 1> (wf, xf)", (8, 6), 0),
        ("r = MatMul (wf, xf)", (8, 5), 0),
        ("r = MatMul (xf, wf)", (3, 6, 8), 2),
        ("r = MatMul (xf, wf)", (8, 6, 4), 0),
        ("k = Transpose (wf)  r = MatMul (xf, k)", (8, 6), 0),
        ("k = Transpose (xf)  r = MatMul (xf, k)", (8, 6), 0),
    ],
)
def test_matrix_products(body, shape, axis):
    prefix = WEIGHTS.replace("axis = 0", f"axis = {axis}", 1)
    model = between_codes(f"{prefix}  {body}", 2, w=weights(*shape))
    coverage = compare(model, {"x": codes(5, 6)}, atol=1).coverage()
    assert coverage.int8_macs == coverage.total_macs > 0


def test_full_range_weights_do_not_saturate():
    model = parse(
        "(uint8[n,64] x) => (int32[n,8] y) { y = MatMulInteger (x, w) }",
        w=np.full((64, 8), 127, np.int8),
    )
    y = open_session(model).run({"x": np.full((3, 64), 255, np.uint8)})["y"]
    assert (y == 64 * 255 * 127).all()


@pytest.mark.parametrize(
    ("op", "shape", "column"),
    [("MatMulInteger", (6, 8), (8,)), ("ConvInteger", (8, 8, 3, 3), (1, 8, 1, 1))],
)
def test_dynamic_layer(op, shape, column):
    model = parse(
        f"""(float[n,8,7,6] x) => (float[] y) {{
            shifted = Sub (x, shift)  smoothed = Mul (shifted, gain)
            q, qs, qz = DynamicQuantizeLinear (smoothed)
            total = {op} (q, w, qz, u)  real = Cast <to = 1> (total)
            step = Mul (qs, ws)  scaled = Mul (real, step)  y = Add (scaled, fb) }}""",
        w=codes(*shape),
        u=np.uint8(90),
        ws=scales(8).reshape(column),
        fb=floats(*column),
        shift=floats(shape[0], *column[2:]),
        gain=floats(shape[0], *column[2:], seed=1),
    )
    compare(model, {"x": floats(2, 8, 7, 6)}, steps=2)


def test_weight_only_layers_run_in_float_and_are_counted_so():
    model = parse(
        """(float[n,64] x) => (float[n,8] y) {
            wf = DequantizeLinear <axis = 1> (w, ws, wz)  y = MatMul (x, wf) }""",
        w=weights(64, 8),
        **PARAMETERS,
    )
    coverage = compare(model, {"x": floats(3, 64)}, atol=1e-5).coverage()
    assert (coverage.int8_macs, coverage.total_macs) == (0, 3 * 64 * 8)


@pytest.mark.parametrize(
    "body",
    [
        "rows = Gather (w, ids)  real = Cast <to = 1> (rows)  k = Gather (column, ids) "
         "y = Mul (real, k)",
        "rows = Gather (w, ids)  y = DequantizeLinear (rows, s, zi)",
        "table = DequantizeLinear <axis = 0> (w, ws, wz)  y = Gather (table, ids)",
    ],
)  # fmt: skip
def test_embedding(body):
    constants = {"w": weights(8, 5), "column": scales(8)[:, None], **PARAMETERS}
    model = parse(f"(int64[n,m] ids) => (float[] y) {{ {body} }}", **constants)
    compare(model, {"ids": np.array([[0, 7, -1], [3, 3, 2]])}, steps=1)


def test_sixteen_bit_codes_are_left_to_onnx_runtime():
    model = parse(
        """(float[n,6] x) => (float[] y) {
            q = QuantizeLinear (x, s, wide)  xf = DequantizeLinear (q, s, wide)
            wf = DequantizeLinear <axis = 1> (w, ws, wz)  y = MatMul (xf, wf) }""",
        21,
        w=weights(6, 8),
        wide=np.uint16(30000),
        **PARAMETERS,
    )
    assert compare(model, {"x": floats(2, 6)}).coverage().int8_mac_fraction == 0


def test_a_quantize_repeated_for_each_reader_still_joins_the_layer():
    body = f"""{WEIGHTS}  c = Conv (xf, wf, b)
        p = QuantizeLinear (c, t, u)  pf = DequantizeLinear (p, t, u)
        q = QuantizeLinear (c, t, u)  qf = DequantizeLinear (q, t, u)  r = Mul (pf, qf)"""
    compare(between_codes(body, w=weights(8, 8, 1, 1)), IMAGE, steps=1, atol=1)
