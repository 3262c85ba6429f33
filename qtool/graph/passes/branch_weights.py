"""Make one weight of the equal copies that the branches of an If hold, so it is stored once."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor


def share_branch_weights(editor: Editor) -> bool:
    main, changed = editor.model.graph, False
    by_shape: dict[object, list[ir.Value]] = {}
    for value in list(main.initializers.values()):
        tensor, graphs = value.const_value, _reading_graphs(value)
        if tensor is None or len(tensor.shape) < 2 or main in graphs or value.is_graph_output():
            continue
        earlier = by_shape.setdefault((tensor.dtype, tensor.shape.numpy()), [])
        elsewhere = (other for other in earlier if graphs.isdisjoint(_reading_graphs(other)))
        if twin := next((other for other in elsewhere if _are_equal(value, other)), None):
            value.replace_all_uses_with(twin)
            changed = True
        else:
            earlier.append(value)
    return changed


def _reading_graphs(value: ir.Value) -> set[object]:
    return {node.graph for node in value.consumers()}


def _are_equal(first: ir.Value, second: ir.Value) -> bool:
    assert first.const_value is not None
    assert second.const_value is not None
    a, b = first.const_value.numpy(), second.const_value.numpy()
    return np.array_equal(a[:1], b[:1]) and np.array_equal(a, b)  # most differ at once
