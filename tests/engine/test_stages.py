"""Islands and control flow: no valid model is refused, and int8 layers stay on the kernels."""

import numpy as np
import pytest

from qtool import QtoolError
from tests.engine.models import compare, floats, kernels_of, open_session, parse, scales, weights

CONSTANTS = {"s": 0.03, "z": np.uint8(121), "w": weights(8, 8), "ws": scales(8), "f": floats(8, 8)}
OUTER_WEIGHTS = "wf = DequantizeLinear (w, ws)"


def layer(source, result):
    return f"""{result}_q = QuantizeLinear ({source}, s, z)
        {result}_d = DequantizeLinear ({result}_q, s, z)  {result} = MatMul ({result}_d, wf)"""


def build(signature, body, **constants):
    return parse(f"{signature} {{ {OUTER_WEIGHTS}  {body} }}", **CONSTANTS, **constants)


def test_a_float_model_runs_and_is_counted():
    model = parse(
        "(float[n,3,h,w] x) => (float[] y) { c = Conv (x, k)  r = Relu (c)  y = MatMul (r, f) }",
        k=floats(64, 3, 3, 3),
        f=floats(8, 5),
    )
    coverage = compare(model, {"x": floats(2, 3, 4, 10)}).coverage()
    assert [(row.op_type, row.macs, row.where) for row in coverage.layers] == [
        ("Conv", 2 * 64 * 2 * 8 * 27, "onnxruntime"),
        ("MatMul", 2 * 64 * 2 * 8 * 5, "onnxruntime"),
    ]


@pytest.mark.parametrize(("product", "islands"), [("Gemm <alpha = 0.5>", 1), ("MatMul", 0)])
def test_a_run_of_float_layers_is_one_island_or_none(product, islands):
    floating = f"b = {product} (a, f)  c = Tanh (b)  d = {product} (c, f)"
    body = f"{layer('x', 'a')}  {floating}  {layer('d', 'y')}"
    model, feeds = build("(float[n,8] x) => (float[] y)", body), {"x": floats(3, 8)}
    session = compare(model, feeds)
    assert session.coverage().int8_mac_fraction == 0.5
    assert kernels_of(session, feeds).count("onnxruntime") == islands


@pytest.mark.parametrize("chosen", [[1, 0, 1], [1, 1, 1], [0, 0, 0]])
def test_shapes_that_depend_on_data(chosen):
    body = f"""{layer("x", "a")}  b = Compress <axis = 0> (a, chosen)  {layer("b", "c")}
        size = Shape (b)  y = Reshape <allowzero = 1> (c, size)"""
    model = build("(float[n,8] x, bool[n] chosen) => (float[] y)", body)
    session = compare(model, {"x": floats(3, 8), "chosen": np.array(chosen, bool)})
    assert session.coverage().int8_macs == (3 + sum(chosen)) * 64


def test_sequences_and_strings_pass_through_islands():
    body = f"""{layer("x", "a")}  parts = SplitToSequence (a)  same = Identity (parts)
        b = ConcatFromSequence <axis = 0> (same)  {layer("b", "y")}
        best = ArgMax <axis = 1> (y)  label = Gather (names, best)"""
    names = np.array(list("abcdefgh"), object)
    model = build("(float[n,8] x) => (float[] y, string[] label)", body, names=names)
    outputs = open_session(model).run({"x": floats(3, 8)})
    assert outputs["label"][:, 0].tolist() == names[outputs["y"].argmax(1)].tolist()


@pytest.mark.parametrize("flag", [True, False])
def test_if(flag):
    body = f"""y = If (flag) <then_branch = yes () => (float[] a) {{ {layer("x", "a")} }},
        else_branch = no () => (float[] b) {{ b = MatMul (x, f) }}>"""
    model = build("(float[n,8] x, bool flag) => (float[] y)", body)
    coverage = compare(model, {"x": floats(3, 8), "flag": np.array(flag)}).coverage()
    assert (coverage.int8_macs, coverage.total_macs) == (192 * flag, 192)


@pytest.mark.parametrize("trips", [0, 3])
def test_loop(trips):
    body = f"""y, steps = Loop (trips, , x) <body = turn (int64 i, bool go, float[3,8] state)
        => (bool on, float[3,8] new, float[3,8] a) {{
            on = Identity (go)  {layer("state", "a")}  new = Add (a, x) }}>"""
    model = build("(float[3,8] x, int64 trips) => (float[] y, float[] steps)", body)
    session = compare(model, {"x": floats(3, 8), "trips": np.array(trips)})
    assert session.coverage().int8_macs == 192 * trips


def test_a_loop_may_count_in_a_vector():
    body = f"""y = Loop (three, yes) <body = turn (int64[1] i, bool go) => (bool on, float[] a)
        {{ on = Identity (go)  row = Gather (x, i)  {layer("row", "a")} }}>"""
    model = build("(float[3,8] x) => (float[] y)", body, three=3, yes=True)
    compare(model, {"x": floats(3, 8)})


@pytest.mark.parametrize("length", [1, 4])
def test_a_short_attention_mask_hides_the_remaining_keys(length):
    text = f"""(float[1,2,4,8] x, float[1,2,6,8] k, float[4,n] mask) => (float[] y) {{
        {OUTER_WEIGHTS}  {layer("x", "a")}  y = Attention (a, k, k, mask) }}"""
    session, short = open_session(parse(text, 24, **CONSTANTS)), floats(4, length)
    whole = np.pad(short, [(0, 0), (0, 6 - length)], constant_values=-np.inf)
    feeds = {"x": floats(1, 2, 4, 8), "k": floats(1, 2, 6, 8)}
    np.testing.assert_equal(*(session.run(feeds | {"mask": mask}) for mask in (short, whole)))


def test_scan():
    body = f"""y, steps = Scan (x, series) <num_scan_inputs = 1, scan_input_axes = [1],
        scan_input_directions = [1], scan_output_axes = [1],
        body = turn (float[3,8] state, float[3,8] item) => (float[3,8] new, float[3,8] a) {{
            {layer("state", "a")}  new = Add (a, item) }}>"""
    model = build("(float[3,8] x, float[3,4,8] series) => (float[] y, float[] steps)", body)
    session = compare(model, {"x": floats(3, 8), "series": floats(3, 4, 8)})
    assert session.coverage().int8_macs == 192 * 4


def test_an_unknown_operator_is_refused_at_load():
    model = build("(float[n,8] x) => (float[] y)", f"{layer('x', 'a')}  y = acme.Frob (a)")
    model.opset_import.add(domain="acme", version=1)
    with pytest.raises(QtoolError, match="--op-library"):
        open_session(model)
