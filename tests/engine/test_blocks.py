"""Block-quantized layers in both spellings, and 4-bit or blocked activations."""

import gc
import weakref

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from qtool.engine.importer import import_graph
from qtool.engine.survey import decoded_graph, integer_layers
from qtool.errors import QtoolError
from qtool.kernels import get_backend
from tests.engine.models import (
    codes,
    compare,
    floats,
    kernels_of,
    open_session,
    oracle,
    parse,
    sqnr_db,
)

COLUMNS = 40


def halves(*shape):
    return (np.abs(floats(*shape, seed=5)) / 100 + 0.001).astype(np.float16)


def nbits(depth, bits=4, size=32, zero=True):
    """The operator with its attributes, and its constants."""
    blocks = -(-depth // size)
    constants = {"w": codes(COLUMNS, blocks, size * bits // 8), "h": halves(COLUMNS, blocks)}
    if zero:
        constants["z"] = codes(COLUMNS, -(-blocks * bits // 8))
    attrs = f"K = {depth}, N = {COLUMNS}, bits = {bits}, block_size = {size}, accuracy_level = 4"
    return f"com.microsoft.MatMulNBits <{attrs}>", constants


def assert_one_block_kernel(model, feeds, *, fused=False):
    """ONNX Runtime's MatMulNBits needs `fused`: with the scales' Cast unfolded it gives zeros."""
    session = open_session(model)
    actual = session.run(feeds)["y"]
    assert sqnr_db(oracle(model, feeds, fused=fused)["y"], actual) > 37
    assert session.coverage().int8_macs == session.coverage().total_macs
    assert session.coverage().total_macs == feeds["x"].size * COLUMNS
    (kernel,) = kernels_of(session, feeds)
    assert kernel.startswith("block_gemm")
    reference = open_session(model, backend="reference").run(feeds)["y"]
    np.testing.assert_array_equal(actual, reference, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.uint4, ml_dtypes.int4, np.uint8, np.int8])
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize(("depth", "size"), [(64, 16), (75, 32), (300, 128), (100, 256)])
def test_dequantize_and_matmul(dtype, zero, depth, size):
    grid = -(-depth // size), COLUMNS
    model = parse(
        f"""(float[2,3,{depth}] x) => (float[] y) {{ s = Cast <to = 1> (h)
            real = DequantizeLinear <axis = 0, block_size = {size}> (w, s{", z" * zero})
            scaled = Mul (x, m) product = MatMul (scaled, real) y = Add (product, b) }}""",
        opset=21,
        w=codes(depth, COLUMNS).astype(dtype),
        h=halves(*grid),
        z=codes(*grid).astype(dtype),
        m=1 + floats(depth) / 4,
        b=floats(COLUMNS),
    )
    assert_one_block_kernel(model, {"x": floats(2, 3, depth)})


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize(("depth", "size"), [(64, 16), (75, 32), (300, 128), (100, 256)])
def test_matmul_nbits(bits, zero, depth, size):
    op, constants = nbits(depth, bits, size, zero)
    model = parse(
        f"""(float[5,{depth}] x) => (float[] y) {{ s = Cast <to = 1> (h)
            y = {op} (x, w, s, {"z" if zero else '""'}, "", b) }}""",
        b=floats(COLUMNS),
        **constants,
    )
    assert_one_block_kernel(model, {"x": floats(5, depth)}, fused=True)


def test_a_row_does_not_depend_on_the_others():
    op, constants = nbits(96)
    text = f"(float[n,96] x) => (float[] y) {{ s = Cast <to = 1> (h) y = {op} (x, w, s, z) }}"
    session, x = open_session(parse(text, **constants)), floats(11, 96)
    x[3] *= 1000
    alone = [session.run({"x": row[None]})["y"] for row in x]
    np.testing.assert_array_equal(session.run({"x": x})["y"], np.concatenate(alone))
    assert session.run({"x": x[:0]})["y"].shape == (0, COLUMNS)


def test_float16_activations_and_a_quantizer_after_the_layer():
    op, constants = nbits(64)
    model = parse(f"(float16[3,64] x) => (float16[] y) {{ y = {op} (x, w, h, z) }}", **constants)
    compare(model, {"x": floats(3, 64).astype(np.float16)}, steps=3, atol=0.03)
    model = parse(
        f"""(float[3,64] x) => (uint8[] y) {{ s = Cast <to = 1> (h) p = {op} (x, w, s, z)
            y = QuantizeLinear (p, step, middle) }}""",
        step=0.02,
        middle=np.uint8(128),
        **constants,
    )
    compare(model, {"x": floats(3, 64)}, steps=1, atol=1, fused=True)


@pytest.mark.parametrize("inputs", ["real_zeros", "z, groups"])
def test_other_forms_of_matmul_nbits_keep_a_float_input(inputs):
    op, constants = nbits(64)
    model = parse(
        f"""(float[3,64] x) => (float[] y) {{ s = Cast <to = 1> (h)
            y = {op} (x, w, s, {inputs}) }}""",
        real_zeros=floats(COLUMNS, 2) + 8,
        groups=np.arange(64, dtype=np.int32) % 2,
        **constants,
    )
    assert compare(model, {"x": floats(3, 64)}).coverage().int8_macs == 0


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8])
def test_blocks_of_another_size_go_to_an_island(dtype):
    model = parse(
        """(float[3,256] x) => (float[] y) {
            real = DequantizeLinear <axis = 0, block_size = 8> (w, s)
            y = MatMul (x, real) }""",
        opset=21,
        w=codes(256, COLUMNS).astype(dtype),
        s=halves(32, COLUMNS).astype(np.float32),
    )
    assert compare(model, {"x": floats(3, 256)}).coverage().int8_macs == 0


def test_weights_that_do_not_fit_are_the_models_fault():
    op, constants = nbits(64)
    constants["h"] = halves(COLUMNS, 3)
    text = f"(float[3,64] x) => (float[] y) {{ s = Cast <to = 1> (h) y = {op} (x, w, s, z) }}"
    with pytest.raises(QtoolError):
        open_session(parse(text, **constants)).run({"x": floats(3, 64)})


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("depth", [64, 75])
def test_branches_and_a_tied_table_share_one_packed_copy(bits, depth, monkeypatch):
    op, constants = nbits(depth, bits)
    branch = """{0} () => (float[] y{0}, uint8[] rows{0}) {{ s{0} = Cast <to = 1> (h)
        y{0} = {1} (x, w, s{0}, z) rows{0} = Gather (w, ids) }}"""
    model = parse(
        f"""(float[3,{depth}] x, int64[2,2] ids, bool c) => (float[] y, uint8[] rows, uint8[] high)
        {{ y, rows = If <then_branch = {branch.format("a", op)},
                         else_branch = {branch.format("b", op)}> (c)
           outer = Gather (w, ids) high = BitShift <direction = "RIGHT"> (outer, four) }}""",
        four=np.uint8(4),
        **constants,
    )
    backend, packed, tables = get_backend(), [], []
    pack = backend.block_gemm

    def imported(*args):
        graph = import_graph(*args)
        graph.constants["w"] = constants["w"].copy()
        tables.append(weakref.ref(graph.constants["w"]))
        return graph

    monkeypatch.setattr(backend, "block_gemm", lambda weights: packed.append(1) or pack(weights))
    monkeypatch.setattr("qtool.engine.importer.import_graph", imported)
    session = open_session(model)
    gc.collect()
    assert len(packed) == 1
    assert [table() for table in tables] == [None]
    for condition in (False, True):
        ids = np.array([[0, 39], [-2, 17]])
        feeds = {"x": floats(3, depth), "ids": ids, "c": np.array(condition)}
        actual, expected = session.run(feeds), oracle(model, feeds, fused=True)
        assert sqnr_db(expected["y"], actual["y"]) > 37
        for name in ("rows", "high"):
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)
        assert "onnxruntime" not in kernels_of(session, feeds)
    assert session.coverage().int8_mac_fraction == 1
    with pytest.raises(QtoolError, match="Index 40"):
        session.run({**feeds, "ids": ids + 1})


def test_branches_share_an_outer_dequantize():
    branch = "{0} () => (float[] y{0}) {{ y{0} = MatMul (x, real) }}"
    model = parse(
        f"""(float[3,64] x, bool c) => (float[] y) {{ s = Cast <to = 1> (h)
            real = DequantizeLinear <axis = 0, block_size = 32> (w, s)
            y = If <then_branch = {branch.format("a")},
                    else_branch = {branch.format("b")}> (c) }}""",
        opset=21,
        w=codes(64, COLUMNS, dtype=np.int8),
        h=halves(2, COLUMNS),
    )
    assert_one_block_kernel(model, {"x": floats(3, 64), "c": np.array(True)})


@pytest.mark.parametrize(("read", "steps"), [("q", 2), ("moved", None)])
def test_4_bit_activations_never_cross_into_an_island(read, steps):
    model = parse(
        f"""(float[6,6] x) => (float[] y) {{ q = QuantizeLinear <block_size = 4> (x, s, z)
            moved = Transpose (q) y = DequantizeLinear <block_size = 4> ({read}, s, z) }}""",
        opset=21,
        s=halves(6, 2).astype(np.float32) * 30,
        z=codes(6, 2).astype(ml_dtypes.int4),
    )
    compare(model, {"x": floats(6, 6)}, steps=steps)


@pytest.mark.parametrize(("code", "low"), [(21, 0), (22, -8)])
def test_a_cast_to_4_bits_rounds_like_onnx_runtime(code, low):
    text = f"(float[n] x) => (float[] y) {{ q = Cast <to = {code}> (x) y = Cast <to = 1> (q) }}"
    compare(parse(text, opset=21), {"x": np.arange(low, low + 15, 0.25, np.float32)}, steps=2)


@pytest.mark.parametrize("spelling", ["standard", "contrib"])
def test_the_survey_sees_a_block_layer_and_its_float_weights(spelling):
    op, constants = nbits(75)
    layer = f"y = {op} (x, w, s, z)"
    if spelling == "standard":
        layer = "real = DequantizeLinear <axis = 0, block_size = 32> (w, s) y = MatMul (x, real)"
        constants = {"w": codes(75, COLUMNS).astype(ml_dtypes.int4), "h": halves(3, COLUMNS)}
    text = f"(float[75,75] x) => (float[] y) {{ s = Cast <to = 1> (h) {layer} }}"
    model = parse(text, opset=21, **constants)
    model.graph.node[-1].name = "layer"
    assert list(integer_layers(ir.serde.deserialize_model(model))) == [("layer", None)]
    graph = decoded_graph(ir.serde.deserialize_model(model))
    (node,) = graph.nodes
    assert (node.op, node.name, node.attrs["weights"].bits) == ("qtool:BlockMatMul", "layer", 4)
    expected = open_session(model).run({"x": np.eye(75, dtype=np.float32)})["y"]
    np.testing.assert_allclose(graph.array(node.inputs[1]), expected, rtol=1e-6)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zero", [False, True])
def test_a_table_in_blocks_needs_no_island(bits, zero):
    op = f"com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 16>"
    model = parse(
        f"(int64[2,2] ids) => (float[] y) {{ y = {op} (w, ids, s{', z' * zero}) }}",
        w=codes(9, 48 * bits // 8),
        s=floats(9, 3),
        z=codes(9, -(-3 * bits // 8)),
    )
    compare(model, {"ids": np.array([[0, 8], [-2, 3]])}, steps=1)
