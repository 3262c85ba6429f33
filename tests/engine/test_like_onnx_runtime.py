"""Corners where ONNX Runtime departs from the specification. The engine follows it."""

import numpy as np
import pytest

from tests.engine.models import compare, floats, kernels_of, open_session, oracle, parse

STEP = 0.03


def check(body, x, opset=19, options=None, **constants):
    text = f"""(float{list(x.shape)} x) => (float[] y) {{
        q = QuantizeLinear (x, s, z)  d = DequantizeLinear (q, s, z)  {body} }}"""
    model = parse(text, opset, s=STEP, z=np.uint8(121), **constants)
    session = compare(model, {"x": x}, **options or {})
    assert "onnxruntime" not in kernels_of(session, {"x": x})


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 1, 2), (2, 2, 2), (1, 2, 1), (1, 4, 1), (2, 5, 1)]
)
def test_same_pooling(op, mode, taps, stride, dilation):
    window = f"kernel_shape = {[taps] * 2}, strides = {[stride] * 2}"
    window += f", dilations = {[dilation] * 2}" if dilation > 1 else ""
    body = f"""p = {op} <auto_pad = "{mode}", {window}> (d)
        r = QuantizeLinear (p, s, z)  y = DequantizeLinear (r, s, z)"""
    # Only its integer kernels take a negative pad, and only its float ones a dilation.
    check(body, floats(1, 2, 12, 15), options={"atol": 1.1 * STEP, "fused": dilation == 1})


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (1, 3), (1, 4), (1, 6), (2, 5), (3, 8)])
def test_same_convolution(mode, groups, fused, taps, stride):
    body = f"""k = DequantizeLinear (w, ws)
        c = Conv <auto_pad = "{mode}", strides = {[stride] * 2}, group = {groups}> (d, k)
        r = QuantizeLinear (c, s, z)  y = DequantizeLinear (r, s, z)"""
    w = np.random.default_rng(0).integers(-60, 60, (2, 2 // groups, taps, taps), np.int8)
    options = {"atol": 1.1 * STEP, "fused": fused}
    check(body, floats(1, 2, 24, 15), options=options, w=w, ws=0.01)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("taps", [9, 10])
def test_a_pooling_window_larger_than_the_image(op, taps):
    body = f"""p = {op} <kernel_shape = [{taps}, 3], strides = [2, 2]> (d)
        r = QuantizeLinear (p, s, z)  y = DequantizeLinear (r, s, z)"""
    check(body, floats(1, 2, 8, 8), options={"atol": 1.1 * STEP})


@pytest.mark.parametrize("end", [2**63 - 1, 2**31 - 1, 2**63 - 2])
@pytest.mark.parametrize("start", [-1, 2])
def test_slicing_backwards_to_the_largest_integer(start, end):
    body = "y = Slice (d, start, end, axis, step)"
    check(body, floats(5, 2), start=[start], end=[end], axis=[0], step=[-1])


@pytest.mark.parametrize("width", [1.1, 2])
def test_a_nearest_resize_that_keeps_the_size(width):
    body = 'y = Resize <nearest_mode = "floor"> (d, "", scales)'
    check(body, floats(1, 2, 7, 8), scales=[1, 1, 1.1, width])


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("hidden", [False, -np.inf, np.finfo(np.float32).min, -1e4])
def test_attention_with_a_wholly_masked_row(hidden, causal):
    mask = np.ones((4, 4), bool) if hidden is False else np.zeros((4, 4), np.float32)
    mask[0] = mask[2, 1] = hidden
    body = f"y = Attention <is_causal = {causal}> (d, d, d, mask)"
    check(body, floats(1, 2, 4, 8), 23, {"atol": 1e-2}, mask=mask)


def test_a_resize_whose_sizes_come_partly_from_outside_its_island():
    """As a vision transformer fits its positions to the image."""
    text = """(float[N,3,H,W] x) => (float[N,3,H,W] y) {
        q = QuantizeLinear(x, step) d = DequantizeLinear(q, step) s = Shape(d)
        k = Slice(s, two, four) u = Conv(x, W) v = Shape(u) n = Slice(v, one, two)
        shape = Concat<axis=0>(one, n, four, four) r = Reshape(grid, shape) t = Shape(r)
        first = Slice(t, zero, two, zero) sizes = Concat<axis=0>(first, k)
        y = Resize<mode="cubic">(r, "", "", sizes) }"""
    constants = {"zero": [0], "one": [1], "two": [2], "four": [4], "step": STEP}
    model = parse(text, grid=np.arange(48.0), W=np.ones((3, 3, 1, 1)), **constants)
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 3, 5, 6), np.float32)}
    np.testing.assert_allclose(
        open_session(model).run(feeds)["y"], oracle(model, feeds)["y"], atol=1e-5
    )
