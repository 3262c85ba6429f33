"""Store each constant that qtool computed once, and in no more room than the model gave it."""

import math
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from qtool.graph.derived import Derivation, DerivedTensor
from qtool.graph.edit import Editor
from qtool.graph.external import by_value

_NODE_BYTES = 256  # about what a node takes in a file, with its names


def share_equal_constants(editor: Editor) -> bool:
    """Layers that each transpose or reshape one weight go on sharing it."""
    first: dict[bytes, ir.Value] = {}
    changed = False
    for value in editor.model.graph.initializers.values():
        if isinstance(value.const_value, DerivedTensor):
            kept = first.setdefault(value.const_value.digest, value)
            if kept is not value:
                value.replace_all_uses_with(kept)
                changed = True
    return changed


def store_compactly(editor: Editor) -> None:
    """Put back the nodes that compute a constant, wherever they make the file smaller.

    Call it last, on a tidy model. Runtimes fold those nodes again when they load the file.
    """
    _Compactor(editor).run()
    editor.tidy()


class _Compactor:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        values = editor.model.graph.initializers.values()
        self._stored = {v.const_value: v for v in values if v.const_value is not None}
        self._derived = [tensor for tensor in self._stored if isinstance(tensor, DerivedTensor)]
        self._written: dict[ir.TensorProtocol, ir.Value] = dict(self._stored)
        self._outputs: dict[Derivation, Sequence[ir.Value]] = {}
        # Constants with a common ancestor share its cost, in proportion to their sizes.
        self._offspring_bytes: Counter[ir.TensorProtocol] = Counter()
        for tensor in self._derived:
            self._offspring_bytes.update(dict.fromkeys(tensor.ancestors, tensor.nbytes))

    def run(self) -> None:
        for tensor in sorted(self._derived, key=lambda tensor: tensor.steps):
            costs = self._ancestor_costs(tensor)
            if _cost_of_computing(tensor, costs) < tensor.nbytes:
                old = self._stored[tensor]
                new = self._written[tensor] = self._computed(tensor, old, costs, tensor.nbytes)
                self._editor.move_readers(old, new)

    def _ancestor_costs(self, tensor: DerivedTensor) -> dict[ir.TensorProtocol, float]:
        """The bytes that each ancestor, stored or computed, would add to each of its readers."""
        steps = (each for each in (tensor, *tensor.ancestors) if isinstance(each, DerivedTensor))
        readers = Counter(each for step in steps for each in set(step.derivation.operands))
        costs: dict[ir.TensorProtocol, float] = {}
        for each in sorted(tensor.ancestors, key=lambda each: getattr(each, "steps", 0)):
            least = min(self._share(each, tensor.nbytes), _cost_of_computing(each, costs))
            costs[each] = 0 if each in self._stored else least / readers[each]
        return costs

    def _share(self, ancestor: ir.TensorProtocol, size: int) -> float:
        return ancestor.nbytes * size / self._offspring_bytes[ancestor]

    def _computed(
        self, tensor: DerivedTensor, old: ir.Value, costs: dict[ir.TensorProtocol, float], size: int
    ) -> ir.Value:
        editor, step, hint = self._editor, tensor.derivation, f"{old.name}_part"
        for each in (each for each in step.operands if each not in self._written):
            is_cheaper = _cost_of_computing(each, costs) < self._share(each, size)
            if isinstance(each, DerivedTensor) and is_cheaper:
                self._written[each] = self._computed(each, old, costs, size)
            else:
                self._written[each] = editor.constant(hint, by_value(each))
        if step not in self._outputs:
            inputs = [None if each is None else self._written[each] for each in step.inputs]
            attributes = {attribute.name: attribute for attribute in step.attributes}
            hints = [hint] * step.output_count
            self._outputs[step] = editor.add_many(old, step.op_type, inputs, hints, **attributes)
        return self._outputs[step][tensor.index]


def _cost_of_computing(tensor: ir.TensorProtocol, costs: dict[ir.TensorProtocol, float]) -> float:
    if not isinstance(tensor, DerivedTensor):
        return math.inf
    return _NODE_BYTES + sum(costs[each] for each in set(tensor.derivation.operands))
