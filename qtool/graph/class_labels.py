"""The labels that an exported scikit-learn classifier gives to its classes."""

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_op

_LISTS = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")


def class_labels(model: ir.Model) -> tuple[str, ...]:
    """In the order of its scores. Empty for any other model."""
    for node in reversed(list(model.graph)):
        if listed := next(filter(None, (attribute(node, name) for name in _LISTS)), None):
            return tuple(map(str, listed))
        picks = node.op_type == "ArrayFeatureExtractor" or is_op(node, "Gather")
        table, index = input_at(node, 0), input_at(node, 1)
        if picks and table and index and is_op(index.producer(), "ArgMax"):
            tensor = ir.convenience.get_const_tensor(table)
            if (
                tensor is not None
                and len(tensor.shape) == 1
                and "ai.onnx.ml" in model.opset_imports
            ):
                labels = tensor.numpy().tolist()
                return tuple(
                    x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels
                )
    return ()
