"""Write scikit-learn's linear models, which keep their weights in attributes, with a Gemm."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.passes.respell import Respelling
from qtool.graph.query import attribute, operand, rank

_TRANSFORMS = {"NONE": None, "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def linear_models_to_gemms(editor: Editor) -> bool:
    nodes = [node for node in editor.model.graph.all_nodes() if node.domain == "ai.onnx.ml"]
    linear = (node for node in nodes if node.op_type in ("LinearClassifier", "LinearRegressor"))
    return sum(_respell(editor, node) for node in linear) > 0


def _respell(editor: Editor, node: ir.Node) -> bool:
    weights, bias = (
        np.array(attribute(node, name, ()), np.float32) for name in ("coefficients", "intercepts")
    )
    labels, transform = _labels(node), attribute(node, "post_transform", "NONE")
    count = attribute(node, "targets", 1) if labels is None else labels.size
    if not weights.size or count < 1 or bias.size != count or weights.size % count:
        return False
    # With one score, runtimes follow rules of their own for the label and the transform.
    if transform not in _TRANSFORMS or (count == 1 and (transform != "NONE" or labels is not None)):
        return False
    new, x = Respelling(editor, node), operand(node, 0)
    if x.dtype != ir.DataType.FLOAT:
        x = new.op("Cast", x, to=ir.DataType.FLOAT)
    if rank(node.inputs[0]) != 2:
        x = new.reshaped(x, -1, weights.size // count)
    raw = new.layer("Gemm", x, ir.Tensor(weights.reshape(count, -1)), ir.Tensor(bias), transB=1)
    scores = new.op(op_type, raw) if (op_type := _TRANSFORMS[transform]) else raw
    if labels is None:
        new.finish(scores)
    else:
        new.finish(new.op("Gather", labels, new.op("ArgMax", raw, axis=1, keepdims=0)), scores)
    return True


def _labels(node: ir.Node) -> ir.TensorProtocol | None:
    if node.op_type == "LinearRegressor":
        return None
    if names := attribute(node, "classlabels_strings"):
        return ir.StringTensor([name.encode() for name in names], shape=ir.Shape([len(names)]))
    return ir.Tensor(np.array(attribute(node, "classlabels_ints", ()), np.int64))
