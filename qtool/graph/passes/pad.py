"""Fold zero padding into the Conv that reads it."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant, input_at, is_op, producer


def fold_pads(editor: Editor) -> bool:
    changed = False
    for conv in editor.model.graph.all_nodes():
        pad = producer(conv.inputs[0], "Pad") if is_op(conv, "Conv") else None
        extra = None if pad is None else _spatial_zero_padding(pad)
        if pad is None or extra is None:
            continue
        if attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        own = attribute(conv, "pads", [0] * len(extra))
        if len(own) == len(extra):
            conv.attributes.pop("auto_pad", None)
            conv.attributes["pads"] = ir.AttrInt64s("pads", np.add(own, extra).tolist())
            conv.replace_input_with(0, pad.inputs[0])
            changed = True
    return changed


def _spatial_zero_padding(pad: ir.Node) -> list[int] | None:
    amounts, filler = constant(input_at(pad, 1)), input_at(pad, 2)
    if amounts is None or amounts.size % 2 or input_at(pad, 3) is not None:
        return None
    if filler is not None and ((value := constant(filler)) is None or value.any()):
        return None
    sides = amounts.reshape(2, -1)
    if attribute(pad, "mode", "constant") != "constant" or sides[:, :2].any() or (sides < 0).any():
        return None
    return [int(amount) for amount in sides[:, 2:].flat]
