"""Some of a model's nodes, run by themselves."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnxruntime as ort

from qtool.errors import QtoolError
from qtool.graph.edit import bodies_of
from qtool.graph.save import open_in_ort
from qtool.graph.shapes import forget_shapes
from qtool.resources import Resources
from qtool.runtime import OrtSession
from qtool.signature import Array


def open_part(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    fed: Mapping[str, Array],
    outputs: Sequence[ir.Value],
    resources: Resources,
) -> OrtSession:
    """`fed` is an example of the part's inputs, and may hold weights too."""
    outside = read_from_outside(nodes, model.graph)
    graph = ir.GraphView(
        [value for value in outside if value.name in fed],
        outputs,
        nodes=nodes,
        initializers=[value for value in outside if value.name not in fed],
        opset_imports=dict(model.opset_imports),
        name="part",
    ).clone()
    part = ir.Model(graph, ir_version=model.ir_version)
    forget_shapes(part)
    for value in graph.outputs:
        value.type, value.shape = None, None
    for value in graph.inputs:
        value.const_value = None
        value.shape = value.shape and ir.Shape([None] * len(value.shape))
        if value.type is None:  # ONNX cannot infer what a custom operator makes
            value.dtype = ir.DataType.from_numpy(fed[str(value.name)].dtype)
    try:
        return _load(part, resources)
    except QtoolError:
        # ONNX's shape inference takes some open sizes for zero, as in Resize and Attention.
        for value in graph.inputs:
            value.shape = None
        return _load(part, resources)


def read_from_outside(nodes: Sequence[ir.Node], graph: ir.Graph) -> list[ir.Value]:
    """With what the nodes' bodies take from the graph around them."""
    inner = [each for node in nodes for body in bodies_of(node) for each in body.all_nodes()]
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(v for node in (*nodes, *inner) for v in node.inputs if v is not None)
    return [value for value in read if value.graph is graph and value not in made]


def _load(part: ir.Model, resources: Resources) -> OrtSession:
    options = ort.SessionOptions()
    # The highest level would reorder weights and tensors at every border.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return open_in_ort(
        part,
        what="a part of the float model",
        resources=resources,
        options=options,
        keep_memory=False,  # there are many such sessions
        config={"session.disable_prepacking": "1"},
    )
