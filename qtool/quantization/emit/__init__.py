"""Writing a plan out as standard ONNX. Nothing here decides anything."""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.layers import Layer, Weight, find_layers, find_other_weights
from qtool.graph.passes.compact import store_compactly
from qtool.graph.passes.opset import allow_16_bits
from qtool.graph.shapes import forget_shapes
from qtool.quantization.context import PlanningContext
from qtool.quantization.emit.blocks import BlockWriter, standard_layers
from qtool.quantization.emit.layers import LayerWriter
from qtool.quantization.emit.metadata import write_metadata
from qtool.quantization.emit.npu import NpuWriter
from qtool.quantization.emit.tensors import TensorWriter
from qtool.quantization.plan import Plan


def emit(context: PlanningContext, plan: Plan) -> ir.Model:
    model, target = context.model.clone(), context.target
    standard = standard_layers(model, plan, context.options.format)
    if target.activations.bits == 16:
        allow_16_bits(model)
    editor = Editor(model)
    layers, others = find_layers(model), find_other_weights(model)
    tensors = TensorWriter(editor, plan, layers, target.activations.dtype)
    writer = LayerWriter(editor, plan, tensors, target, context.options.format, others)
    tensors.write_constants()
    if target.is_npu:
        NpuWriter(editor, plan, tensors).write(layers, writer)
    else:
        tensors.write_int8_nodes()
        _write_weights(plan, layers, others, writer, BlockWriter(editor, plan, tensors, standard))
        tensors.publish_results()
        tensors.keep_from_fusing()
    tensors.write_interface()
    editor.tidy()
    store_compactly(editor)
    forget_shapes(model)
    write_metadata(model, context, plan)
    return model


def _write_weights(
    plan: Plan, layers: list[Layer], others: list[Weight], writer: LayerWriter, blocks: BlockWriter
) -> None:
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
