"""Tiny sound files of every kind, for the fuzzers to damage."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from PIL import Image

import qtool

SAMPLES = 4

_CNN = """
<ir_version: 7, opset_import: ["": 11]>
cnn (float[N,3,8,8] x) => (float[N,4] y)
<int64[8] pads = {0,0,1,1,0,0,1,1}, float low = {0}, float high = {6}, int64[2] flat = {0,-1},
 float[4] twice = {1,1,2,2}, float[0] roi = {}>
{
    p = Pad (x, pads)
    a = Conv <strides = [2,2], kernel_shape = [3,3]> (p, w1, b1)
    n = BatchNormalization <epsilon = 0.001> (a, g, b2, mean, g)
    r = Clip (n, low, high)
    d = Conv <group = 8, pads = [1,1,1,1], dilations = [1,1]> (r, w2)
    s = Sigmoid (d)
    m = Mul (d, s)
    e = Add (m, r)
    u = Resize <mode = "nearest"> (e, roi, twice)
    k = MaxPool <kernel_shape = [2,2], strides = [2,2]> (u)
    c = Concat <axis = 1> (k, r)
    o = Conv (c, w3, b1)
    v = AveragePool <kernel_shape = [2,2]> (o)
    q = GlobalAveragePool (v)
    f = Reshape (q, flat)
    y = Gemm <transB = 1, alpha = 0.5> (f, w4, b4)
}"""
_TRANSFORMER = """
<ir_version: 9, opset_import: ["": 20]>
transformer (int64[N,5] input_ids) => (float[N,4] y)
<int64[4] split = {0,0,2,8}, int64[3] join = {0,0,16}, float root = {0.35}, int64 first = {0}>
{
    e = Gather (table, input_ids)
    n = LayerNormalization <axis = -1, epsilon = 0.00001> (e, g16, b16)
    p = MatMul (n, w5)
    b = Add (p, b16)
    h = Reshape (b, split)
    q = Transpose <perm = [0,2,1,3]> (h)
    k = Transpose <perm = [0,2,3,1]> (h)
    s = MatMul (q, k)
    z = Mul (s, root)
    a = Softmax <axis = -1> (z)
    c = MatMul (a, q)
    t = Transpose <perm = [0,2,1,3]> (c)
    j = Reshape (t, join)
    o = MatMul (j, w6)
    u = Gelu (o)
    r = Add (u, e)
    f = Gather <axis = 1> (r, first)
    y = MatMul (f, w7)
}"""
_CONTROL = """
<ir_version: 8, opset_import: ["": 17, "local": 1]>
control (float[N,16] x) => (float[N,4] y)
<int64 turns = {2}, bool yes = {1}, int64[1] size = {16}, float zero = {0}>
{
    ones = ConstantOfShape <value = float[1] {1}> (size)
    a = local.Dense (x, w5, ones)
    l = Loop (turns, yes, a) <body = turn (int64 i, bool go, float[N,16] h)
            => (bool again, float[N,16] next) {
        again = Identity (go)
        m = MatMul (h, w6)
        next = Tanh (m)
    }>
    top = ReduceMax <keepdims = 0> (l)
    up = Greater (top, zero)
    y = If (up) <then_branch = high () => (float[N,4] t) { t = MatMul (l, w7) },
                 else_branch = low () => (float[N,4] e) { e = MatMul (a, w7) }>
}
<domain: "local", opset_import: ["": 17]>
Dense (input, weight, bias) => (output) {
    product = Gemm (input, weight, bias)
    output = Relu (product)
}"""
_WEIGHTS = {
    "w1": (8, 3, 3, 3),
    "w2": (8, 1, 3, 3),
    "w3": (8, 16, 1, 1),
    "w4": (4, 8),
    "w5": (16, 16),
    "w6": (16, 16),
    "w7": (16, 4),
    "table": (20, 16),
    "b4": (4,),
    **dict.fromkeys(("b1", "b2", "g", "mean"), (8,)),
    **dict.fromkeys(("g16", "b16"), (16,)),
}
_RECIPES = (
    {"activations": "static"},
    {"activations": "dynamic"},
    {"format": "qoperator", "output_type": "uint8"},
)


@dataclass(frozen=True)
class Family:
    """A float model and what goes with it."""

    model: Path
    calibration: Path
    shards: list[Path]
    quantized: list[Path]
    data: list[Path]
    """The first is an .npz."""


def make_seeds(folder: Path) -> list[Family]:
    random = np.random.default_rng(0)
    return [
        _family(folder / "cnn", _CNN, random.random((SAMPLES, 3, 8, 8), np.float32)),
        _family(folder / "transformer", _TRANSFORMER, random.integers(0, 20, (SAMPLES, 5))),
        _family(folder / "control", _CONTROL, random.random((SAMPLES, 16), np.float32)),
    ]


def _family(folder: Path, text: str, samples: np.ndarray) -> Family:
    folder.mkdir(parents=True)
    model, random = onnx.parser.parse_model(text), np.random.default_rng(1)
    for name, shape in _WEIGHTS.items():
        if f" {name}," in text or f" {name})" in text or f"({name}," in text:
            weight = random.normal(1 if name[0] == "g" else 0, 0.2, shape).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(weight, name))
    onnx.save(model, path := folder / "model.onnx")
    data = _data_files(folder, model.graph.input[0].name, samples)
    family = Family(
        path,
        folder / "model.calib",
        [folder / f"{index}.calib" for index in (1, 2)],
        [folder / f"int8-{index}.onnx" for index in range(len(_RECIPES))],
        data,
    )
    qtool.calibrate(path, data[0], family.calibration)
    for index, shard in enumerate(family.shards, 1):
        qtool.calibrate(path, data[0], shard, shard=(index, 2))
    for output, recipe in zip(family.quantized, _RECIPES, strict=True):
        qtool.quantize(path, output, calibration=family.calibration, **recipe)
    return family


def _data_files(folder: Path, name: str, samples: np.ndarray) -> list[Path]:
    arrays = {name: samples, "labels": np.arange(SAMPLES)}
    files = [folder / "data.npz", folder / "packed.npz", folder / "data.npy"]
    np.savez(files[0], **arrays)
    np.savez_compressed(files[1], **arrays)
    np.save(files[2], samples)
    if samples.ndim == 4:
        files += [folder / "image.png", folder / "image.jpg"]
        for path in files[-2:]:
            Image.fromarray((samples[0].T * 255).astype(np.uint8)).save(path)
    elif samples.dtype.kind == "f":
        header = [*(f"f{index}" for index in range(samples.shape[1])), "label"]
        rows = [[*np.round(row.tolist(), 3).tolist(), label] for label, row in enumerate(samples)]
        files += [folder / "table.csv", folder / "table.jsonl"]
        files[-2].write_text("\n".join(",".join(map(str, row)) for row in [header, *rows]))
        records = (dict(zip(header, row, strict=True)) for row in rows)
        files[-1].write_text("\n".join(map(json.dumps, records)))
    return files
