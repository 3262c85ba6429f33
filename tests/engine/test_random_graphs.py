"""On random quantized models, each operator is within one code of ONNX Runtime's."""

import os

import numpy as np
import onnx
import pytest

import qtool
from tests.engine.models import floats, open_session, oracle
from tests.engine.random_graphs import RandomNet

SEEDS = range(int(os.environ.get("QTOOL_TEST_GRAPHS", "24")))
RECIPES = [{}, {"format": "qoperator"}, {"activations": "static"}, {"target": "tensorrt"}]
MAKE_CODES = ("QuantizeLinear", "QLinearConv", "QLinearMatMul", "DynamicQuantizeLinear")


def with_codes_exposed(model):
    """A copy whose outputs include every quantized activation."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [node.output[0] for node in model.graph.node if node.op_type in MAKE_CODES]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return exposed, names


def with_codes_fed(exposed, codes):
    """A copy in which every reader of a quantized activation gets it from a new input."""
    cut = onnx.ModelProto.FromString(exposed.SerializeToString())
    for node in cut.graph.node:
        node.input[:] = [f"{name}_fed" if name in codes else name for name in node.input]
    for name, array in codes.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        cut.graph.input.append(
            onnx.helper.make_tensor_value_info(f"{name}_fed", dtype, array.shape)
        )
    return cut, {f"{name}_fed": array for name, array in codes.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, tmp_path):
    net = RandomNet(seed)
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(net.model(), source)
    samples = floats(16, *net.input_shape, seed=seed)
    qtool.quantize(source, path, data={"x": samples}, **RECIPES[seed % len(RECIPES)])
    model, feeds, output = onnx.load(path), {"x": samples[:3]}, net.output[0]
    exposed, names = with_codes_exposed(model)
    assert names

    expected = oracle(exposed, feeds, fused=True)
    cut, fed = with_codes_fed(exposed, {name: expected[name] for name in names})
    actual = open_session(cut).run(feeds | fed)
    for name in names:
        assert np.abs(actual[name].astype(int) - expected[name]).max() <= 1, name
    np.testing.assert_allclose(actual[output], expected[output], rtol=1e-4, atol=1e-4)

    # Exposed tensors cannot be fused away, so this shows that fusion changes no bit.
    session = qtool.Session(path)
    whole = session.run(feeds)[output]
    np.testing.assert_array_equal(whole, open_session(exposed).run(feeds)[output])
    np.testing.assert_array_equal(
        whole, qtool.Session(path, backend="reference").run(feeds)[output]
    )
    assert session.coverage().int8_macs > 0
