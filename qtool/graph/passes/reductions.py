"""Write a pooling reduction before a layer as one that keeps its axes, and a Squeeze.

OpenVINO 2026.5 fuses a reduction with the arithmetic and the QuantizeLinear after it. If the
reduction drops its axes and gives a matrix, it then misapplies any constant that varies by channel,
such as a smoothing scale. Every tensor keeps its name and its values, so calibrations stay valid.
"""

from collections.abc import Iterator

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant, input_at, is_constant, is_op, producer, rank

_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
_ELEMENTWISE = ("Add", "Clip", "Div", "Flatten", "Gelu", "Mul", "Relu", "Sigmoid", "Sub", "Tanh")
_IMAGE_AXES = (
    [2, 3],
    [-2, -1],
)  # a mean or sum over these becomes a pooling operator, which is right


def keep_reduced_axes(editor: Editor) -> bool:
    layers = [node for node in editor.model.graph.all_nodes() if is_op(node, "Gemm", "MatMul")]
    before = (node for layer in layers for node in fusable_before(layer))
    found = dict.fromkeys(filter(drops_axes, before))
    for node in found:
        node.attributes["keepdims"] = ir.AttrInt64("keepdims", 1)
        kept = node.outputs[0]
        axes = editor.ints(f"{kept.name}_axes", *_axes(node))
        squeezed = editor.add(node, "Squeeze", [kept, axes], f"{kept.name}_kept")
        editor.move_readers(kept, squeezed, keep=list(filter(None, [squeezed.producer()])))
        kept.shape = None
    return bool(found)


def fusable_before(node: ir.Node) -> Iterator[ir.Node]:
    """The elementwise nodes that lead to this one, nearest first, and a reduction before them."""
    value = input_at(node, 0)
    while maker := producer(value, *_ELEMENTWISE, *_REDUCTIONS):
        yield maker
        computed = [v for v in maker.inputs if v is not None and not is_constant(v)]
        value = computed[0] if len(computed) == 1 and is_op(maker, *_ELEMENTWISE) else None


def drops_axes(node: ir.Node) -> bool:
    if not is_op(node, *_REDUCTIONS) or attribute(node, "keepdims", 1):
        return False
    is_pool = is_op(node, "ReduceMean", "ReduceSum") and _axes(node) in _IMAGE_AXES
    return rank(node.outputs[0]) in (2, None) and bool(_axes(node)) and not is_pool


def _axes(node: ir.Node) -> list[int]:
    given = constant(input_at(node, 1))
    return sorted(attribute(node, "axes", []) if given is None else given.ravel().tolist())
