"""Where a model's error is measured."""

import onnx_ir as ir


def float_ends(model: ir.Model) -> list[ir.Value]:
    """The float outputs. With none, as after an ArgMax, the last floats before the outputs."""
    values = list(model.graph.outputs)
    seen: set[ir.Value] = set()
    while values:
        nodes = {v: node for v in values if (node := v.producer()) and v not in seen}
        if floats := [value for value in nodes if _is_float_tensor(value)]:
            return floats
        seen.update(nodes)
        values = [value for node in nodes.values() for value in node.inputs if value is not None]
    return []


def _is_float_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
