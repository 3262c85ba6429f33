"""A loaded model, ready to run on qtool's kernels."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qtool.engine.coverage import Coverage, Tally
from qtool.engine.feeds import checked_feeds, input_quant
from qtool.engine.importer import all_nodes, spec_of
from qtool.engine.lower import MODEL_FAULTS
from qtool.engine.program import Program
from qtool.engine.source import Source, opened
from qtool.engine.stage import Context, Timing
from qtool.errors import QtoolError, brief
from qtool.files import StrPath
from qtool.kernels import get_backend
from qtool.signature import Array, TensorSpec

if TYPE_CHECKING:
    from qtool.graph.load import ModelFile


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
        model: "StrPath | ModelFile",
        threads: int | None = None,
        backend: str | None = None,
        *,
        device: str | None = None,
        op_libraries: Sequence[StrPath] = (),
    ) -> None:
        kernels = get_backend(backend, threads, device)
        self.backend, self.isa, self.threads = kernels.name, kernels.isa, kernels.threads
        self._tally = Tally()
        try:
            with opened(model) as source:
                libraries = tuple(map(Path, op_libraries))
                self._load(source, Context(kernels, source.opsets, libraries, self._tally))
        except (*MODEL_FAULTS, OSError, RuntimeError) as error:
            raise QtoolError(
                f"{getattr(model, 'path', model)} is not a valid model ({brief(error, 200)}). "
                "Export or copy it again."
            ) from error

    def _load(self, source: Source, context: Context) -> None:
        graph, proto = source.graph(), source.proto.graph
        self.inputs = tuple(spec_of(value) for value in proto.input if value.name in graph.inputs)
        self.outputs, self.files = tuple(map(spec_of, proto.output)), source.files
        self.is_dynamic = any(n.op_type.startswith("DynamicQuantize") for n in all_nodes(proto))
        graph.fixed = {spec.name for spec in self.inputs if spec.dtype is not None}
        self._quants = {
            spec.name: input_quant(graph, spec.name)
            for spec in self.inputs
            if spec.dtype in (np.uint8, np.int8)
        }
        self._program = Program(graph, context)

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
