"""Each operator's rule, against the slope that ONNX Runtime itself shows."""

import numpy as np
import onnx_ir as ir
import pytest

from qtool.calibration.gradients.rules import RULES
from qtool.calibration.gradients.tape import Tape
from qtool.resources import ONE_THREAD
from tests.engine.models import parse
from tests.quantization.kit import kernel, normal

CONSTANTS = {
    "K": kernel(6, 2, 3, 3),
    "Depthwise": kernel(4, 1, 3, 2),
    "Point": kernel(5, 4, 1, 1),
    "Up": kernel(4, 3, 3, 3),
    "M": normal(6, 3),
    "Vector": normal(6),
    "Gain": 1 + normal(4) ** 2,
    "Slope": normal(4, 1, 1),
    "Three": 3.0,
    "Low": -0.5,
    "Rows": [-1, 6],
    "Big": [2, 2, 4, 5, 6],
    "Axes": [1, -1],
    "First": [0],
    "Others": [0, 2, 3],
    "Picks": [3, 0, 3],
    "Twice": [1.0, 1, 2, 2],
    "Pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "Starts": [4, 1],
    "Ends": [0, 5],
    "Steps": [-2, 3],
    "Last": [2, 3],
}
UNARY = (
    *("Abs", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Neg"),
    *("Relu", "Sigmoid", "Sin", "Softplus", "Tanh", "Dropout", "Identity", "Flatten", "Transpose"),
    *("GlobalAveragePool", "GlobalMaxPool", "Softmax<axis=1>", "LogSoftmax", "Cast<to=1>"),
    "DepthToSpace<blocksize=2>",
    "MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], ceil_mode=1>",
    "AveragePool<kernel_shape=[2,3], strides=[2,1]>",
)
BODIES = [
    *(f"y = {op}(x)" for op in UNARY),
    *(f"e = Exp(x) y = {op}(e)" for op in ("Log", "Reciprocal", "Sqrt")),
    *(f"e = Exp(x) m = ReduceMean(e, Axes) y = {op}(x, m)" for op in ("Add", "Sub", "Mul", "Div")),
    *(f"c = Cos(x) y = {op}(c, x)" for op in ("Max", "Min", "Sum", "Concat<axis=-2>")),
    *(
        f"y = {op}<keepdims=0>(x, Axes)"
        for op in ("ReduceL2", "ReduceMax", "ReduceMin", "ReduceSum")
    ),
    "y = Clip(x, Low)",
    "y = Pow(x, Three)",
    "y = PRelu(x, Slope)",
    "c = Less(x, Low) s = Sin(x) y = Where(c, x, s)",
    "y = Expand(x, Big)",
    "u = Unsqueeze(x, First) y = Squeeze(u, First)",
    "a, y = Split<axis=1, num_outputs=2>(x)",
    "y = Slice(x, Starts, Ends, Last, Steps)",
    "y = Gather<axis=1>(x, Picks)",
    'y = Pad<mode="reflect">(x, Pads)',
    'y = Resize(x, "", Twice)',
    "y = BatchNormalization(x, Gain, Gain, Gain, Gain)",
    "y = InstanceNormalization(x, Gain, Gain)",
    "y = LayerNormalization(x, Vector, Vector)",
    "y = RMSNormalization(x, Vector)",
    "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.00001>(x, Vector)",
    "y = MatMul(x, M)",
    "y = MatMul(x, Vector)",
    "t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(t, x)",
    "r = Reshape(x, Rows) y = Gemm<alpha=0.5>(r, M)",
    "r = Reshape(x, Rows) y = Gemm<transA=1>(r, r)",
    "y = Conv<group=2, pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, K)",
    'y = Conv<group=4, auto_pad="SAME_LOWER", strides=[2,2]>(x, Depthwise)',
    "y = Conv(x, Point)",
    "y = Conv<strides=[2,3]>(x, Point)",
    "y = ConvTranspose<group=2, strides=[2,2], pads=[1,0,0,1], output_padding=[1,0]>(x, Up)",
]


def tape_of(body):
    used = {name: x for name, x in CONSTANTS.items() if f" {name}," in body or f" {name})" in body}
    model = ir.serde.deserialize_model(parse(f"(float[2,4,5,6] x) => (y) {{ {body} }}", 23, **used))
    return Tape(model, ONE_THREAD)


def gradient_of_input(tape, x, seed):
    graph, random = tape.model.graph, np.random.default_rng(0)
    steps = tape.backward(tape.forward({"x": x}), {graph.outputs[0]: seed}, random)
    return sum(handed.get(graph.inputs[0], 0) for _, handed in steps)


@pytest.mark.parametrize("body", BODIES)
def test_the_gradient_gives_the_slope_in_any_direction(body):
    tape, x = tape_of(body), normal(2, 4, 5, 6)
    seed = normal(*tape.forward({"x": x})["y"].shape, seed=1)
    gradient = gradient_of_input(tape, x, seed)
    for direction in (normal(*x.shape, seed=n) for n in (2, 3)):
        up, down = (tape.forward({"x": x + sign * 3e-4 * direction})["y"] for sign in (1, -1))
        slope = np.vdot(seed, up.astype(float) - down) / 6e-4
        assert np.vdot(gradient, direction) == pytest.approx(
            slope, abs=0.03 * float(np.linalg.norm(gradient))
        )


def test_every_rule_is_tried():
    assert set(RULES) <= {node.op_type for body in BODIES for node in tape_of(body).model.graph}


def test_an_operator_with_no_rule_keeps_the_relative_error():
    tape, x = tape_of("c = CumSum(x, First) y = Mul(c, Three)"), normal(2, 4, 5, 6)
    y = tape.forward({"x": x})["y"]
    gradient = gradient_of_input(tape, x, np.ones_like(y))
    assert np.sum(gradient**2) * np.mean(x**2) == pytest.approx(np.sum(y**2), rel=1e-3)


def test_a_computed_gain_does_not_stop_the_pass():
    body = "r = ReduceMax<keepdims=0>(x, Others) y = BatchNormalization(x, r, Gain, Gain, Gain)"
    x = normal(2, 4, 5, 6)
    assert gradient_of_input(tape_of(body), x, np.ones_like(x)).all()
