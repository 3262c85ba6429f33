"""ONNX's own tests of single operators, run on the engine with no help from ONNX Runtime."""

import re
import warnings
from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as onnx_cases

from qtool.engine.coverage import CoverageCounter
from qtool.engine.importer import import_graph
from qtool.engine.lower import can_lower
from qtool.engine.ops.elementwise import ELEMENTWISE, SLOW, evaluate, is_plain
from qtool.engine.region import Region
from qtool.engine.rewrites import transformer
from qtool.engine.stage import SessionContext
from qtool.kernels import get_backend
from tests.engine.models import kernels_of, open_session


def cases_of(modules):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        start = len(onnx_cases._NodeTestCases)
        for module in modules.split():
            import_module(f"{onnx_cases.__name__}.{module}")
    return onnx_cases._NodeTestCases[start:]


def arrays(values):
    return [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
        for v in values
    ]


def feeds_of(case):
    names = [value.name for value in case.model.graph.input]
    return dict(zip(names, arrays(case.data_sets[0][0]), strict=True))


QUANTIZED_CASES = cases_of(
    "quantizelinear dequantizelinear dynamicquantizelinear qlinearconv qlinearmatmul "
    "matmulinteger convinteger"
)
INT8_CASES = [c for c in QUANTIZED_CASES if not re.search(r"e\dm\d|int(2|4|16)|blocked", c.name)]
LOW_BIT_CASES = [
    case
    for case in (*QUANTIZED_CASES, *cases_of("cast castlike"))
    if re.search("int4|blocked", case.name, re.IGNORECASE)
]
FLOAT_CASES = cases_of(
    """abs add and_ argmax attention batch_normalization bitshift bitwiseand bitwiseor
    ceil clip concat constantofshape cos
    cumsum depthtospace div elu equal erf exp expand flatten floor gather gatherelements
    gathernd gelu globalaveragepool greater hardsigmoid hardswish isnan layernormalization
    leakyrelu less log max min mish mod mul neg not_ or_ pad pow prelu rangeop reciprocal
    reducel2 reducemax reducemean reducemin reduceprod reducesum relu reshape resize round
    selu shape sigmoid sign sin size slice softmax softplus softsign split sqrt squeeze sub
    sum tanh tile transpose trilu unsqueeze where xor"""
)


def test_every_int8_operator_has_cases():
    assert {case.name.split("_")[1] for case in INT8_CASES} == {
        "convinteger",
        "dequantizelinear",
        "dynamicquantizelinear",
        "matmulinteger",
        "qlinearconv",
        "qlinearmatmul",
        "quantizelinear",
    }


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("case", INT8_CASES, ids=lambda case: case.name)
def test_int8_operator(case, backend):
    session, feeds = open_session(case.model, backend=backend), feeds_of(case)
    results = session.run(feeds).values()
    for actual, expected in zip(results, arrays(case.data_sets[0][1]), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    if "expanded" not in case.name:
        kernels = kernels_of(session, feeds)
        assert "onnxruntime" not in kernels
        assert any(not kernel.startswith("numpy") for kernel in kernels)


def test_every_low_bit_operator_has_cases():
    operators = {case.name.split("_")[1] for case in LOW_BIT_CASES}
    assert operators == {"cast", "castlike", "dequantizelinear", "quantizelinear"}


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("case", LOW_BIT_CASES, ids=lambda case: case.name)
def test_4_bit_or_blocked_operator(case, backend):
    session, feeds = open_session(case.model, backend=backend), feeds_of(case)
    (actual,), (expected,) = session.run(feeds).values(), arrays(case.data_sets[0][1])
    assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())
    assert "onnxruntime" not in kernels_of(session, feeds)


def lowerable_graph(case):
    """The case's graph if the engine would take all of it, else None."""
    graph = import_graph(case.model.graph, {"": case.model.opset_import[0].version})
    types = [graph.dtype(name) for name in (*graph.inputs, *graph.outputs)]
    if len(graph.nodes) != 1 or not all(t is not None and is_plain(t) for t in types):
        return None
    if graph.nodes[0].op == "LayerNormalization":
        del graph.outputs[1:]
    transformer.fuse_gelu(graph)
    transformer.fuse_layer_norm(graph)
    transformer.fuse_attention(graph)
    return graph if all(can_lower(graph, n) or n.op in SLOW for n in graph.nodes) else None


LOWERABLE = [(case, graph) for case in FLOAT_CASES if (graph := lowerable_graph(case))]


def test_most_float_cases_are_lowered():
    assert len(LOWERABLE) > 400


@pytest.mark.parametrize(("case", "graph"), LOWERABLE, ids=[case.name for case, _ in LOWERABLE])
def test_float_operator(case, graph):
    values, node = feeds_of(case), graph.nodes[0]
    results = []
    with np.errstate(all="ignore"):
        if node.op in ELEMENTWISE:
            results.append([evaluate(node.op, node.attrs, *map(values.get, node.inputs))])
        if node.op not in SLOW:
            context = SessionContext(get_backend(), (), CoverageCounter())
            Region(graph, graph.nodes, graph.outputs, context).run(values, None)
            results.append([values[name] for name in graph.outputs])
    for result in results:
        for actual, expected in zip(result, arrays(case.data_sets[0][1]), strict=False):
            rtol = 1e-2 if expected.dtype == np.float16 else case.rtol
            np.testing.assert_allclose(actual, expected, rtol, 1e-6, strict=True)
