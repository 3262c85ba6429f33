"""What the float model stores compactly, the quantized one does too."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from qtool.graph.layers import find_layers
from tests.engine.models import parse
from tests.graph.test_normalise import normalised
from tests.quantization.kit import kernel, matrix, normal, quantized

DATA = {"x": normal(8, 256, 64)}
CONSTANTS = {
    "row": normal(1, 64),
    "grid": [256, 64],
    "repeats": [256, 1],
    "picks": np.arange(256, dtype=np.int32) % 4,
    "few": normal(4, 64),
    "codes": np.arange(256 * 64).reshape(256, 64).astype(np.int8),
    "half": normal(256, 64).astype(np.float16),
    "whole": normal(64, 256),
    "step": 0.01,
    "zero": 0.0,
    "end": 163.835,
}


def size_ratio(result):
    return result.path.stat().st_size / result.source.ByteSize()


def with_table(table, opset):
    words = table.replace("(", " ").replace(")", " ").replace(",", " ").split()
    text = (
        f"(float[N,256,64] x) => (float[N,256,64] y) {{ {table} a = Add(x, t) y = MatMul(a, W) }}"
    )
    return parse(
        text, opset, W=matrix(64, 64), **{n: x for n, x in CONSTANTS.items() if n in words}
    )


@pytest.mark.parametrize(
    ("table", "opset"),
    [
        ("t = Expand(row, grid)", 17),
        ("t = Tile(row, repeats)", 17),
        ("c = ConstantOfShape(grid) t = Add(c, row)", 17),
        ("r = Range(zero, end, step) s = Sin(r) t = Reshape(s, grid)", 17),
        ("t = Gather(few, picks)", 17),
        ("c = Cast<to=1>(codes) t = Mul(c, step)", 17),
        ("t = Cast<to=1>(half)", 17),
        ("c = Cast<to=1>(half) l, r = Split<axis=1>(c) t = Concat<axis=1>(r, l)", 17),
        ("u = Transpose(whole) m = Mul(x, u) v = Reshape(whole, grid) t = Mul(m, v)", 17),
        ("e = Expand(row, grid) t = Unsqueeze<axes=[0]>(e)", 11),
    ],
)
def test_a_folded_constant_takes_no_more_room(tmp_path, table, opset):
    result = quantized(tmp_path, with_table(table, opset), DATA)
    assert size_ratio(result) < 1
    assert result.sqnr_db() > 30


def test_a_constant_that_folding_makes_smaller_stays_folded(tmp_path):
    table = "u = Transpose(whole) t = ReduceMean<axes=[0]>(u)"
    assert not {"Transpose", "ReduceMean"} & set(
        quantized(tmp_path, with_table(table, 17), DATA).ops
    )


def test_a_weight_that_is_expanded_from_a_row_gets_no_codes(tmp_path):
    text = """(float[N,64] x) => (float[N,1024] y) {
        V = Tile(column, repeats) h = MatMul(x, W) y = MatMul(h, V) }"""
    model = parse(text, W=matrix(64, 64), column=normal(64, 1), repeats=[1, 1024])
    result = quantized(tmp_path, model, {"x": normal(24, 64)})
    assert size_ratio(result) < 1
    assert result.sqnr_db() > 30


def test_float16_weights_that_are_left_out_stay_float16(tmp_path):
    text = """(float16[N,32,4,4] x) => (float16[N,8,2,2] y) {
        c = Conv(x, W) n = Mul(c, gain) y = Conv(n, V) }"""
    constants = {"W": kernel(64, 32, 3, 3), "gain": normal(64, 1, 1), "V": kernel(8, 64, 1, 1)}
    model = parse(text, **{name: x.astype(np.float16) for name, x in constants.items()})
    model.graph.node[0].name = "first"
    data = {"x": normal(24, 32, 4, 4).astype(np.float16)}
    result = quantized(tmp_path, model, data, exclude=["first"])
    large = [x for x in result.constants.values() if x.size > 1000]
    assert [x.dtype for x in large] == [np.float16]
    assert result.sqnr_db() > 30


@pytest.mark.parametrize(
    "step",
    [
        "c{i} = Conv(h{i}, K) h{j} = Mul(c{i}, G{i})",
        "T{i} = Transpose(W) h{j} = MatMul(h{i}, T{i})",
        "h{j} = MatMul(W, h{i})",
        'h{j} = Einsum<equation="abc,dc->abd">(h{i}, W)',
    ],
)
def test_a_shared_weight_is_not_copied_for_each_reader(tmp_path, step):
    body = " ".join(step.format(i=i, j=i + 1) for i in range(5))
    gains = {f"G{i}": normal(32, 1, seed=i) for i in range(5)}
    text = f"(float[N,32,32] h0) => (float[N,32,32] h5) {{ {body} }}"
    model = parse(text, W=matrix(32, 32), K=kernel(32, 32, 1), **gains)
    layers = find_layers(normalised(tmp_path, model)[1])
    assert (len(layers), len({layer.value for layer in layers})) == (5, 1)


def test_sparse_constants_and_their_codes_stay_sparse(tmp_path):
    model = parse(
        """(float[N,256] x) => (float[N,256,256] y) {
            h = MatMul(x, W) u = Unsqueeze(h, one) y = Add(u, T) }""",
        one=[1],
    )
    for seed, name in enumerate("WT"):
        places = np.flatnonzero(normal(256, 256, seed=seed) > 2)
        values, indices = (
            numpy_helper.from_array(normal(len(places)), name),
            numpy_helper.from_array(places),
        )
        model.graph.sparse_initializer.append(
            helper.make_sparse_tensor(values, indices, [256, 256])
        )
    result = quantized(tmp_path, model, {"x": normal(24, 256)})
    stored = [n.attribute[0].sparse_tensor for n in result.model.graph.node if not n.input]
    assert sorted(numpy_helper.to_array(x.values).itemsize for x in stored) == [1, 4]
    assert max(x.size for x in result.constants.values()) <= 256
    assert "QGemm" in result.fused_ops
    assert result.sqnr_db() > 30
    assert "qtool.sparse" not in {entry.key for entry in onnx.load(result.path).metadata_props}
