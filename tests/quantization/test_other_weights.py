"""Weights that no integer operator multiplies, and weights that must be stored only once."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.quantization.kit import kernel, matrix, normal, quantized

node = helper.make_node


def model_of(nodes, data, constants, output_shape, opset=17):
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]]
        )
        for name, x in data.items()
    ]
    stored = [
        helper.make_tensor(
            n,
            helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype),
            np.shape(x),
            np.asarray(x).tobytes(),
            raw=True,
        )
        for n, x in constants.items()
    ]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", *output_shape])
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "test", inputs, [output], stored)
    return helper.make_model(graph, opset_imports=imports, ir_version=9), data


def size_ratio(result):
    return result.report.models.size_ratio


def recurrent(op_type, gates):
    nodes = [
        node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        node(
            op_type,
            ["steps", "w", "r"],
            ["", "last"],
            "cell",
            hidden_size=96,
            direction="bidirectional",
        ),
        node("Transpose", ["last"], ["y"], perm=[1, 0, 2]),
    ]
    # The backward direction is far quieter, so it needs scales of its own.
    weights = np.stack([kernel(gates * 96, 64), kernel(gates * 96, 64, seed=1) / 50])
    feedback = np.stack([kernel(gates * 96, 96), kernel(gates * 96, 96, seed=1)]) / 2
    return model_of(nodes, {"x": normal(32, 6, 64)}, {"w": weights, "r": feedback}, [2, 96])


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_both_weights_of_a_recurrent_cell_are_stored_in_8_bits(tmp_path, op_type, gates):
    result = quantized(tmp_path, *recurrent(op_type, gates))
    assert (result.treatments, result.layers["cell"].weights) == (
        ["weight_only"],
        gates * 192 * 160,
    )
    assert size_ratio(result) < 0.29
    ((expected, stock, _),) = result.outputs()
    quiet = expected[:, 1]
    assert np.square(stock[:, 1] - quiet).sum() < 1e-3 * np.square(quiet).sum()
    assert result.sqnr_db() > 38
    assert not {"Cast", "Mul"} & set(result.fused_ops), "they are computed once, at loading"


def test_a_stack_of_experts_is_looked_up_in_8_bits(tmp_path):
    nodes = [
        node("Gather", ["experts", "choice"], ["chosen"], "pick"),
        node("MatMul", ["x", "chosen"], ["y"]),
    ]
    data = {"x": normal(32, 4, 64), "choice": np.arange(32) % 6}
    result = quantized(tmp_path, *model_of(nodes, data, {"experts": normal(6, 64, 64)}, [4, 64]))
    assert result.layers["pick"].treatment == "weight_only"
    assert (size_ratio(result) < 0.29, result.sqnr_db() > 42) == (True, True)


def test_the_weights_inside_a_fused_operator_are_stored_in_8_bits(tmp_path):
    gains = np.ones(64, np.float32)
    inputs = ["ids", "", "words", "places", "", "gain", "gain"]
    nodes = [node("EmbedLayerNormalization", inputs, ["y", "lengths"], domain="com.microsoft")]
    constants = {"words": normal(2000, 64), "places": normal(8, 64), "gain": gains}
    data = {"ids": np.random.default_rng(0).integers(0, 2000, (32, 8), np.int32)}
    result = quantized(tmp_path, *model_of(nodes, data, constants, [8, 64]))
    assert (size_ratio(result) < 0.28, result.sqnr_db() > 46) == (True, True)


def test_a_plan_of_the_first_release_keeps_a_recurrent_cell_float(tmp_path):
    model, data = recurrent("LSTM", 4)
    model.graph.node[-1].output[0] = "states"
    model.graph.node.append(node("MatMul", ["states", "head"], ["y"], "head"))
    model.graph.initializer.append(
        helper.make_tensor("head", TensorProto.FLOAT, (96, 96), matrix(96, 96))
    )
    layers = [
        {"name": "cell", "op_type": "LSTM", "treatment": "float"},
        {"name": "head", "op_type": "MatMul", "treatment": "static"},
    ]
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"format": "qtool-plan", "version": 1, "layers": layers}))
    assert quantized(tmp_path, model, data, plan=plan).treatments == ["float", "static"]


def test_a_plan_that_does_not_list_a_stack_of_experts_keeps_it_float(tmp_path):
    nodes = [
        node("Gather", ["experts", "choice"], ["chosen"], "pick"),
        node("MatMul", ["x", "w"], ["h"], "first"),
        node("MatMul", ["h", "chosen"], ["y"], "second"),
    ]
    data = {"x": normal(32, 4, 64), "choice": np.arange(32) % 6}
    built = model_of(nodes, data, {"experts": normal(6, 64, 64), "w": matrix(64, 64)}, [4, 64])
    layers = [
        {"name": name, "op_type": "MatMul", "treatment": treatment}
        for name, treatment in (("first", "static"), ("second", "float"))
    ]
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"format": "qtool-plan", "version": 1, "layers": layers}))
    assert quantized(tmp_path, *built, plan=plan).treatments == ["float", "static"]


def test_a_table_that_both_branches_transpose_is_stored_once(tmp_path):
    def branch(name):
        nodes = [
            node("Gather", ["table", "ids"], [f"{name}_rows"]),
            node("Transpose", ["table"], [f"{name}_turned"]),
            node("MatMul", [f"{name}_rows", f"{name}_turned"], [name]),
        ]
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4, 800])
        return helper.make_graph(nodes, name, [], [result])

    nodes = [
        node("ReduceMin", ["ids"], ["least"], keepdims=0),
        node("Less", ["least", "zero"], ["never"]),
        node("If", ["never"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    data = {"ids": np.random.default_rng(0).integers(0, 800, (32, 4))}
    constants = {"table": kernel(800, 128), "zero": np.int64(0)}
    result = quantized(tmp_path, *model_of(nodes, data, constants, [4, 800]))
    assert "float" not in result.treatments
    assert (size_ratio(result) < 0.31, result.sqnr_db() > 34) == (True, True)


def test_a_shared_kernel_with_uneven_outputs_has_one_set_of_codes(tmp_path):
    nodes = [node("Conv", ["x", "w"], [f"c{n}"], strides=[n]) for n in (2, 3, 5)]
    nodes += [node("Neg", [f"c{n}"], [f"n{n}"]) for n in (2, 3, 5)]
    nodes.append(node("Concat", ["n2", "n3", "n5"], ["y"], axis=2))
    weights = kernel(32, 4, 64) * np.logspace(-1, 1, 32, dtype=np.float32)[:, None, None]
    result = quantized(
        tmp_path, *model_of(nodes, {"x": normal(32, 4, 94)}, {"w": weights}, [32, 34])
    )
    assert sum(x.size == weights.size for x in result.constants.values()) == 1
    assert result.report.outputs["y"].worst_channel_sqnr_db > 30


def test_a_very_wide_input_gets_no_map_that_outweighs_its_weights(tmp_path):
    x = normal(64, 4096) * np.logspace(-1, 1, 4096, dtype=np.float32)
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    result = quantized(tmp_path, *model_of(nodes, {"x": x}, {"w": matrix(4096, 8)}, [8]))
    assert size_ratio(result) < 0.28


def test_channel_maps_are_stored_as_two_bytes_a_channel(tmp_path):
    x = normal(64, 128) * np.logspace(-1, 1, 128, dtype=np.float32)
    weights = matrix(128, 64) / x.std(0)[:, None]
    result = quantized(
        tmp_path, *model_of([node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": weights}, [64])
    )
    (maps,) = (p.value for p in result.model.metadata_props if p.key == "qtool.channel_maps")
    assert 128 * 2 < len(maps) < 128 * 7


@pytest.mark.parametrize(
    "attributes", [{"ceil_mode": 1, "count_include_pad": 1}, {"dilations": [2, 2]}], ids=str
)
def test_a_pool_that_onnx_runtime_would_fuse_wrongly_stays_float(tmp_path, attributes):
    nodes = [
        node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        node("Relu", ["c"], ["r"]),
        node(
            "AveragePool",
            ["r"],
            ["p"],
            kernel_shape=[3, 3],
            strides=[2, 2],
            pads=[1] * 4,
            **attributes,
        ),
        node("Conv", ["p", "v"], ["y"], pads=[1] * 4),
    ]
    constants = {"w": kernel(16, 16, 3, 3), "v": kernel(16, 16, 3, 3, seed=1)}
    side = 5 if "ceil_mode" in attributes else 3
    built = model_of(nodes, {"x": normal(32, 16, 8, 8)}, constants, [16, side, side], opset=19)
    result = quantized(tmp_path, *built)
    assert (result.fused_ops["QLinearConv"], result.sqnr_db() > 33) == (2, True)
