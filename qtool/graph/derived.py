"""Constants that qtool computed from the model's own, and that remember how.

A folded Expand, or a float16 weight in float32, is larger than what the model stored. If it stays
unquantized, `passes.compact` writes its steps again in its place.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.signature import Array

SMALL_ELEMENTS = 64
"""Up to this size, a constant takes no more room than a node that computes it."""
_MAX_STEPS = 64  # bounds the recursion over a chain of steps


@dataclass(frozen=True, eq=False)
class Derivation:
    """A standard operator applied to constants."""

    op_type: str
    inputs: Sequence[ir.TensorProtocol | None]
    attributes: Sequence[ir.Attr] = ()
    output_count: int = 1

    @property
    def operands(self) -> list[ir.TensorProtocol]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def result(
        self, make: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int], index: int = 0
    ) -> ir.TensorProtocol:
        """Computed at each use, so that a large model is never all in memory."""
        tensor = DerivedTensor(self, index, make, dtype, shape)
        is_plain = tensor.size <= SMALL_ELEMENTS or tensor.steps > _MAX_STEPS
        return ir.Tensor(tensor.numpy()) if is_plain else tensor


class DerivedTensor(ir.LazyTensor):
    """Output number `index` of its `derivation`."""

    def __init__(
        self,
        derivation: Derivation,
        index: int,
        make: Callable[[], Array],
        dtype: ir.DataType,
        shape: Sequence[int],
    ) -> None:
        super().__init__(lambda: ir.Tensor(np.asarray(make())), dtype, ir.Shape(shape))
        self.derivation, self.index = derivation, index
        earlier = [tensor for tensor in derivation.operands if isinstance(tensor, DerivedTensor)]
        self.steps: int = 1 + max((tensor.steps for tensor in earlier), default=0)
        self.ancestors: set[ir.TensorProtocol] = set(derivation.operands)
        self.ancestors.update(*(tensor.ancestors for tensor in earlier))
        attributes = [ir.serde.serialize_attribute(a) for a in derivation.attributes]
        parts = derivation.op_type, attributes, index, [*map(_identity, derivation.inputs)]
        self.digest = hashlib.sha256(repr(parts).encode()).digest()
        """Equal for tensors that are computed in the same way from the same constants."""


def stored_bytes(tensor: ir.TensorProtocol) -> int:
    """The room that the float model gave to this tensor, or to those that it is computed from."""
    if not isinstance(tensor, DerivedTensor):
        return tensor.nbytes
    return sum(each.nbytes for each in tensor.ancestors if not isinstance(each, DerivedTensor))


def transposed(tensor: ir.TensorProtocol, order: Sequence[int] = (1, 0)) -> ir.TensorProtocol:
    if list(order) == sorted(order):
        return tensor
    shape = [tensor.shape.numpy()[axis] for axis in order]
    step = Derivation("Transpose", [tensor], [ir.AttrInt64s("perm", list(order))])
    return step.result(lambda: tensor.numpy().transpose(order), tensor.dtype, shape)


def reshaped(tensor: ir.TensorProtocol, shape: Sequence[int]) -> ir.TensorProtocol:
    if tuple(shape) == tensor.shape.numpy():
        return tensor
    step = Derivation("Reshape", [tensor, ir.Tensor(np.array(shape, np.int64))])
    return step.result(lambda: tensor.numpy().reshape(shape), tensor.dtype, shape)


def scaled(tensor: ir.TensorProtocol, factors: Array | float) -> ir.TensorProtocol:
    along = np.asarray(factors, np.float32)
    step = Derivation("Mul", [tensor, ir.Tensor(along)])
    return step.result(lambda: tensor.numpy() * along, tensor.dtype, tensor.shape.numpy())


def in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    def converted() -> Array:
        values, most = tensor.numpy(), np.finfo(np.float32).max
        if values.dtype == np.float64:  # a mask of -1e300 must stay finite
            values = np.where(np.isinf(values), values, values.clip(-most, most))
        return values.astype(np.float32)

    step = Derivation("Cast", [tensor], [ir.AttrInt64("to", ir.DataType.FLOAT)])
    return step.result(converted, ir.DataType.FLOAT, tensor.shape.numpy())


def _identity(tensor: ir.TensorProtocol | None) -> object:
    if isinstance(tensor, DerivedTensor):
        return tensor.digest
    if tensor is None or tensor.size > SMALL_ELEMENTS:
        return id(tensor)
    return tensor.dtype, tensor.shape.numpy(), tensor.numpy().tolist()
