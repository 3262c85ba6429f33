"""Operators and patterns, each of which turns the image `a` into `z`.

The simulator is slow to load a model, so many of them share one, with an output each.
"""

import re

import numpy as np

from tests.engine.models import parse
from tests.quantization.kit import kernel, normal

_POSITIVE = "m = Abs(a) p = Add(m, half)"
_CURVES = (
    "Abs Atan Cos Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Selu Sigmoid Sin Softmax "
    "LogSoftmax Softplus Tanh"
)

OPERATORS = {
    **{op: f"z = {op}(a)" for op in _CURVES.split()},
    **{op: f"{_POSITIVE} z = {op}(p)" for op in ("Log", "Reciprocal", "Sqrt")},
    **{op: f"t = Tanh(a) z = {op}(a, t)" for op in ("Add", "Max", "Min", "Mul", "Sub", "Sum")},
    **{op: f"z = {op}(a, last)" for op in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")},
    **{op: f"z = {op}(a)" for op in ("GlobalAveragePool", "GlobalMaxPool")},
    **{op: f"z = {op}<blocksize=2>(a)" for op in ("DepthToSpace", "SpaceToDepth")},
    "AveragePool": "z = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)",
    "BatchNormalization": "z = BatchNormalization(a, G, B, B, G)",
    "Concat": "t = Tanh(a) z = Concat<axis=1>(a, t)",
    "ConvTranspose": "z = ConvTranspose<strides=[2,2]>(a, K2)",
    "Div": f"{_POSITIVE} z = Div(a, p)",
    "Exp": "t = Tanh(a) z = Exp(t)",
    "Gather": "z = Gather<axis=1>(a, picks)",
    "InstanceNormalization": "z = InstanceNormalization(a, G, B)",
    "LayerNormalization": "z = LayerNormalization(a, G)",
    "MatMul": "t = Tanh(a) z = MatMul(a, t)",
    "MaxPool": "z = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)",
    "PRelu": "z = PRelu(a, half)",
    "Pad": 'z = Pad<mode="reflect">(a, around)',
    "Pow": "z = Pow(a, two)",
    "Resize": 'z = Resize<mode="linear">(a, "", twice)',
    "Slice": "z = Slice(a, first, last, first)",
    "Transpose": "z = Transpose<perm=[0,2,3,1]>(a)",
}

_WINDOW = "kernel_shape=[3,3], strides=[2,2]"

# Written plainly, each of these is wrong on the simulator at some width, or does not load.
PITFALLS = {
    "clip_above_zero": "z = Clip(a, half, two)",
    "clip_below_zero": "z = Clip(a, minus_two, minus_half)",
    "min_then_max": "m = Min(a, two) z = Max(half, m)",
    "relu_of_a_shared_result": "r = Relu(a) c = Conv(r, K1) z = Add(c, a)",
    "hard_sigmoid_moved": "h = HardSigmoid(a) z = Transpose<perm=[0,1,3,2]>(h)",
    "average_past_the_edge": f"z = AveragePool<{_WINDOW}, pads=[1,1,1,1], ceil_mode=1>(a)",
    "average_with_counted_zeros": (
        f"z = AveragePool<{_WINDOW}, pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(a)"
    ),
    "average_of_five": "z = AveragePool<kernel_shape=[5,5], strides=[2,2], pads=[2,2,2,2]>(a)",
    "average_kept_in_size": 'z = AveragePool<kernel_shape=[4,4], auto_pad="SAME_LOWER">(a)',
    "average_of_padding": "p = Pad(a, after) z = GlobalAveragePool(p)",
    "window_in_the_padding": (
        "z = MaxPool<kernel_shape=[3,1], strides=[3,1], pads=[1,0,1,0], ceil_mode=1>(a)"
    ),
    "output_padding": "z = ConvTranspose<strides=[2,2], output_padding=[1,1]>(a, K2)",
    "grouped_output_padding": (
        "z = ConvTranspose<group=8, strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(a, D)"
    ),
    "strided_and_dilated": "z = Conv<group=8, strides=[2,2], dilations=[2,2]>(a, D)",
    "fractional_resize": 'z = Resize<mode="linear">(a, "", uneven)',
    "nearest_by_centres": 'z = Resize<mode="nearest">(a, "", uneven)',
    "pruned_filters": "z = Conv(a, pruned, B)",
    "empty_part": "e = Slice(a, first, first, first) z = Concat<axis=1>(e, a)",
    "wide_layer_of_one_tap": "w = Conv(a, wide) r = Relu(w) z = Conv<group=264>(r, gains)",
}

_CONSTANTS = {
    "K1": kernel(8, 8, 1, 1),
    "K2": kernel(8, 8, 2, 2),
    "D": kernel(8, 1, 3, 3),
    "G": np.linspace(0.5, 1.5, 8),
    "B": normal(8, std=0.2),
    "pruned": kernel(8, 8, 1, 1) * np.float32([0, 1e-7, 1, 1, 1, 1, 1, 1]).reshape(8, 1, 1, 1),
    "wide": kernel(264, 8, 1, 1),
    "gains": np.linspace(0.5, 1.5, 264).reshape(-1, 1, 1, 1),
    "half": 0.5,
    "two": 2.0,
    "minus_half": -0.5,
    "minus_two": -2.0,
    "first": [1],
    "last": [-1],
    "picks": [5, 0, 2],
    "around": [0, 0, 1, 1, 0, 0, 1, 1],
    "after": [0, 0, 0, 0, 0, 0, 1, 1],
    "twice": [1.0, 1, 2, 2],
    "uneven": [1.0, 1, 1.3, 0.7],
}


def side_by_side(branches):
    """A model in which each branch reads a Conv of its own, and its samples."""
    lines, constants = [], {}
    for number, (name, body) in enumerate(branches.items()):
        constants[f"W{number}"] = kernel(8, 8, 1, 1, seed=number)
        own = re.sub(r"(?<![\w.])([a-z])(?![\w.])", rf"\g<1>{number}", body)
        lines.append(f"a{number} = Conv(x, W{number}) {own} of_{name} = Identity(z{number})")
    text = "\n".join(lines)
    constants |= {name: x for name, x in _CONSTANTS.items() if re.search(rf"\b{name}\b", text)}
    outputs = ", ".join(f"float[?,?,?,?] of_{name}" for name in branches)
    model = parse(f"(float[N,8,8,8] x) => ({outputs}) {{ {text} }}", 20, **constants)
    return model, {"x": normal(12, 8, 8, 8)}
