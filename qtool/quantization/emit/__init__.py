"""Writing a plan out as standard ONNX. Nothing here decides anything."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import find_layers
from qtool.graph.shapes import forget_shapes
from qtool.quantization.context import Context
from qtool.quantization.emit.layers import LayerWriter
from qtool.quantization.emit.metadata import write_metadata
from qtool.quantization.emit.tensors import TensorWriter
from qtool.quantization.plan import Plan, Treatment


def emit(context: Context, plan: Plan) -> ir.Model:
    model = context.model.clone()
    editor = Editor(model)
    layers = find_layers(model)
    tensors = TensorWriter(editor, plan, context.target.activation_type)
    writer = LayerWriter(editor, plan, tensors, context.target, context.options.format)
    tensors.write_constants()
    tensors.write_int8_nodes()
    for layer in layers:
        if plan.layers[layer.name].treatment is not Treatment.FLOAT:
            writer.write_layer(layer)
    for name, table in plan.tables.items():
        writer.write_table(tensors.nodes[name], table)
    tensors.finish()
    editor.tidy()
    forget_shapes(model)
    write_metadata(model, context, plan)
    return model
