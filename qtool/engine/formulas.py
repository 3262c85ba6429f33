"""Joining elementwise steps, and any float convolution before them, into one pass."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np

from qtool.engine.steps import Lowered, Step
from qtool.engine.terms import Applied, Expression, Node, expression_of
from qtool.engine.view import Shape, Value, View
from qtool.kernels.formulas import MOST_VALUES, Formula, Result, Term

_SHORT_ROW = 32
_MOST_SPREAD = 1 << 17  # elements of a constant that is repeated, so that short rows can be joined


@dataclass(eq=False)
class _Group:
    """It runs in the place of its last step, which is allowed until another step reads from it."""

    steps: list[Step] = field(default_factory=list)
    made: dict[Hashable, tuple[View, Expression]] = field(default_factory=dict)
    inner_reads: Counter[int] = field(default_factory=Counter)
    size: int = 0

    @property
    def head(self) -> Step | None:
        return next((step for step in self.steps if step.kernel == "float_conv"), None)

    @property
    def written(self) -> set[int]:
        return {view.buffer for view, _ in self.made.values()}

    def absorb(self, other: "_Group") -> None:
        self.steps += other.steps
        self.made |= other.made
        self.inner_reads += other.inner_reads
        self.size += other.size


def join_formulas(lowered: Lowered, *, only_convolutions: bool = False) -> None:
    """A backend that compiles joins the other steps itself."""
    readers = lowered.readers()
    open_by_buffer: defaultdict[int, list[_Group]] = defaultdict(list)
    order: dict[Step | _Group, None] = {}

    def close(group: _Group) -> None:
        for buffer in group.written:
            open_by_buffer[buffer].remove(group)

    for step in lowered.steps:
        sources = list(dict.fromkeys(g for buffer in step.reads for g in open_by_buffer[buffer]))
        for source in sources:
            close(source)
        _flatten_like(step, sources)
        is_wanted = step.kernel == "float_conv" or not only_convolutions
        group = _joined(step, sources) if is_wanted else None
        for source in sources:
            if group and source.steps[0] in group.steps:
                del order[source]
        order[group or step] = None
        if group:
            for buffer in group.written:
                open_by_buffer[buffer].append(group)
    lowered.steps = [x if isinstance(x, Step) else _as_step(x, readers) for x in order]


def _key(view: View) -> Hashable:
    strides = tuple(
        stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)
    )
    return view._replace(strides=strides)


def _joined(step: Step, sources: list[_Group]) -> _Group | None:
    """The step, with those of the groups that it reads place by place."""
    alone = expression_of(step, Expression)
    if alone is None:
        return None
    group = _Group(size=alone.size + 1)
    views = [x for x in step.inputs.values() if isinstance(x, View)]
    for source in sources if step.kernel != "float_conv" else ():
        read = [source.made.get(_key(x)) for x in views if x.buffer in source.written]
        fits = all(x and x[0].shape == step.out.shape for x in read)
        # Codes are rounded only as they are stored, so nothing but a copy can take them further.
        fits &= step.kernel == "copy" or not any(x and x[1].codes for x in read)
        if fits and not (group.head and source.head) and group.size + source.size <= MOST_VALUES:
            group.absorb(source)

    def value_of(x: Value) -> Expression:
        if isinstance(x, View) and _key(x) in group.made:
            group.inner_reads[x.buffer] += 1
            return group.made[_key(x)][1]
        return Expression(x)

    joined = expression_of(step, value_of)
    assert joined is not None
    group.made[_key(step.out)] = step.out, joined
    group.steps.append(step)
    return group


def _as_step(group: _Group, readers: Counter[int]) -> Step:
    head, first = group.head, group.steps[0]
    if len(group.steps) == 1 and first.kernel == "quantize" and _changes_layout(first):
        return first  # its own kernel turns bytes, and not floats
    operands: list[Value] = []
    terms: list[Term] = []
    places: dict[Hashable, int] = {}

    def place_of(node: Node) -> int:
        if node is None:
            return -1
        key = _key(node) if isinstance(node, View) else id(node)
        if isinstance(node, np.ndarray) and node.size == 1:
            key = node.dtype, node.tobytes()
        if key not in places:
            if not isinstance(node, Applied):
                operands.append(node if isinstance(node, View) else np.asarray(node))
                places[key] = -len(operands) - bool(head)
            else:
                terms.append(Term(node.operation, place_of(node.a), place_of(node.b)))
                places[key] = len(terms) - 1
        return places[key]

    kept = [x for x in group.made.values() if readers[x[0].buffer] > group.inner_reads[x[0].buffer]]
    results = tuple(Result(place_of(made.node), made.codes) for _, made in kept)
    inputs = {
        str(place): x for place, x in enumerate(map(partial(_spread, first.out.shape), operands))
    }
    outputs = {f"out{place or ''}": view for place, (view, _) in enumerate(kept)}
    formula = Formula(tuple(terms), results)
    if head is None:
        return Step("pointwise", inputs, outputs, {"formula": formula}, first.name)
    inputs["x"] = head.inputs["x"]
    return Step(
        head.kernel, inputs, outputs, {**head.spec, "formula": formula}, head.name, head.macs
    )


def _changes_layout(step: Step) -> bool:
    x = step.inputs["x"]
    return isinstance(x, View) and x.ndim > 2 and x.shape[-1] > 1 and x.strides[-1] != 1


def _spread(shape: Shape, x: Value) -> Value:
    """A constant that varies along several axes, as a detector's grid does, in result order."""
    if isinstance(x, View) or x.size in (1, *x.shape[-1:]):
        return x
    is_spread = shape[-1] < _SHORT_ROW and prod(shape) <= _MOST_SPREAD
    return np.ascontiguousarray(np.broadcast_to(x, shape) if is_spread else x)


def _flatten_like(step: Step, sources: list[_Group]) -> None:
    """A step over whole dense tensors works in any shape, so it takes that of its source."""
    views = [x for x in (*step.inputs.values(), *step.outputs.values()) if x.size > 1]
    if len(sources) != 1 or step.kernel not in ("copy", "elementwise", "sigmoid"):
        return
    shape = sources[0].steps[0].out.shape
    if views and all(
        isinstance(x, View) and x.is_contiguous and x.size == prod(shape) for x in views
    ):

        def reshaped(x: Any) -> Any:
            return x.reshaped(shape if x.size > 1 else ()) if isinstance(x, View) else x.reshape(())

        step.inputs = {name: reshaped(x) for name, x in step.inputs.items()}
        step.outputs = {name: reshaped(x) for name, x in step.outputs.items()}
