"""Writing a plan out as standard ONNX. Nothing here decides anything."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import find_layers, find_other_weights
from qtool.graph.passes.compact import store_compactly
from qtool.graph.shapes import forget_shapes
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit.blocks import BlockWriter, standard_layers
from qtool.quantization.emit.layers import LayerWriter
from qtool.quantization.emit.metadata import write_metadata
from qtool.quantization.emit.tensors import TensorWriter
from qtool.quantization.plan import Plan


def emit(context: PlanningContext, plan: Plan) -> ir.Model:
    model = context.model.clone()
    standard = standard_layers(model, plan, context.options.format)
    editor = Editor(model)
    layers, others = find_layers(model), find_other_weights(model)
    tensors = TensorWriter(editor, plan, layers, context.target.activations.dtype)
    writer = LayerWriter(editor, plan, tensors, context.target, context.options.format, others)
    tensors.write_constants()
    tensors.write_int8_nodes()
    blocks = BlockWriter(editor, plan, tensors, standard)
    blocks.write_layers([layer for layer in layers if plan[layer].formats.weights.block])
    for layer in (layer for layer in layers if not plan[layer].formats.weights.block):
        if plan[layer].weights:
            writer.write_layer(layer)
        elif plan[layer].input_map or plan[layer].output_map:
            writer.write_rescaled_floats(layer)
    for weight in others:
        if plan[weight].formats.weights.block:
            blocks.write_lookup(weight)
        elif plan[weight].weights:
            writer.write_other_weight(weight)
    tensors.finish()
    editor.tidy()
    store_compactly(editor)
    forget_shapes(model)
    write_metadata(model, context, plan)
    return model
