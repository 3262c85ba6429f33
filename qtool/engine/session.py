"""A loaded model, ready to run on qtool's kernels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.engine.coverage import Coverage, Tally
from qtool.engine.feeds import checked_feeds, input_quant
from qtool.engine.graph import import_graph, inlined
from qtool.engine.lower import MODEL_FAULTS
from qtool.engine.program import Program
from qtool.engine.stage import Context, Timing
from qtool.errors import QtoolError, brief
from qtool.files import StrPath
from qtool.graph.load import ModelFile, load_model
from qtool.kernels import get_backend
from qtool.signature import Array, TensorSpec


class Session:
    """Runs an ONNX model: int8 layers on qtool's kernels, other float work in ONNX Runtime.

    One session may be called from several threads at once, and after a fork.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    backend: str
    isa: str
    threads: int
    files: tuple[Path, ...]
    """The model file, then its external data."""
    is_dynamic: bool
    """Whether ranges are found at run time, so that a sample's batch-mates affect its result."""

    def __init__(
        self,
        model: StrPath | ModelFile,
        threads: int | None = None,
        backend: str | None = None,
        *,
        device: str | None = None,
        op_libraries: Sequence[StrPath] = (),
    ) -> None:
        kernels = get_backend(backend, threads, device)
        self.backend, self.isa, self.threads = kernels.name, kernels.isa, kernels.threads
        file = model if isinstance(model, ModelFile) else load_model(model)
        self.inputs, self.outputs = file.inputs, file.outputs
        self.files = file.files
        self.is_dynamic = any(op.startswith("DynamicQuantize") for op in file.op_types)
        self._tally = Tally()
        try:
            source = inlined(file.model)
            opsets = dict(source.opset_imports)
            graph = import_graph(source.graph, opsets.get("", 1))
            graph.fixed = {spec.name for spec in self.inputs if spec.dtype is not None}
            graph.tidy()
            self._quants = {
                spec.name: input_quant(graph, spec.name)
                for spec in self.inputs
                if spec.dtype in (np.uint8, np.int8)
            }
            context = Context(kernels, opsets, tuple(map(Path, op_libraries)), self._tally)
            self._program = Program(graph, context)
        except (*MODEL_FAULTS, RuntimeError) as error:
            raise QtoolError(
                f"{file.path} is not a valid model ({brief(error, 200)}). Export it again."
            ) from error
        if file is not model:
            _release_weights(file.model)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Outputs by name. An 8-bit input takes its codes, or a `QTensor` with any parameters."""
        return self._run(feeds, None)

    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        """Run once, and time every kernel call."""
        timings: list[Timing] = []
        self._run(feeds, timings)
        return timings

    def coverage(self) -> Coverage:
        """Which layers ran where, over the runs so far."""
        return self._tally.coverage()

    def _run(self, feeds: Mapping[str, Any], timings: list[Timing] | None) -> dict[str, Array]:
        inputs = checked_feeds(feeds, self.inputs, self._quants)
        try:
            with np.errstate(all="ignore"):
                results = self._program(inputs, {}, timings)
        except MODEL_FAULTS as error:
            raise QtoolError(
                f"Cannot run the model on these inputs: {brief(error).rstrip('.')}. "
                "Check that the data suits the model, and that there is memory for the batch."
            ) from error
        return {spec.name: result for spec, result in zip(self.outputs, results, strict=True)}


def _release_weights(model: ir.Model) -> None:
    """The graph has cycles, so the file's bytes would otherwise wait for the garbage collector."""
    for graph in (model.graph, *model.graph.subgraphs()):
        for value in graph.initializers.values():
            value.const_value = None
        for node in graph:
            if node.attributes:
                node.attributes.clear()
