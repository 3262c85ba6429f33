"""Layers that stayed float, and the arithmetic between layers, against ONNX Runtime."""

import numpy as np
import pytest

from qtool.engine import bands
from tests.engine.models import codes, compare, floats, kernels_of, open_session, parse, weights

FEEDS = {"q": codes(2, 6, 9, 21)}


def after_codes(body, outputs="float[] y", **constants):
    text = f"(uint8[2,6,9,21] q) => ({outputs}) {{ x = DequantizeLinear (q, s, z)  {body} }}"
    return parse(text, s=0.02, z=np.array(120, np.uint8), **constants)


def kinds(model, feeds=FEEDS):
    return [name.rpartition("_")[0] for name in kernels_of(compare(model, feeds), feeds)]


@pytest.mark.parametrize(
    ("attributes", "shape", "kernel"),
    [
        ("kernel_shape = [1, 1]", (5, 6, 1, 1), "float_conv"),
        ("pads = [1, 0, 2, 1], strides = [2, 1]", (33, 6, 3, 3), "float_conv"),
        ('auto_pad = "SAME_LOWER", strides = [2, 2]', (4, 6, 2, 3), "float_conv"),
        ("group = 6, pads = [2, 2, 2, 2], dilations = [2, 1]", (6, 1, 3, 5), "float_depthwise"),
    ],
)
def test_a_float_convolution_takes_in_its_bias_and_activation(attributes, shape, kernel):
    body = f"c = Conv <{attributes}> (x, w, b)  g = HardSigmoid (c)  y = Mul (c, g)"
    model = after_codes(body, w=floats(*shape), b=floats(shape[0]))
    assert kinds(model)[-1] == kernel
    session = compare(model, FEEDS)
    (work,) = session.coverage().layers
    assert (work.where, work.macs) == (
        "float kernel",
        session.run(FEEDS)["y"].size * np.prod(shape[1:]),
    )
    exact = open_session(model, backend="reference").run(FEEDS)
    np.testing.assert_array_equal(session.run(FEEDS)["y"], exact["y"])


@pytest.mark.parametrize(
    ("body", "shape", "is_native"),
    [
        ("y = ConvTranspose <strides = [2, 3]> (x, w, b)", (6, 4, 2, 3), True),
        ("y = ConvTranspose <strides = [2, 2]> (x, w, b)", (6, 4, 3, 3), True),
        (
            "y = ConvTranspose <strides = [2, 2], pads = [1, 0, 0, 0]> (x, w, b)",
            (6, 4, 2, 2),
            True,
        ),
        ("y = ConvTranspose <dilations = [2, 1]> (x, w, b)", (6, 4, 3, 3), False),
        ("y = Conv <group = 2> (x, w, b)", (4, 3, 3, 3), False),
    ],
)
def test_other_convolutions_are_right_wherever_they_run(body, shape, is_native):
    model = after_codes(body, w=floats(*shape), b=floats(4))
    assert ("onnxruntime" not in kernels_of(compare(model, FEEDS), FEEDS)) == is_native


@pytest.mark.parametrize(
    "body",
    [
        "n = Mul (x, v)  y = MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (n)",
        "n = Mul (x, v)  "
        "y = MaxPool <kernel_shape = [3, 2], strides = [2, 3], dilations = [1, 2]> (n)",
        'n = Mul (x, v)  y = Resize <nearest_mode = "floor", '
        'coordinate_transformation_mode = "asymmetric"> (n, , by)',
        "n = Mul (x, v)  r = Relu (n)  y = Concat <axis = 1> (r, n, x)",
    ],
)
def test_pooling_resizing_and_joining_need_no_numpy(body):
    model = after_codes(body, v=floats(6, 1, 1), by=[1.0, 1.0, 2.0, 3.0])
    assert set(kinds(model)) == {"pointwise"}


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul (x, v)  b = Sub (v, a)  c = Clip (b, low, high)  y = Div (a, high)  "
        "u = Add (c, y)",
        "a = Add (x, v)  y = LeakyRelu <alpha = 1.5> (a)  p = Pow (y, two)  u = PRelu (p, v)",
        "a = Mul (x, rows)  y = HardSwish (a)  n = Neg (a)  u = Sub (n, y)",
    ],
)
def test_a_chain_with_two_results_is_one_pass(body):
    constants = {"v": floats(6, 1, 1), "rows": floats(2, 6, 1, 1), "low": -1.0, "high": 0.5}
    assert kinds(after_codes(body, "float[] y, float[] u", two=2.0, **constants)) == ["pointwise"]


def test_a_chain_that_is_too_long_for_one_pass_is_cut():
    body = "t0 = Mul (x, v0) " + "".join(f"t{n + 1} = Add (t{n}, v{n % 9}) " for n in range(60))
    vectors = {f"v{n}": floats(6, 1, 1, seed=n) for n in range(9)}
    assert 1 < len(kinds(after_codes(f"{body} y = Identity (t60)", **vectors))) < 8


def test_a_value_that_another_step_reads_is_ready_in_time():
    body = "a = Mul (x, v)  m = ReduceMax <axes = [2, 3]> (a)  b = Add (a, v)  y = Sub (b, m)"
    compare(after_codes(body, v=floats(6, 1, 1)), FEEDS)


def test_relu_passes_nan_on():
    values = np.array([np.nan, -np.inf, np.inf, -1, 1, 0], np.float32).reshape(6, 1, 1)
    model = after_codes("a = Add (x, v)  y = Relu (a)", v=values)
    result = open_session(model).run(FEEDS)["y"]
    assert np.isnan(result[:, 0]).all()
    assert (result[:, 1] == 0).all()
    assert np.isposinf(result[:, 2]).all()


@pytest.mark.parametrize(
    "middle", ["strides = [2, 2], pads = [0, 1, 1, 1]", "pads = [2, 1, 2, 1], dilations = [2, 1]"]
)
def test_bands_of_lines_give_the_bits_of_the_whole_image(middle, monkeypatch):
    text = f"""(uint8[1,4,61,9] q) => (float[] y) {{
        x = DequantizeLinear (q, s, z)  a = Conv <pads = [1, 1, 1, 1]> (x, wide)  r = Relu (a)
        b = Conv <group = 8, {middle}> (r, each)  k = QuantizeLinear (b, s, z)
        d = DequantizeLinear (k, s, z)  w = DequantizeLinear (narrow, s)
        y = Conv <pads = [1, 0, 1, 0]> (d, w) }}"""
    constants = {"wide": floats(8, 4, 3, 3) / 8, "each": floats(8, 1, 3, 3) / 3}
    model = parse(text, s=0.02, z=np.array(120, np.uint8), narrow=weights(5, 8, 3, 1), **constants)
    feeds = {"q": codes(1, 4, 61, 9)}
    whole = open_session(model)
    expected, steps = whole.run(feeds)["y"], len(kernels_of(whole, feeds))
    for name, value in {"_LEAST_BYTES": 1, "_BAND_BYTES": 4000, "_MOST_REPEATED": 0.9}.items():
        monkeypatch.setattr(bands, name, value)
    cut = open_session(model)
    np.testing.assert_array_equal(cut.run(feeds)["y"], expected)
    assert len(kernels_of(cut, feeds)) == steps + 3 * 4


@pytest.mark.parametrize(
    ("attributes", "kernel"),
    [
        ("strides = [2, 2]", (2, 2)),
        ("strides = [2, 3], pads = [1, 0, 2, 1]", (4, 5)),
        ("strides = [3, 2], pads = [1, 1, 0, 1], output_padding = [2, 1]", (3, 3)),
        ("pads = [1, 1, 1, 1]", (3, 2)),
    ],
)
@pytest.mark.parametrize("scale", [0.01, [0.01, 0.02, 0.005, 0.03]])
def test_a_transposed_convolution_of_codes_runs_in_integers(attributes, kernel, scale):
    body = (
        f"w = DequantizeLinear <axis = 1> (k, by, at)  y = ConvTranspose <{attributes}> (x, w, b)"
    )
    zero = np.full(np.shape(scale), 3, np.int8)
    model = after_codes(body, k=weights(6, 4, *kernel), by=scale, at=zero, b=floats(4))
    (work,) = compare(model, FEEDS).coverage().layers
    assert (work.op_type, work.where) == ("ConvTranspose", "int8 kernel")


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "where"),
    [
        ("LSTM", "", "", "float kernel"),
        ("LSTM", "", ", b, , h, c", "float kernel"),
        ("LSTM", ", clip = 0.5", ", b", "onnxruntime"),
        ("GRU", ", linear_before_reset = 1", ", b, , h", "float kernel"),
        ("GRU", "", ", b", "onnxruntime"),
    ],
)
def test_recurrent_layers(direction, op, attributes, inputs, where):
    ways, rows = 1 + (direction == "bidirectional"), 5 * (4 if op == "LSTM" else 3)
    results = ["y", "last", "cell"][: 2 + (op == "LSTM")]
    body = f"""s3 = Reshape (x, sizes)  {", ".join(results)} =
        {op} <hidden_size = 5, direction = "{direction}" {attributes}> (s3, w, r {inputs})"""
    model = after_codes(
        body,
        ", ".join(f"float[] {name}" for name in results),
        sizes=np.array([12, 9, 21]),
        w=floats(ways, rows, 21) / 8,
        r=floats(ways, rows, 5, seed=1) / 2,
        b=floats(ways, 2 * rows),
        h=floats(ways, 9, 5),
        c=floats(ways, 9, 5, seed=2),
    )
    (work,) = compare(model, FEEDS).coverage().layers
    assert (work.where, work.macs) == (where, ways * 12 * 9 * rows * 26)
