"""A loaded model, ready to run on qtool's kernels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from qtool.engine.blame import EngineBug, blame
from qtool.engine.coverage import CoverageCounter, WorkCount
from qtool.engine.decoding.calls import DecoderCalls
from qtool.engine.decoding.interface import Interface, NotFusable
from qtool.engine.decoding.plans import DecoderPlans, plan_decoder
from qtool.engine.feeds import checked_feeds, input_quant
from qtool.engine.graph import Graph
from qtool.engine.importer import import_model
from qtool.engine.program import Program
from qtool.engine.stage import SessionContext, Timing
from qtool.files import StrPath
from qtool.graph.load import ModelFile, load_outline
from qtool.kernels import Backend, Quant, get_backend
from qtool.resources import Resources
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
    decoder_plans: DecoderPlans | str
    """For `Decoder`: plans that serve a text of any length, or why there are none."""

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
        self._counter = CoverageCounter()
        self._resources = Resources(
            threads=self.threads, op_libraries=tuple(map(Path, op_libraries))
        )
        file = model if isinstance(model, ModelFile) else load_outline(model)
        self.inputs, self.outputs, self.files = file.inputs, file.outputs, file.files
        self.is_dynamic = any(op.startswith("DynamicQuantize") for op in file.op_types)
        self._quants: dict[str, Quant | None] = {}
        # Needed only after a failure, so a model that we read ourselves is not kept in memory.
        self._model = file.model if file is model else file.path.absolute()
        self._program: Program | Exception
        self.decoder_plans = "it has no cache"
        self._decoder: DecoderCalls | None = None
        try:
            self._load(import_model(file.model), kernels)
        except Exception as error:
            # ONNX Runtime notices weights that do not fit their layer only when it runs the
            # layer. So if it loads the model, the first inputs must decide whose fault this is.
            with suppress(EngineBug):
                blame(error, self._model, self._resources)
            self._program = error

    @classmethod
    def using(cls, resources: Resources, model: StrPath | ModelFile, backend: str | None) -> Self:
        libraries = resources.op_libraries
        return cls(
            model, resources.threads, backend, device=resources.device, op_libraries=libraries
        )

    def _load(self, graph: Graph, kernels: Backend) -> None:
        graph.fixed = {spec.name for spec in self.inputs if spec.dtype is not None}
        self._quants = {
            spec.name: input_quant(graph, spec.name)
            for spec in self.inputs
            if spec.dtype in (np.uint8, np.int8)
        }
        self._program = Program(graph, SessionContext(kernels, self._resources, self._counter))
        if (interface := Interface.of(self.inputs, self.outputs)).is_cached_decoder:
            try:
                self.decoder_plans = plan_decoder(graph, interface, kernels)
                self._decoder = DecoderCalls(self.decoder_plans, self._counter)
            except NotFusable as reason:
                self.decoder_plans = str(reason)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Outputs by name. An 8-bit input takes its codes, or a `QTensor` with any parameters."""
        return self._run(feeds, None)

    def profile(self, feeds: Mapping[str, Any]) -> list[Timing]:
        """Run once, and time every kernel call."""
        timings: list[Timing] = []
        self._run(feeds, timings)
        return timings

    def coverage(self) -> WorkCount:
        """Which layers ran where, over the runs so far."""
        return self._counter.coverage()

    def _run(self, feeds: Mapping[str, Any], timings: list[Timing] | None) -> dict[str, Array]:
        inputs = checked_feeds(feeds, self.inputs, self._quants)
        try:
            if isinstance(self._program, Exception):
                raise self._program
            if (
                self._decoder
                and timings is None
                and (served := self._decoder.run(self._named(inputs)))
            ):
                return {spec.name: served[spec.name] for spec in self.outputs}
            with np.errstate(all="ignore"):
                results = self._program(inputs, {}, timings)
        except Exception as error:
            blame(error, self._model, self._resources, self._named(inputs))
        return {spec.name: result for spec, result in zip(self.outputs, results, strict=True)}

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return {spec.name: x for spec, x in zip(self.inputs, inputs, strict=True)}
