"""The rules for ONNX Runtime's own operators, against the slope that it shows."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from qtool.calibration.gradients.fused import FUSED_RULES
from qtool.calibration.gradients.tape import Tape
from qtool.resources import ONE_THREAD
from tests.engine.models import parse
from tests.quantization.kit import normal

TOKENS, PAST, WIDTH, HEAD = 5, 3, 64, 16
ANGLES = np.outer(np.arange(12), 0.7 ** np.arange(HEAD // 2))
CONSTANTS = {
    "Gain": 1 + normal(WIDTH) ** 2,
    "Bias": normal(WIDTH, seed=1),
    "ToKeys": normal(WIDTH, 2 * HEAD, seed=2) / 6,
    "ToValues": normal(WIDTH, 2 * HEAD, seed=3) / 6,
    "Nothing": np.zeros((1, 2, 0, HEAD), np.float32),
    "Past": normal(1, 2, PAST, HEAD, seed=4),
    "Cosines": np.cos(ANGLES),
    "Sines": np.sin(ANGLES),
    "FewCosines": np.cos(ANGLES[:, :4]),
    "FewSines": np.sin(ANGLES[:, :4]),
    "Places": [[4, 0, 7, 2, 9]],
    "Offset": [2],
    "Heads": [1, TOKENS, 4, HEAD],
    **{"Last": [TOKENS - 1], "All": TOKENS, "LaterLast": [TOKENS + PAST - 1]},
    "LaterAll": TOKENS + PAST,
}


def attention(more="", packed=False, past=False):
    cache, ends = ("Past", "LaterLast LaterAll") if past else ("Nothing", "Last All")
    last, total = ends.split()
    rotary = ", Cosines, Sines" if "rotary" in more else ""
    return f"""k = MatMul(x, ToKeys) v = MatMul(x, ToValues) j = Concat<axis=2>(x, k, v)
        l = Cast<to=6>( {last}) t = Cast<to=6>( {total})
        y, pk, pv = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2{more}>(
            {'j, "", ""' if packed else "x, k, v"}, {cache}, {cache}, l, t{rotary})"""


def skip(op, inputs):
    return f's = Sin(x) n, "", "", sum = ms.{op}<epsilon=0.3>(x, s, {inputs}) y = Mul(n, sum)'


BODIES = [
    *("y = ms.Gelu(x)", "y = ms.BiasGelu(x, Bias)", "y = ms.FastGelu(x)"),
    *("y = ms.FastGelu(x, Bias)", "y = ms.QuickGelu(x)", "y = ms.QuickGelu<alpha=1.0>(x)"),
    "s = Sin(x) y = ms.SkipSimplifiedLayerNormalization(x, s, Gain)",
    skip("SkipSimplifiedLayerNormalization", "Gain"),
    skip("SkipSimplifiedLayerNormalization", "Gain, Bias"),
    skip("SkipLayerNormalization", "Gain, Bias"),
    skip("SkipLayerNormalization", "Gain, Gain, Bias"),
    's = Sin(x) n, "", "", y = ms.SkipSimplifiedLayerNormalization(x, s, Gain)',
    "y = ms.RotaryEmbedding(x, Places, Cosines, Sines)",
    "y = ms.RotaryEmbedding<interleaved=1>(x, Offset, Cosines, Sines)",
    "y = ms.RotaryEmbedding<num_heads=4, rotary_embedding_dim=8>(x, Places, FewCosines, FewSines)",
    "r = Reshape(x, Heads) t = Transpose<perm=[0,2,1,3]>(r) "
    "y = ms.RotaryEmbedding(t, Places, Cosines, Sines)",
    attention(),
    attention(", scale=0.5", packed=True),
    attention(", do_rotary=1"),
    attention(", do_rotary=1, rotary_interleaved=1", packed=True, past=True),
    attention(", local_window_size=2"),
    attention(", softcap=1.0"),
]


def tape_of(body):
    used = {name: x for name, x in CONSTANTS.items() if f" {name}," in body or f" {name})" in body}
    text = f"(float[1,{TOKENS},{WIDTH}] x) => (y) {{ {body.replace('ms.', 'com.microsoft.')} }}"
    model = parse(text, 21, **used)
    if "com.microsoft" not in {x.domain for x in model.opset_import}:
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return Tape(ir.serde.deserialize_model(model), ONE_THREAD)


@pytest.mark.parametrize("body", BODIES)
def test_the_gradient_is_the_slope_along_every_input(body):
    tape, x, step = tape_of(body), normal(1, TOKENS, WIDTH), 3e-3
    graph, tensors = tape.model.graph, tape.forward({"x": x})
    seed = normal(*tensors["y"].shape, seed=1)
    steps = tape.backward(tensors, {graph.outputs[0]: seed}, np.random.default_rng(0))
    gradient = sum(handed.get(graph.inputs[0], 0) for _, handed in steps)
    slopes = []
    for nudge in np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape) * step:
        up, down = (tape.forward({"x": x + sign * nudge})["y"] for sign in (1, -1))
        slopes.append(np.vdot(seed, up.astype(float) - down) / (2 * step))
    # A sigmoid stands for Gelu's curve.
    tolerance = 0.04 if "Gelu" in body and "Quick" not in body else 0.005
    assert np.linalg.norm(gradient.ravel() - slopes) < tolerance * np.linalg.norm(slopes)


def test_every_rule_is_tried():
    assert all(any(f"ms.{name}" in body for body in BODIES) for name in FUSED_RULES)
