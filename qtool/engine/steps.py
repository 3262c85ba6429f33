"""A region of the graph, lowered for one set of shapes: kernel calls on views, as plain data."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qtool.engine.coverage import KnownWork
from qtool.engine.ops import elementwise
from qtool.engine.view import Shape, Value, View, dense_strides, inverse, joint_shape
from qtool.graph.limits import MAX_TENSOR_ELEMENTS, check_size
from qtool.kernels import Backend


@dataclass(eq=False, slots=True)
class Step:
    """`kernel(**inputs, **outputs, **spec)`, where `kernel` names a method of `Backend` or is

    - "layer": `spec["layer"].bind`, for a GEMM or convolution that the backend has packed;
    - "elementwise": the ONNX operator `spec["op"]`, in NumPy;
    - "numpy": `spec["function"](*inputs, out=out)`.
    """

    kernel: str
    inputs: dict[str, Value]
    outputs: dict[str, View]
    spec: dict[str, Any]
    name: str
    macs: int = 0

    @property
    def out(self) -> View:
        return self.outputs["out"]

    @property
    def reads(self) -> list[int]:
        return [value.buffer for value in self.inputs.values() if isinstance(value, View)]

    @property
    def writes(self) -> list[int]:
        return [view.buffer for view in self.outputs.values()]


@dataclass(eq=False)
class Lowered:
    """No element of a buffer is written twice, so a step may be moved later."""

    steps: list[Step] = field(default_factory=list)
    buffer_bytes: list[int] = field(default_factory=list)
    inputs: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    work: KnownWork = field(default_factory=KnownWork)

    @property
    def returned(self) -> list[int]:
        return [value.buffer for value in self.outputs.values() if isinstance(value, View)]

    def readers(self) -> Counter[int]:
        """How often each buffer is read. Being returned counts as a read."""
        return Counter([buffer for step in self.steps for buffer in step.reads] + self.returned)

    def covers(self, view: View) -> bool:
        """Whether the view is its whole buffer, in order."""
        size = view.size * view.dtype.itemsize
        return view.is_contiguous and size == self.buffer_bytes[view.buffer]

    def last_uses(self) -> dict[int, int]:
        """The last step that touches each buffer. An output's is one past the end."""
        last: dict[int, int] = {}
        for index, step in enumerate(self.steps):
            last.update(dict.fromkeys(step.reads + step.writes, index))
        return last | dict.fromkeys(self.returned, len(self.steps))


class Builder:
    """Appends steps to a lowered program. Work on known arrays is done at once instead."""

    def __init__(self, backend: Backend, opset: int) -> None:
        self.backend, self.opset = backend, opset
        self.lowered = Lowered()
        self.node_name = ""

    def new(self, shape: Sequence[int], dtype: DTypeLike) -> View:
        sizes, dtype, shape = self.lowered.buffer_bytes, np.dtype(dtype), tuple(shape)
        storable = elementwise.is_plain(dtype) or dtype in elementwise.NIBBLES
        if min(shape, default=0) < 0 or not storable:
            raise ValueError(f"it would give a {dtype} tensor of shape {list(shape)}")
        if (size := prod(shape)) > MAX_TENSOR_ELEMENTS:
            check_size(self.node_name, shape)
        sizes.append(size * dtype.itemsize)
        return View(len(sizes) - 1, dtype, shape, dense_strides(shape))

    def new_in_order(self, shape: Sequence[int], dtype: DTypeLike, order: Shape) -> View:
        return self.new([shape[axis] for axis in order], dtype).transpose(inverse(order))

    def step(
        self,
        kernel: str,
        inputs: Mapping[str, Value | None],
        outputs: View | dict[str, View],
        macs: int = 0,
        /,
        **spec: Any,
    ) -> View:
        """Returns the output called "out"."""
        given = {name: value for name, value in inputs.items() if value is not None}
        written = {"out": outputs} if isinstance(outputs, View) else outputs
        self.lowered.steps.append(Step(kernel, given, written, spec, self.node_name, macs))
        return written["out"]

    def copy(self, x: Value, out: View) -> View:
        order = memory_order(x) if x.shape == out.shape else None
        source, target = (x.transpose(order), out.transpose(order)) if order else (x, out)
        self.step("copy", {"x": source}, target)
        return out

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if not isinstance(x, View):
            return x.reshape(shape)
        view = x.reshaped(tuple(shape))
        return view or self.reshape(self.copy(x, self.new(x.shape, x.dtype)), shape)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        if x.dtype == dtype:
            return x
        if not isinstance(x, View):
            return x.astype(dtype)
        return self.copy(x, self.new_in_order(x.shape, dtype, x.memory_order))

    def aligned(self, *operands: Value) -> tuple[list[Value], Shape, Shape]:
        """Operands permuted into the largest one's memory order; their joint shape; that order."""
        shape = joint_shape(*[x.shape for x in operands])
        ranked = [self.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape) for x in operands]
        # Of equals the newest decides, since its maker may take this step into its epilogue.
        views = [x for x in ranked if isinstance(x, View)]
        order = memory_order(max(views, key=lambda x: (x.size, x.buffer), default=ranked[0]))
        return [x.transpose(order) for x in ranked], tuple(shape[a] for a in order), order

    def map(self, op: str, *operands: Value, attrs: elementwise.Attributes | None = None) -> Value:
        """An elementwise ONNX operator. The result keeps its operands' layout."""
        attrs = attrs or {}
        if not any(isinstance(x, View) for x in operands):
            return elementwise.evaluate(op, attrs, *operands)
        dtype = elementwise.result_type(op, *[x.dtype for x in operands])
        permuted, shape, order = self.aligned(*operands)
        inputs = {str(index): x for index, x in enumerate(permuted)}
        out = self.step("elementwise", inputs, self.new(shape, dtype), op=op, attrs=attrs)
        return out.transpose(inverse(order))

    def call(self, function: Callable[..., Any], *operands: Value) -> Value:
        """A NumPy function that takes `out=`, and whose result's shape ignores the data."""
        if not any(isinstance(x, View) for x in operands):
            return np.asarray(function(*operands, out=None))
        blanks = (np.zeros(x.shape, x.dtype) if isinstance(x, View) else x for x in operands)
        sample = np.asarray(function(*blanks, out=None))
        inputs = {str(index): x for index, x in enumerate(operands)}
        return self.step("numpy", inputs, self.new(sample.shape, sample.dtype), function=function)


def memory_order(x: Value) -> Shape:
    return x.memory_order if isinstance(x, View) else tuple(range(x.ndim))
