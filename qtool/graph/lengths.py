"""The nodes whose results decide the size of an output, as a voice's durations do.

The slightest error there can change a rounded length, which shifts all that follows it. Choosing
among candidates is another matter: an error swaps only close ones, and the rest stay as they were.
So a comparison, an ArgMax, a TopK or a detector's suppression ends the search.
"""

import onnx_ir as ir

from qtool.graph.flow import Flow, reached
from qtool.graph.operators import LAYER_OPS
from qtool.graph.query import input_at, is_op, producer

_SIZE_INPUTS = {
    "CenterCropPad": (1,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "SplitToSequence": (1,),
    "Tile": (1,),
}
_SHAPE_READERS = ("EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_CHOICES = (*_COMPARISONS, "ArgMax", "ArgMin", "Hardmax", "Multinomial", "NonZero")
_RANKINGS = ("NonMaxSuppression", "TopK")


def length_deciders(model: ir.Model) -> set[ir.Node]:
    flow, nodes = Flow(model), list(model.graph.all_nodes())
    symbols = {size for value in model.graph.inputs for size in _symbols(value)}
    # Exporters give an output's axis any name, so only the batch's is believed there.
    batches = {size for value in model.graph.inputs for size in _symbols(value, 1)}

    def open_sources(value: ir.Value) -> list[ir.Value]:
        """Whole numbers can hold a length even in a tensor of a fixed size."""
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        is_fixed = is_float and not value.is_graph_output() and _is_fixed(value, symbols)
        return [] if is_fixed else flow.sources[value]

    def unweighted_results(value: ir.Value) -> list[ir.Value]:
        return [v for v in flow.results[value] if not producer(v, *LAYER_OPS, *_SHAPE_READERS)]

    def value_sources(value: ir.Value) -> list[ir.Value]:
        is_end = value in candidates or producer(value, *_SHAPE_READERS, *_CHOICES)
        return [] if is_end else flow.sources[value]

    shaping = reached((v for v in model.graph.outputs if not _is_fixed(v, batches)), open_sources)
    ranked = (value for node in nodes if is_op(node, *_RANKINGS) for value in node.outputs)
    candidates = reached(ranked, unweighted_results)
    sizes = (
        input_at(node, index)
        for node in nodes
        if is_op(node, *_SIZE_INPUTS) and not shaping.isdisjoint(node.outputs)
        for index in _SIZE_INPUTS[node.op_type]
    )
    deciding = reached(filter(None, sizes), value_sources)
    return {node for value in deciding if (node := value.producer()) is not None}


def _symbols(value: ir.Value, axes: int | None = None) -> list[str]:
    sizes = list(value.shape or ())[:axes]
    return [size.value for size in sizes if not isinstance(size, int) and size.value]


def _is_fixed(value: ir.Value, symbols: set[str]) -> bool:
    """Whether the model's inputs alone give its shape."""
    return value.shape is not None and all(
        size >= 0 if isinstance(size, int) else size.value in symbols for size in value.shape
    )
