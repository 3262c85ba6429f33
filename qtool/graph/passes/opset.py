"""Bring a model up to the first operator set with per-channel quantization."""

import onnx
import onnx_ir as ir

from qtool.errors import QtoolError, brief
from qtool.graph.derived import SMALL_ELEMENTS
from qtool.graph.edit import Editor
from qtool.graph.passes.flatten import flatten
from qtool.graph.passes.fold_constants import fold_constants
from qtool.graph.query import is_op
from qtool.graph.repair import hide_map_types
from qtool.graph.shapes import infer_shapes, skeleton

PER_AXIS_OPSET = 13
_RESIZE_WITH_MODES = 11
_WIDE_OPSET, _WIDE_IR_VERSION = 21, 10


def upgrade_opset(editor: Editor) -> None:
    model = editor.model
    version = model.opset_imports.setdefault("", PER_AXIS_OPSET)
    if version >= PER_AXIS_OPSET:
        return
    # The converter writes simpler nodes where it knows the shapes. Larger results must wait,
    # since they remember their nodes.
    fold_constants(editor, SMALL_ELEMENTS)
    editor.tidy()
    infer_shapes(model)
    convert_opset(model, PER_AXIS_OPSET)


def allow_16_bits(model: ir.Model) -> None:
    """In place: bring it up to the first operator set whose quantizers take such codes."""
    if model.opset_imports[""] < _WIDE_OPSET:
        convert_opset(model, _WIDE_OPSET)
    model.ir_version = max(model.ir_version, _WIDE_IR_VERSION)


def convert_opset(model: ir.Model, target: int) -> None:
    """In place. A model that cannot be converted is left as it was."""
    version = model.opset_imports[""]
    try:
        proto = onnx.version_converter.convert_version(skeleton(model), target)
    except Exception as error:  # the converter raises its C++ exceptions under several types
        raise QtoolError(
            f"The model cannot be converted from opset {version} to {target}: "
            f"{brief(error)}. Export it again with opset {target} or later."
        ) from error
    hide_map_types(proto.graph)
    upgraded = ir.serde.deserialize_model(proto)
    for value in upgraded.graph.inputs:
        if value.name in model.graph.initializers:
            value.const_value = model.graph.initializers[str(value.name)].const_value
            upgraded.graph.register_initializer(value)
    # The converter writes what it inferred over the sizes that the user declared and named.
    for old, new in zip(model.graph.outputs, upgraded.graph.outputs, strict=True):
        new.shape = old.shape
        new.metadata_props.update(old.metadata_props)
    for node in upgraded.graph.all_nodes() if version < _RESIZE_WITH_MODES else ():
        if is_op(node, "Resize"):  # older converters leave it to sample at the pixels' centres
            mode = ir.AttrString("coordinate_transformation_mode", "asymmetric")
            node.attributes[mode.name] = mode
            node.attributes.setdefault("nearest_mode", ir.AttrString("nearest_mode", "floor"))
    model.graph, model.ir_version = upgraded.graph, max(model.ir_version, 7)
    flatten(model)
