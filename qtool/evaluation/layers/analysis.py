"""`eval --layers`: a quantized file's layers, ranked by what each costs at the model's output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property

import numpy as np
import onnx_ir as ir

from qtool import progress
from qtool.data.dataset import Dataset
from qtool.data.subsets import draw
from qtool.errors import QtoolError, some_of
from qtool.evaluation.layers.matching import recover_plan
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.results import LayerCost, Ranking
from qtool.evaluation.runners import Runner, with_float_interface
from qtool.graph.load import ModelFile
from qtool.graph.query import constant
from qtool.graph.randomness import repeatable_file, seeded
from qtool.graph.save import open_unsaturated
from qtool.measure.error import ErrorSums
from qtool.quantization.sensitivity.replay import Call, SimulatedNode
from qtool.quantization.sensitivity.simulation import Simulation

_UNEXPLAINED_DB = 6.0
_WHOLE_MODEL = ""


class LayerAnalysis:
    """To spread the work, give `run` a function that merges the `tally` of each part."""

    def __init__(self, model: ir.Model, quantized: ModelFile, options: EvalOptions) -> None:
        """`model` is the normalised float model."""
        self._quantized, self._resources = repeatable_file(quantized), options.on("cpu")
        self._recovered = recover_plan(model, self._quantized)
        self._simulation = Simulation(model, self._recovered.plan, self._resources)
        self._results = {
            node: self._recovered.results.get(node.name, str(node.results[0].name))
            for node in self._simulation.nodes
        }

    def run(
        self,
        dataset: Dataset,
        samples: int | None = None,
        seed: int = 0,
        tally: Callable[[Dataset], ErrorSums] | None = None,
    ) -> Ranking:
        if not self._simulation.is_possible:
            why = " ".join(self._gaps()) or "It has no quantized Conv, Gemm, MatMul or table."
            raise QtoolError(
                f"--layers finds no layer to analyse in {self._quantized.path}. {why} "
                "Give the float model that it was made from, or leave --layers out."
            )
        count = samples or self._simulation.affordable_samples(dataset)
        chosen = dataset.subset(draw(dataset, count, seed))
        if tally is not None:
            return self.rank(tally(chosen))
        with progress.task("Analysing layers", len(chosen)) as advance:
            return self.rank(self.tally(chosen, advance))

    def tally(self, dataset: Dataset, advance: progress.Advance = lambda steps: None) -> ErrorSums:
        return self._simulation.tally(dataset, advance, also=self._add_accumulated)

    def rank(self, sums: ErrorSums) -> Ranking:
        costs = [
            LayerCost(**asdict(cost), accumulated_sqnr_db=sums.sqnr(cost.name, "accumulated"))
            for cost in self._simulation.sensitivities(sums)
        ]
        warnings = [*self._gaps(), *self._doubts(costs, sums)]
        return Ranking(layers=costs, samples=sums.samples, warnings=warnings)

    @cached_property
    def _run_quantized(self) -> Runner:
        """Also gives each layer's result."""
        model, wanted = self._recovered.model, set(self._results.values())
        results = [value for node in model.graph for value in node.outputs if value.name in wanted]
        model.graph.outputs.extend(value for value in results if not value.is_graph_output())
        session = open_unsaturated(
            model,
            what="the quantized model",
            resources=self._resources,
            config={"session.disable_quant_qdq": "1"},  # the arithmetic that the file states
        )
        return with_float_interface(session.run, self._quantized)

    @np.errstate(all="ignore")
    def _add_accumulated(self, call: Call, sums: ErrorSums) -> None:
        tensors = self._run_quantized(seeded(call.batch.feeds, self._quantized.model))
        for node, name in self._results.items():
            if name in tensors and tensors[name].shape == call[node.results[0]].shape:
                node.add_error(sums, "accumulated", call, node.restored(tensors[name]))
        ends = [value for value in self._simulation.ends if value.name in tensors]
        sums.add_outputs(_WHOLE_MODEL, ends, call.batch, call.tensors, tensors)

    def _gaps(self) -> Iterator[str]:
        for reason, names in self._recovered.missed.items():
            yield f"Not analysed: {some_of(names)} ({reason})."

    def _doubts(self, costs: Sequence[LayerCost], sums: ErrorSums) -> Iterator[str]:
        if unlike := [node.name for node in self._simulation.nodes if _weights_differ(node)]:
            yield (
                f"The weights of {some_of(unlike)} are far from the float model's. If another tool "
                "rescaled them or left BatchNorm unfolded, or this is another float model, their "
                "figures mean nothing."
            )
        together = -10 * np.log10(sum(10 ** (-cost.output_sqnr_db / 10) for cost in costs))
        if (whole := sums.output_sqnr(_WHOLE_MODEL)) < min(together - _UNEXPLAINED_DB, 60):
            yield (
                f"The layers' costs add up to {together:.1f} dB, yet the model has {whole:.1f} dB. "
                "Their errors compound, or tensors between them are quantized too: look for where "
                "the accumulated SQNR falls."
            )


def _weights_differ(node: SimulatedNode) -> bool:
    """By more than rounding would, as when a tool has rescaled them unseen."""
    pairs = ((np.asarray(constant(value)), x) for value, x in node.dequantized().items())
    return any(np.linalg.norm(x - original) > np.linalg.norm(original) / 2 for original, x in pairs)
