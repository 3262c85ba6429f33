"""Remove nodes that pass their input on unchanged."""

import onnx_ir as ir

from qtool.graph.edit import Editor, graph_of
from qtool.graph.query import constant, input_at, is_op, operand


def remove_identities(editor: Editor) -> None:
    for node in list(editor.model.graph.all_nodes()):
        if not is_op(node, "Identity") and not _is_idle_dropout(node):
            continue
        source, result = operand(node, 0), node.outputs[0]
        maker = source.producer()
        if not result.is_graph_output():
            result.replace_all_uses_with(source)
            graph_of(node).remove(node, safe=True)
        elif maker is not None and maker.graph is node.graph and not source.is_graph_output():
            editor.replace(node, source)


def _is_idle_dropout(node: ir.Node) -> bool:
    if not is_op(node, "Dropout") or any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
        return False
    training = input_at(node, 2)
    flag = constant(training)
    return training is None or (flag is not None and not flag.any())
