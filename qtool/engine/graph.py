"""The engine's own graph: small, quick to rewrite, and free of the model file once loaded."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from qtool.signature import Array, TensorSpec

# Larger tensors are read when needed and not kept, so that loading holds one at a time.
KEPT_BYTES = 1 << 16
_serial_numbers = itertools.count()


class Stored(NamedTuple):
    """A constant that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Array]


@dataclass(eq=False, slots=True)
class Node:
    """`op` is "Conv", "com.microsoft:QGemm" or one of the engine's own, like "qtool:Lookup"."""

    op: str
    inputs: list[str]
    """An omitted input is the empty string."""
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    origin: onnx.NodeProto | None = None
    captures: tuple[str, ...] = ()
    """The outer tensors that this node's subgraphs read."""

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captures) if name]

    @property
    def op_type(self) -> str:
        return self.op.rpartition(":")[2]

    @property
    def is_own(self) -> bool:
        """Whether only the engine can run it."""
        return self.op.startswith("qtool:")

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def other(self, name: str) -> str:
        """The operand of a binary operator that is not `name`."""
        return self.inputs[1] if self.inputs[0] == name else self.inputs[0]


class Graph:
    """Nodes in running order. A rewrite replaces the producer of a tensor with `define`."""

    def __init__(
        self, inputs: Sequence[str], outputs: Sequence[str], opsets: Mapping[str, int]
    ) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.opsets, self.opset = opsets, opsets.get("", 1)
        self.nodes: list[Node] = []
        self.constants: dict[str, Array | Stored] = {}
        self.declared: dict[str, TensorSpec] = {}
        self.fixed: set[str] = set()
        """The inputs that are checked against their declared type and shape before a run."""
        self._producers: dict[str, Node] = {}
        self._readers: defaultdict[str, list[Node]] = defaultdict(list)
        self._aliases: dict[str, str] = {}
        self._edited = True

    @property
    def has_own_nodes(self) -> bool:
        return any(node.is_own for node in self.nodes)

    def array(self, name: str) -> Array:
        """A constant's data."""
        stored = self.constants[name]
        if not isinstance(stored, Stored):
            return stored
        array = stored.read()
        if array.nbytes <= KEPT_BYTES:
            self.constants[name] = array
        return array

    def constant(self, name: str) -> Array | None:
        return self.array(name) if name in self.constants else None

    def shape(self, name: str) -> tuple[int, ...] | None:
        """A constant's shape, without reading its data."""
        return self.constants[name].shape if name in self.constants else None

    def dtype(self, name: str) -> np.dtype[Any] | None:
        """The type of a constant or of a declared tensor."""
        found = self.constants.get(name, self.declared.get(name))
        return None if found is None else found.dtype

    def scalar(self, name: str) -> float | None:
        """The value of a constant with one element and at most one axis."""
        value = self.array(name) if self.shape(name) in ((), (1,)) else None
        return None if value is None or value.dtype.kind not in "fiu" else value.item()

    def split_constant(self, node: Node) -> tuple[str, str]:
        """A binary operator's variable and constant operands; "" if none is constant."""
        first, second = node.inputs
        if second in self.constants:
            return first, second
        commutes = node.op in ("Add", "Mul")
        return (second, first) if commutes and first in self.constants else (first, "")

    def producer(self, name: str, *ops: str) -> Node | None:
        node = self._producers.get(name)
        return node if node and (not ops or node.op in ops) else None

    def readers(self, name: str) -> list[Node]:
        """The nodes that read a tensor, as of the last `tidy`."""
        return self._readers.get(name, [])

    def sole_reader(self, name: str, *ops: str) -> Node | None:
        """The one node that needs a tensor's data; Shape nodes do not count."""
        readers = [node for node in self.readers(name) if node.op != "Shape"]
        if len(readers) != 1 or name in self.outputs:
            return None
        return readers[0] if not ops or readers[0].op in ops else None

    def having(self, *ops: str) -> Iterator[Node]:
        return (node for node in list(self.nodes) if node.op in ops)

    def mint(self) -> str:
        return f"~qtool.{next(_serial_numbers)}"

    def add_constant(self, value: Array) -> str:
        name = self.mint()
        self.set_constant(name, value)
        return name

    def define(self, node: Node) -> str:
        """Make `node` the producer of its outputs. `tidy` puts it in its place."""
        self.nodes.append(node)
        self._edited = True
        for name in node.outputs:
            self._producers[name] = node
        return node.output

    def emit(self, op: str, *inputs: str, to: str = "", name: str = "", **attrs: Any) -> str:
        return self.define(Node(op, list(inputs), [to or self.mint()], attrs, name))

    def alias(self, name: str, same_as: str) -> None:
        """Readers of `name` will read `same_as`. Outputs and subgraphs get it by an Identity."""
        self._aliases[name] = self.resolve(same_as)
        self.emit("Identity", self._aliases[name], to=name)

    def resolve(self, name: str) -> str:
        while name in self._aliases:
            name = self._aliases[name]
        return name

    def set_constant(self, name: str, value: Array) -> None:
        self.constants[name] = value
        self._edited = True

    def tidy(self, *, anyway: bool = False) -> None:
        """Apply aliases, drop what no output needs, and sort the rest.

        Pass `anyway` after a change to `outputs`, which is not noticed.
        """
        if not (self._edited or anyway):
            return
        self._edited = False
        order: list[Node] = []
        seen: set[Node] = set()
        readers: defaultdict[str, list[Node]] = defaultdict(list)
        stack: list[str | Node] = list(reversed(self.outputs))
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                order.append(item)
                continue
            node = self._producers.get(item)
            if node is None or node in seen or item in self.constants:
                continue
            seen.add(node)
            if self._aliases:
                node.inputs = [self.resolve(name) for name in node.inputs]
            reads = node.reads
            for name in reads:
                readers[name].append(node)
            stack += (node, *reversed(reads))
        self.nodes, self._readers, self._aliases = order, readers, {}
        self._producers = {name: node for node in order for name in node.outputs if name}
        self.constants = {
            name: value
            for name, value in self.constants.items()
            if name in readers or name in self.outputs
        }
