"""Layers that decide an output's length stay float, and those that only choose do not."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from qtool.api.quantize import preview
from qtool.graph.load import load_model
from tests.engine.models import parse
from tests.quantization.kit import matrix, normal, quantized

LENGTH = "e = Exp(d) c = Ceil(e) s = ReduceSum<keepdims=0>(c) n = Cast<to=7>(s)"
CONSTANTS = {
    **{"Table": normal(50, 32), "Enc": matrix(32, 32), "Dur": matrix(32, 4), "Dec": matrix(32, 16)},
    **{"Zero": 0, "One": 1, "Start": [0], "Axis": [1], "Rest": [16], "Top": [3], "Flat": [-1]},
    **{"Yes": True, "Half": 0.5, "Boxes": normal(1, 8, 4), "Row": [1, -1, 8]},
}


def voice(body, result="1,T,16"):
    """`d` comes from the table and two layers, and `z` from those but the last, and one more."""
    text = f"""(int64[1,8] ids) => (float[{result}] y) {{
        [table] t = Gather(Table, ids) [encoder] h = MatMul(t, Enc) [durations] d = MatMul(h, Dur)
        r = Relu(h) [decoder] z = MatMul(r, Dec) {body} }}"""
    return parse(text, **{name: value for name, value in CONSTANTS.items() if name in text})


REPEATED = f"{LENGTH} i = Range(Zero, n, One) k = Mod(i, One) y = Gather<axis=1>(z, k)"


def float_layers(folder, model):
    onnx.save(model, folder / "model.onnx")
    layers = preview(load_model(folder / "model.onnx")).nodes()
    return {layer.name for layer in layers if "length" in layer.reason}


@pytest.mark.parametrize(
    "body",
    [
        REPEATED,
        f"{LENGTH} u = Reshape(n, Flat) y = Slice(z, Start, u, Axis)",
        f"{LENGTH} u = Reshape(n, Flat) w = Concat<axis=0>(Axis, u, Axis) y = Tile(z, w)",
        f"""{LENGTH} y = Loop(n, Yes, z) <body = b (int64 i, bool go, float[1,A,16] p)
            => (bool on, float[1,B,16] q) {{ on = Identity(go) q = Concat<axis=1>(p, z) }}>""",
        f"""v = ReduceMax<keepdims=0>(t) g = Greater(v, Half)
            m = If(g) <then_branch = a () => (int64 n) {{ {LENGTH} }},
                       else_branch = b () => (int64 o) {{ o = Identity(One) }}>
            u = Reshape(m, Flat) y = Slice(z, Start, u, Axis)""",
    ],
)
def test_all_that_leads_to_a_computed_length_stays_float(tmp_path, body):
    assert float_layers(tmp_path, voice(body)) == {"table", "encoder", "durations"}


@pytest.mark.parametrize(
    ("body", "result"),
    [
        (
            """s = Shape(d) w = Slice(s, Start, Axis) u = Concat<axis=0>(w, Flat, Rest)
            y = Reshape(z, u)""",
            "1,T,16",
        ),
        (
            """g = Greater(d, Half) c = Cast<to=7>(g) n = ReduceSum<keepdims=0>(c)
            u = Reshape(n, Flat) y = Slice(z, Start, u, Axis)""",
            "1,T,16",
        ),
        (
            """f = Reshape(d, Flat) v, i = TopK(f, Top) b = Gather(f, i) n = Cast<to=7>(b)
            u = Slice(n, Start, Axis) y = Slice(z, Start, u, Axis)""",
            "1,T,16",
        ),
        (
            """s = Reshape(d, Row) k = NonMaxSuppression(Boxes, s, Top) m = ReduceMax<keepdims=0>(k)
            i = Range(Zero, m, One) y = Gather<axis=1>(z, i)""",
            "1,T,16",
        ),
        (
            """y = Loop("", Yes, z) <body = b (int64 i, bool go, float[1,A,16] p)
            => (bool on, float[1,B,16] q) { m = ReduceMax<keepdims=0>(d) on = Less(m, Half)
            q = Concat<axis=1>(p, z) }>""",
            "1,T,16",
        ),
        (
            f"""{LENGTH} u = Reshape(n, Flat) p = Slice(z, Start, u, Axis)
            y = ReduceMean<axes=[1]>(p)""",
            "1,1,16",
        ),
    ],
    ids=["shape", "count", "top_k", "suppression", "generation", "fixed_output"],
)
def test_a_choice_is_no_computed_length(tmp_path, body, result):
    assert float_layers(tmp_path, voice(body, result)) == set()


def test_the_quantized_model_gives_the_same_lengths(tmp_path):
    calls = [{"ids": ids} for ids in np.random.default_rng(0).integers(0, 50, (32, 1, 8))]
    done = quantized(tmp_path, voice(REPEATED), calls, feeds=True)
    assert done.treatments[:3] == ["float"] * 3
    assert done.treatments[3] != "float"
    sessions = [ort.InferenceSession(m.SerializeToString()) for m in (done.source, done.model)]
    before, after = ([s.run(None, call)[0].shape for call in calls] for s in sessions)
    assert before == after


@pytest.mark.parametrize(("pattern", "is_float"), [("d*", False), ("MatMul", True)])
def test_only_a_layers_own_name_includes_it(tmp_path, pattern, is_float):
    done = quantized(tmp_path, voice(REPEATED), None, include=[pattern])
    assert (done.layers["durations"].treatment == "float") == is_float
