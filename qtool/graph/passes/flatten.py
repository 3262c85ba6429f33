"""Inline functions, make names unique and gather constants in the main graph."""

import onnx_ir as ir
from onnx_ir.passes import common

from qtool.errors import brief
from qtool.graph.edit import Editor
from qtool.graph.limits import OverLimit

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def flatten_graph(editor: Editor) -> None:
    flatten(editor.model)


def flatten(model: ir.Model) -> None:
    inline_functions(model)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    common.RemoveInitializersFromInputsPass()(model)
    _make_names_unique(Editor(model))
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)


def inline_functions(model: ir.Model) -> ir.Model:
    """In place. Give it `model.clone()`, which shares the weights, to keep the original."""
    try:
        return common.InlinePass()(model).model if model.functions else model
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        raise OverLimit(
            f"qtool cannot inline the model's local functions: {brief(error)}. "
            "Export it without them."
        ) from error


def _make_names_unique(editor: Editor) -> None:
    """The first holder of a name keeps it, and the model's interface comes first."""
    main = editor.model.graph
    values = [*main.inputs, *main.outputs]
    for graph in editor.model.graphs():
        values += [*graph.inputs, *graph.initializers.values()]
        values += [value for node in graph for value in node.outputs]
    seen: set[str] = set()
    for value in dict.fromkeys(values):
        if value.name in seen:
            value.name = editor.fresh(value.name)
        if value.name:
            seen.add(value.name)
    seen.clear()
    for node in main.all_nodes():
        if not node.name or node.name in seen:
            output = next((value.name for value in node.outputs if value.name), "")
            node.name = editor.fresh(node.name or f"{output}/{node.op_type}")
        seen.add(node.name)
