"""Quantizing one node of a plan at a time, and measuring the error there and at the outputs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from qtool import progress
from qtool.data.dataset import Batch, Dataset
from qtool.graph.ends import float_ends
from qtool.graph.layers import Weight, find_layers, find_other_weights
from qtool.graph.randomness import repeatable, seeded
from qtool.kernels.cpus import available_cpus
from qtool.measure.error import ErrorSums
from qtool.measure.tokens import real_token_mask
from qtool.quantization.formats import Treatment
from qtool.quantization.plan import Plan
from qtool.quantization.sensitivity.replay import Call, SimulatedLayer, SimulatedNode
from qtool.quantization.sensitivity.stages import Stages
from qtool.resources import Resources

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 32
# In multiply-accumulates: about half a minute of one core, and about half a second.
_WORK = 1e12
_LOCAL_WORK = 1e10
_WORK_OF_A_VALUE = 300
_MAX_WORKERS = 8  # each holds a layer's weights and a few activations


@dataclass(frozen=True)
class Sensitivity:
    """What quantizing one node alone costs. The report's `LayerCost` explains the fields."""

    name: str
    op_type: str
    treatment: Treatment
    output_sqnr_db: float
    local_sqnr_db: float | None
    weight_sqnr_db: float | None
    activation_sqnr_db: float | None
    clipping_rate: float | None
    blame: Literal["weights", "activations"]


class Simulation:
    """Covers the nodes of the main graph whose quantized weights the plan holds."""

    def __init__(self, model: ir.Model, plan: Plan, resources: Resources) -> None:
        """`model` is the normalised float model."""
        self._model = model = repeatable(model)
        self.nodes, self.ends = _simulated_nodes(model, plan), float_ends(model)
        cuts = [value for node in self.nodes for value in node.results]
        reads = [value for node in self.nodes for value in node.reads]
        self._stages = Stages(model, cuts, [*cuts, *reads, *self.ends], resources)
        self._workers = min(resources.threads or available_cpus(), _MAX_WORKERS)

    @property
    def is_possible(self) -> bool:
        return bool(self.nodes and self.ends)

    def affordable_samples(self, dataset: Dataset) -> int:
        """For `tally`, which runs the rest of the model again for each node."""
        work = self._work(self._first_call(dataset)) * (4 + len(self.nodes) / 2)
        return int(np.clip(_WORK / work, _FEWEST_SAMPLES, _MOST_SAMPLES))

    def tally(
        self,
        dataset: Dataset,
        advance: progress.Advance = lambda steps: None,
        also: Callable[[Call, ErrorSums], None] = lambda call, sums: None,
    ) -> ErrorSums:
        """`also` may add measurements of its own for each call of the float model."""
        sums = ErrorSums()
        with ThreadPoolExecutor(self._workers) as pool:
            for batch in dataset.batches(1):
                call = self._call(batch)
                for part in pool.map(partial(self._measure, call), self.nodes):
                    sums.merge(part)
                also(call, sums)
                sums.samples += batch.count
                advance(batch.count)
        return sums

    def sensitivities(self, sums: ErrorSums) -> list[Sensitivity]:
        """The costliest node first."""
        found = (_sensitivity(node, sums) for node in self.nodes)
        return sorted(found, key=lambda cost: cost.output_sqnr_db)

    def local_sqnrs(self, dataset: Dataset) -> dict[str, float | None]:
        """The cheap part alone, on as many samples as a moment allows."""
        if not self.nodes:
            return {}
        first = self._first_call(dataset)
        affordable = min(int(_LOCAL_WORK / self._work(first)), _MOST_SAMPLES // first.batch.count)
        others = np.linspace(0, len(dataset), min(affordable, len(dataset)), False, dtype=int)[1:]
        with ThreadPoolExecutor(self._workers) as pool:
            batches = dataset.subset(others.tolist()).batches(1) if len(others) else ()
            calls = [first, *pool.map(self._call, batches)]
            found = pool.map(partial(self._local_sqnr, calls), self.nodes)
            return {node.name: db for node, db in zip(self.nodes, found, strict=True)}

    def _first_call(self, dataset: Dataset) -> Call:
        return self._call(next(dataset.subset([0]).batches(1)))

    def _call(self, batch: Batch) -> Call:
        tensors = self._stages.run(seeded(batch.feeds, self._model))
        return Call(replace(batch, token_mask=real_token_mask(batch)), tensors)

    def _work(self, call: Call) -> float:
        values = sum(np.size(x) for x in call.tensors.values() if isinstance(x, np.ndarray))
        return max(sum(node.macs(call) for node in self.nodes) + _WORK_OF_A_VALUE * values, 1)

    @np.errstate(all="ignore")
    def _measure(self, call: Call, node: SimulatedNode) -> ErrorSums:
        sums, weights = ErrorSums(), node.dequantized()
        node.add_causes(sums, self._stages, call, weights)
        results = node.replay(self._stages, call, weights)
        node.add_error(sums, "local", call, results[0])
        changed = {str(value.name): x for value, x in zip(node.results, results, strict=True)}
        outputs = self._stages.rerun(call.tensors, changed, [str(v.name) for v in self.ends])
        sums.add_outputs(node.name, self.ends, call.batch, call.tensors, outputs)
        return sums

    @np.errstate(all="ignore")
    def _local_sqnr(self, calls: list[Call], node: SimulatedNode) -> float | None:
        sums, weights = ErrorSums(), node.dequantized()
        for call in calls:
            node.add_error(sums, "local", call, node.replay(self._stages, call, weights)[0])
        return sums.sqnr(node.name, "local")


def _simulated_nodes(model: ir.Model, plan: Plan) -> list[SimulatedNode]:
    def is_quantized(weight: Weight) -> bool:
        return weight.slot in plan.weights and plan[weight].weights is not None

    others: dict[ir.Node, list[Weight]] = {}
    for weight in filter(is_quantized, find_other_weights(model)):
        others.setdefault(weight.node, []).append(weight)
    found = {node: SimulatedNode(weights, plan) for node, weights in others.items()}
    found |= {x.node: SimulatedLayer(x, plan) for x in filter(is_quantized, find_layers(model))}
    return [found[node] for node in model.graph if node in found]


def _sensitivity(node: SimulatedNode, sums: ErrorSums) -> Sensitivity:
    name = node.name
    local, weights, activations = (sums.sqnr(name, x) for x in ("local", "weights", "activations"))
    shares = (sums.share(name, f"clipped {side}") for side in ("input", "result"))
    by_activations = weights is not None and activations is not None and activations < weights
    return Sensitivity(
        name=name,
        op_type=node.node.meta.get("original_op_type", node.node.op_type),
        treatment=node.treatment,
        output_sqnr_db=sums.output_sqnr(name),
        local_sqnr_db=local,
        weight_sqnr_db=local if weights is None else weights,
        activation_sqnr_db=activations,
        clipping_rate=max((share for share in shares if share is not None), default=None),
        blame="activations" if by_activations else "weights",
    )
