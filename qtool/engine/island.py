"""A run of float operators that ONNX Runtime executes as a model of its own."""

import os
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qtool.engine.coverage import LayerWork
from qtool.engine.graph import Graph, Node
from qtool.engine.island_work import Counted, counted_nodes, measure_work
from qtool.engine.ops.elementwise import is_plain
from qtool.engine.stage import SessionContext, Timing
from qtool.errors import QtoolError
from qtool.notices import warn
from qtool.runtime import OrtSession
from qtool.signature import Array, TensorSpec

_INLINE_BYTES = 4096
_REMEMBERED_SHAPES = 256
_MOST_AXES = 8
_BUILT_IN_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.")
# Whatever int8 is left for ONNX Runtime must neither saturate nor be applied to float inputs.
_EXACT = {
    "session.disable_quant_qdq": "1",
    "session.x64quantprecision": "1",
    "session.qdq_matmulnbits_accuracy_level": "1",
}
# A session's threads do not survive a fork, and destroying it in the child would wait for them.
_inherited: list[object] = []


class Island:
    """Sessions are opened on first use, when the types of the inputs are plain to see."""

    def __init__(
        self, graph: Graph, nodes: Sequence[Node], outputs: Sequence[str], context: SessionContext
    ) -> None:
        self._context, self._outputs = context, list(outputs)
        for node in nodes if not context.resources.op_libraries else ():
            if ":" in node.op and not node.op.startswith(_BUILT_IN_DOMAINS):
                raise QtoolError(
                    f"The node {node.name!r} is the custom operator {node.op}. "
                    "Load its library with --op-library."
                )
        self.name = nodes[0].name + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
        made = {name for node in nodes for name in node.outputs}
        reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        self._inputs = [name for name in reads if name not in graph.constants]
        self._declared = {n: graph.declared[n] for n in self._inputs if n in graph.fixed}
        self._weights: dict[str, Array] = {}
        self._model = self._build(graph, nodes, [n for n in reads if n in graph.constants])
        self._counted: list[Counted] = counted_nodes(nodes)
        self._sessions: dict[Hashable, OrtSession] = {}
        self._work: dict[Hashable, _Work] = {}
        self._process, self._states_ranks = os.getpid(), True
        if all(name in self._declared for name in self._inputs):
            self._session({})

    def run(self, values: dict[str, Any], timings: list[Timing] | None) -> None:
        feeds = {name: values[name] for name in self._inputs}
        session, start = self._session(feeds), time.perf_counter()
        values.update(session.run(feeds))
        seconds = time.perf_counter() - start
        work = self._work_on(feeds)
        self._context.counter.count(work)
        if timings is not None:
            macs = sum(layer.macs for layer in work.layers)
            timings.append(Timing(self.name, "onnxruntime", macs, seconds))

    def measure(self, feeds: Mapping[str, Any]) -> list[LayerWork]:
        if not self._counted:
            return []
        try:
            return measure_work(self._typed(feeds), self._counted, feeds, self._open)
        except QtoolError as error:
            warn(f"The float work of {self.name} is missing from the count. {error}")
            return []

    def _build(self, graph: Graph, nodes: Sequence[Node], constants: list[str]) -> onnx.ModelProto:
        opsets = {"com.microsoft": 1, **graph.opsets}
        model = onnx.ModelProto(
            ir_version=10, opset_import=[helper.make_opsetid(*pair) for pair in opsets.items()]
        )
        model.graph.name = "island"
        model.graph.node.extend(map(_serialized, nodes))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._outputs)
        for name, source in _unshared(graph, model.graph.node, constants).items():
            array = graph.array(source)
            if array.nbytes <= _INLINE_BYTES or not is_plain(array.dtype):
                model.graph.initializer.append(_inline(array, name))
                continue
            self._weights[name] = np.ascontiguousarray(array)
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=dtype)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
        return model

    def _typed(self, feeds: Mapping[str, Any]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for name in self._inputs:
            model.graph.input.append(_value_info(name, self._declared.get(name), feeds.get(name)))
            if not self._states_ranks and name not in self._declared:
                _restate_shape(model.graph.input[-1], feeds.get(name))
        return model

    def _open(self, model: onnx.ModelProto, **settings: Any) -> OrtSession:
        return OrtSession(
            model.SerializeToString(),
            what=f"the model's float part ({self.name})",
            resources=self._context.resources,
            config=_EXACT,
            **settings,
        )

    def _session(self, feeds: Mapping[str, Any]) -> OrtSession:
        if self._process != os.getpid():
            _inherited.append(self._sessions)
            self._sessions, self._process = {}, os.getpid()
        key = tuple(_kind_of(x) for name, x in feeds.items() if name not in self._declared)
        if not self._states_ranks:
            key += tuple(len(x) for x in feeds.values() if _is_sizes(x))
        if key not in self._sessions:
            try:
                self._sessions[key] = self._open(self._typed(feeds), weights=self._weights)
            except QtoolError:
                if not self._states_ranks:
                    raise
                # ONNX's shape inference takes some open sizes for zero, as in Resize and Attention.
                self._states_ranks = False
                return self._session(feeds)
        return self._sessions[key]

    def _work_on(self, feeds: Mapping[str, Any]) -> "_Work":
        key = tuple(getattr(x, "shape", None) for x in feeds.values())
        if (work := self._work.get(key)) is None:
            if len(self._work) >= _REMEMBERED_SHAPES:
                self._work = {}
            work = self._work[key] = _Work(self, {n: _stand_in(x) for n, x in feeds.items()})
        return work


@dataclass(eq=False)
class _Work:
    """Measured only if somebody asks for the coverage."""

    island: Island
    feeds: Mapping[str, Any]

    @cached_property
    def layers(self) -> list[LayerWork]:
        return self.island.measure(self.feeds)


def _stand_in(value: Any) -> Any:
    """Small tensors may be shapes, so they are kept. Large ones are remembered as zeros."""
    if not isinstance(value, np.ndarray):
        return value
    large = value.nbytes > _INLINE_BYTES and value.dtype.kind in "fiu"
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if large else value.copy()


def _kind_of(value: Any) -> Hashable:
    if isinstance(value, list):
        return "sequence", value[0].dtype if value else None
    return value.dtype, value.ndim


def _value_info(name: str, declared: TensorSpec | None, value: Any) -> onnx.ValueInfoProto:
    def code(dtype: np.dtype[Any]) -> int:
        return helper.np_dtype_to_tensor_dtype(np.dtype(object) if dtype.kind == "U" else dtype)

    if declared and declared.dtype is not None:
        return helper.make_tensor_value_info(name, code(declared.dtype), declared.shape)
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, code(dtype), None)
    return helper.make_tensor_value_info(name, code(value.dtype), [None] * value.ndim)


def _restate_shape(info: onnx.ValueInfoProto, value: Any) -> None:
    """A list of sizes gets its length, and any other tensor no shape at all."""
    if _is_sizes(value):
        info.type.tensor_type.shape.dim[0].dim_value = len(value)
    elif info.type.HasField("tensor_type"):
        info.type.tensor_type.ClearField("shape")


def _is_sizes(value: Any) -> bool:
    is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.int64
    return is_vector and len(value) <= _MOST_AXES


def _unshared(
    graph: Graph, nodes: Iterable[onnx.NodeProto], constants: list[str]
) -> dict[str, str]:
    """Renames int8 constants apart, as `graph.passes.unshare` does. Gives each name's source."""
    sources, read = {name: name for name in constants}, set()
    for node in nodes:
        for index, name in enumerate(node.input):
            if name in read and name in sources and graph.dtype(name) == np.int8:
                node.input[index] = graph.mint()
                sources[node.input[index]] = name
            read.add(name)
    return sources


def _inline(array: Array, name: str) -> onnx.TensorProto:
    return numpy_helper.from_array(
        array.astype(object) if array.dtype.kind in "SU" else array, name
    )


def _serialized(node: Node) -> onnx.NodeProto:
    if node.origin is None:
        domain = node.op.rpartition(":")[0]
        proto = helper.make_node(node.op_type, [], [], node.name, domain=domain, **node.attrs)
    else:
        proto = onnx.NodeProto()
        proto.CopyFrom(node.origin)
    proto.input[:], proto.output[:] = node.inputs, node.outputs
    for attribute in proto.attribute if node.op == "com.microsoft:MatMulNBits" else ():
        if attribute.name == "accuracy_level":
            attribute.i = 1  # float32, where a higher level would round the input
    proto.ClearField("name")  # rewrites repeat names, which ONNX Runtime refuses
    return proto
