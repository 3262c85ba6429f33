"""Ranking layers by what each costs at the model's output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import count

import numpy as np
import onnx_ir as ir

from qtool import progress
from qtool.data.dataset import Batch, Dataset
from qtool.errors import QtoolError, some_of
from qtool.evaluation.layers.matching import match_layers
from qtool.evaluation.layers.simulation import Call, Simulated, SimulatedLayer
from qtool.evaluation.layers.stages import Stages
from qtool.evaluation.layers.sums import LayerSums
from qtool.evaluation.layout import layout_of
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.results import MAX_SQNR_DB, LayerCost, Ranking
from qtool.evaluation.runners import Runner, with_float_interface
from qtool.evaluation.samples import draw, split, token_mask
from qtool.graph.load import ModelFile
from qtool.graph.randomness import repeatable, repeatable_file, seeded
from qtool.graph.save import open_unsaturated
from qtool.kernels.cpus import available_cpus
from qtool.signature import Array

MAX_SAMPLES = 32
MIN_SAMPLES = 4

# In multiply-accumulates: about half a minute of one core, and about half a second.
_WORK = 1e12
_LOCAL_WORK = 1e10
_WORK_OF_A_VALUE = 300
_MAX_WORKERS = 8  # each holds a layer's weights and a few activations
_UNEXPLAINED_DB = 6.0
_WHOLE_MODEL = ""


class LayerAnalysis:
    """To spread the work, give `run` a function that merges the `tally` of each part."""

    def __init__(self, model: ir.Model, quantized: ModelFile, options: EvalOptions) -> None:
        """`model` is the normalised float model."""
        model, quantized = repeatable(model), repeatable_file(quantized)
        self._model, self._quantized, self._options = model, quantized, options
        self._matches = match_layers(model, quantized)
        self._layers, self._ends = self._matches.found, _float_ends(model)
        cuts = [layer.result for layer in self._layers]
        reads = [value for layer in self._layers for value in layer.reads]
        self._stages = Stages(model, cuts, [*cuts, *reads, *self._ends], options.on("cpu"))
        self._workers = min(options.threads or available_cpus(), _MAX_WORKERS)

    @property
    def is_possible(self) -> bool:
        return bool(self._layers and self._ends)

    def run(
        self,
        dataset: Dataset,
        samples: int | None = None,
        seed: int = 0,
        tally: Callable[[Dataset], LayerSums] | None = None,
    ) -> Ranking:
        if not self.is_possible:
            why = " ".join(self._gaps()) or "It has no quantized Conv, Gemm, MatMul or table."
            raise QtoolError(
                f"--layers finds no layer to analyse in {self._quantized.path}. {why} "
                "Give the float model that it was made from, or leave --layers out."
            )
        chosen = self.sample(dataset, samples, seed)
        if tally is not None:
            return self.rank(tally(chosen))
        with progress.task("Analysing layers", len(chosen)) as advance:
            return self.rank(self.tally(chosen, advance))

    def sample(self, dataset: Dataset, samples: int | None = None, seed: int = 0) -> Dataset:
        """Unless `samples` says how many, fewer for a larger model."""
        if samples is None:
            work = self._work(self._call(next(dataset.subset([0]).batches(1))))
            reruns = 4 + len(self._layers) / 2
            samples = int(np.clip(_WORK / (work * reruns), MIN_SAMPLES, MAX_SAMPLES))
        return dataset.subset(draw(dataset, samples, seed))

    def tally(self, dataset: Dataset, advance: progress.Advance = lambda steps: None) -> LayerSums:
        sums = LayerSums()
        with ThreadPoolExecutor(self._workers) as pool:
            for batch in dataset.batches(1):
                call = self._call(batch)
                tapped = self._run_quantized(seeded(batch.feeds, self._quantized.model))
                for part in pool.map(partial(self._measure, call, tapped), self._layers):
                    sums.merge(part)
                self._add_outputs(sums, _WHOLE_MODEL, call, tapped)
                sums.samples += batch.count
                advance(batch.count)
        return sums

    def rank(self, sums: LayerSums) -> Ranking:
        costs = sorted((self._cost(x, sums) for x in self._layers), key=lambda c: c.output_sqnr_db)
        warnings = [*self._gaps(), *self._doubts(costs, sums)]
        return Ranking(layers=costs, samples=sums.samples, warnings=warnings)

    def local_sqnrs(self, dataset: Dataset) -> dict[str, float | None]:
        """The cheap part alone, on as many samples as a moment allows."""
        if not self._layers:
            return {}
        first = self._call(next(dataset.subset([0]).batches(1)))
        affordable = min(int(_LOCAL_WORK / self._work(first)), MAX_SAMPLES // first.batch.count)
        others = np.linspace(0, len(dataset), min(affordable, len(dataset)), False, dtype=int)[1:]
        with ThreadPoolExecutor(self._workers) as pool:
            batches = dataset.subset(others.tolist()).batches(1) if len(others) else ()
            calls = [first, *pool.map(self._call, batches)]
            found = pool.map(partial(_local_sqnr, calls), self._layers)
            return {str(x.node.name): db for x, db in zip(self._layers, found, strict=True)}

    def _call(self, batch: Batch) -> Call:
        mask = token_mask(batch)
        if mask is not None and not batch.whole_call:
            mask = mask[: batch.count]
        tensors = self._stages.run(seeded(batch.feeds, self._model))
        return Call(replace(batch, token_mask=mask), tensors)

    def _work(self, call: Call) -> float:
        values = sum(np.size(x) for x in call.tensors.values() if isinstance(x, np.ndarray))
        return max(sum(layer.macs(call) for layer in self._layers) + _WORK_OF_A_VALUE * values, 1)

    @cached_property
    def _run_quantized(self) -> Runner:
        """Also gives each layer's result."""
        model = self._matches.model
        for layer in self._layers:
            if layer.tap is not None and not layer.tap.is_graph_output():
                model.graph.outputs.append(layer.tap)
        session = open_unsaturated(
            model,
            what="the quantized model",
            resources=self._options.on("cpu"),
            config={"session.disable_quant_qdq": "1"},  # the arithmetic that the file states
        )
        return with_float_interface(session.run, self._quantized)

    @np.errstate(all="ignore")
    def _measure(self, call: Call, tapped: Mapping[str, Array], layer: Simulated) -> LayerSums:
        sums, name, outcome = LayerSums(), str(layer.node.name), layer.prepare()(call, True)
        expected = layer.visible(call[layer.result], call)
        for kind, actual in {
            "local": outcome.result,
            "weights": outcome.from_weights,
            "activations": outcome.from_activations,
            "accumulated": None
            if layer.tap is None
            else layer.from_tap(tapped[str(layer.tap.name)]),
        }.items():
            if actual is not None and actual.shape == outcome.result.shape:
                sums.add_error((name, kind), expected, layer.visible(actual, call))
        for side, (clipped, values) in zip(("input", "result"), outcome.clipped, strict=False):
            sums.add((name, "clipped", side), values, clipped)
        ends = [str(value.name) for value in self._ends]
        outputs = self._stages.rerun(call.tensors, layer.result, outcome.result, ends)
        self._add_outputs(sums, name, call, outputs)
        return sums

    @np.errstate(all="ignore")
    def _add_outputs(
        self, sums: LayerSums, name: str, call: Call, outputs: Mapping[str, Array]
    ) -> None:
        for value in self._ends:
            end = str(value.name)
            if end not in outputs:
                continue
            for sample in split(call.batch, count(), {end: call[value]}, {end: outputs[end]}):
                if end in sample.reference:
                    layout, expected = layout_of(value, sample), sample.reference[end]
                    actual = sample.quantized.get(end, np.empty(0))
                    if actual.shape == expected.shape:
                        actual = layout.rows(actual, sample)
                    sums.add_error((name, "output", end), layout.rows(expected, sample), actual)

    def _at_output(self, name: str, sums: LayerSums) -> float:
        """Of the worst output, as --min-sqnr judges."""
        found = (sums.sqnr(name, "output", str(value.name)) for value in self._ends)
        return min((db for db in found if db is not None), default=MAX_SQNR_DB)

    def _cost(self, layer: Simulated, sums: LayerSums) -> LayerCost:
        name = str(layer.node.name)
        weights, activations = sums.sqnr(name, "weights"), sums.sqnr(name, "activations")
        shares = (sums.share(name, "clipped", side) for side in ("input", "result"))
        by_activations = weights is not None and activations is not None and activations < weights
        return LayerCost(
            name=name,
            op_type=layer.node.meta.get("original_op_type", layer.node.op_type),
            treatment=layer.treatment,
            output_sqnr_db=self._at_output(name, sums),
            local_sqnr_db=sums.sqnr(name, "local"),
            accumulated_sqnr_db=sums.sqnr(name, "accumulated"),
            clipping_rate=max((share for share in shares if share is not None), default=None),
            weight_sqnr_db=weights,
            activation_sqnr_db=activations,
            blame="activations" if by_activations else "weights",
        )

    def _gaps(self) -> Iterator[str]:
        for reason, names in self._matches.missed.items():
            yield f"Not analysed: {some_of(names)} ({reason})."

    def _doubts(self, costs: Sequence[LayerCost], sums: LayerSums) -> Iterator[str]:
        layers = (layer for layer in self._layers if isinstance(layer, SimulatedLayer))
        if unlike := [str(layer.node.name) for layer in layers if layer.weights_differ()]:
            yield (
                f"The weights of {some_of(unlike)} are far from the float model's. If another tool "
                "rescaled them or left BatchNorm unfolded, or this is another float model, their "
                "figures mean nothing."
            )
        together = -10 * np.log10(sum(10 ** (-cost.output_sqnr_db / 10) for cost in costs))
        if (whole := self._at_output(_WHOLE_MODEL, sums)) < min(together - _UNEXPLAINED_DB, 60):
            yield (
                f"The layers' costs add up to {together:.1f} dB, yet the model has {whole:.1f} dB. "
                "Their errors compound, or tensors between them are quantized too: look for where "
                "the accumulated SQNR falls."
            )


@np.errstate(all="ignore")
def _local_sqnr(calls: Sequence[Call], layer: Simulated) -> float | None:
    sums, replay = LayerSums(), layer.prepare()
    for call in calls:
        results = call[layer.result], replay(call, False).result
        sums.add_error((), *(layer.visible(result, call) for result in results))
    return sums.sqnr()


def _float_ends(model: ir.Model) -> list[ir.Value]:
    """The float outputs. With none, as after an ArgMax, the last floats before the outputs."""
    values = list(model.graph.outputs)
    seen: set[ir.Value] = set()
    while values:
        nodes = {v: node for v in values if (node := v.producer()) and v not in seen}
        if floats := [value for value in nodes if _is_float_tensor(value)]:
            return floats
        seen.update(nodes)
        values = [value for node in nodes.values() for value in node.inputs if value is not None]
    return []


def _is_float_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
