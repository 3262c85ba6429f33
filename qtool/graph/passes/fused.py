"""Take apart ONNX Runtime's fused operators that hide a Conv, Gemm or MatMul with weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.derived import scaled, transposed
from qtool.graph.edit import Editor
from qtool.graph.passes.respell import Operand, Respelling
from qtool.graph.query import attribute, input_at, operand, rank, weight_of

_CONTRIB = "com.microsoft"
_PREFIX = "activation_"
_PARAMETERS = {
    **dict.fromkeys(("", "HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}
"""Of each activation, in the order of FusedConv's `activation_params`."""
_STRETCHED = {"ParametricSoftplus": "Softplus", "ScaledTanh": "Tanh"}


def split_fused_layers(editor: Editor) -> bool:
    changed = False
    for node in list(editor.model.graph.all_nodes()):
        split = _SPLITTERS.get(node.op_type) if node.domain == _CONTRIB else None
        if split is None or (weight_of(node, 0) is None and weight_of(node, 1) is None):
            continue
        new, parameters = Respelling(editor, node), _activation_parameters(node)
        if parameters is not None and (result := split(new, node)) is not None:
            new.finish(_activated(new, attribute(node, "activation", ""), result, parameters))
            changed = True
    return changed


def _conv(new: Respelling, node: ir.Node) -> ir.Value:
    result = new.layer("Conv", *_present(node.inputs[:3]), **_layer_attributes(node))
    addend = input_at(node, 3)
    return result if addend is None else new.op("Add", result, addend)


def _channels_last_conv(new: Respelling, node: ir.Node) -> ir.Value | None:
    if (weight := weight_of(node, 1)) is None:
        return None
    last = len(weight.shape) - 1
    order = [0, last, *range(1, last)]
    inputs = new.transposed(operand(node, 0), order), transposed(weight, order)
    result = new.layer("Conv", *inputs, *_present(node.inputs[2:]), **_layer_attributes(node))
    return new.transposed(result, [0, *range(2, last + 1), 1])


def _gemm(new: Respelling, node: ir.Node) -> ir.Value:
    return new.layer("Gemm", *_present(node.inputs), **_layer_attributes(node))


def _matmul_and_gelu(new: Respelling, node: ir.Node) -> ir.Value:
    result = new.layer("MatMul", *node.inputs[:2])
    return new.op("FastGelu", result, *_present(node.inputs[2:]), domain=_CONTRIB)


def _matmul(new: Respelling, node: ir.Node) -> ir.Value | None:
    first, second = (_axis_order(node, index) for index in (0, 1))
    if first is None or second is None:
        return None
    alpha = attribute(node, "alpha", 1.0)
    factors: list[Operand] = []
    for index, order in enumerate((first, second)):
        if (weight := weight_of(node, index)) is None:
            factors.append(new.transposed(operand(node, index), order))
            continue
        plain = transposed(weight, order)
        plain, alpha = plain if alpha == 1 else scaled(plain, alpha), 1
        factors.append(node.inputs[index] if plain is weight else plain)
    return new.layer("MatMul", *factors)


def _axis_order(node: ir.Node, index: int) -> list[int] | None:
    """How a factor is transposed: empty if it is not, and None if that needs its unknown rank."""
    by_batch, by_matrix = (attribute(node, f + "AB"[index], 0) for f in ("transBatch", "trans"))
    count = rank(node.inputs[index])
    if not (by_batch or by_matrix) or count == 1:
        return []
    if count is None:
        return None
    order = [*range(1, count - 1), 0, count - 1] if by_batch else [*range(count)]
    return [*order[:-2], order[-1], order[-2]] if by_matrix else order


def _present(inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
    return [value for value in inputs if value is not None]


def _layer_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: a for name, a in node.attributes.items() if not name.startswith("activation")}


def _activation_parameters(node: ir.Node) -> dict[str, float] | None:
    """None for an activation that is unknown, or that lacks a parameter with no default."""
    kind = attribute(node, "activation", "")
    if kind not in _PARAMETERS:
        return None
    names = _PARAMETERS[kind]
    found = dict(zip(names, attribute(node, f"{_PREFIX}params", ()), strict=False))
    found |= {n: attribute(node, _PREFIX + n) for n in names if _PREFIX + n in node.attributes}
    return None if kind in ("Clip", *_STRETCHED) and len(found) < len(names) else found


def _activated(new: Respelling, kind: str, x: ir.Value, parameters: dict[str, Any]) -> ir.Value:
    numbers = {name: ir.Tensor(np.array(value, np.float32)) for name, value in parameters.items()}
    if kind == "Clip":
        return new.op(kind, x, numbers["min"], numbers["max"])
    if kind == "HardSwish":  # an operator only from opset 14
        return new.op("Mul", x, new.op("HardSigmoid", x, alpha=1 / 6))
    if kind in _STRETCHED:
        curve = new.op(_STRETCHED[kind], new.op("Mul", x, numbers["beta"]))
        return new.op("Mul", curve, numbers["alpha"])
    return new.op(kind, x, **parameters) if kind else x


_SPLITTERS: dict[str, Callable[[Respelling, ir.Node], ir.Value | None]] = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "FusedMatMulActivation": _matmul,
    "GemmFastGelu": _matmul_and_gelu,
    "NhwcConv": _channels_last_conv,
    "TransposeMatMul": _matmul,
}
