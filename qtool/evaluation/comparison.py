"""A float model and its data, ready to score any number of quantized versions."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count

import numpy as np

from qtool import progress, qnn
from qtool.data.dataset import Batch, Dataset
from qtool.data.subsets import spread
from qtool.errors import QtoolError
from qtool.evaluation.fidelity import Fidelity
from qtool.evaluation.gates import check_gates
from qtool.evaluation.layout import layout_of
from qtool.evaluation.metrics.evidence import Evidence
from qtool.evaluation.metrics.registry import canonical
from qtool.evaluation.metrics.tasks import choose_task
from qtool.evaluation.options import EvalOptions, Gates
from qtool.evaluation.runners import Runner, float_runner
from qtool.evaluation.samples import Outputs, as_outputs, split
from qtool.evaluation.sanity import InputRanges
from qtool.evaluation.tally import Tallies, Tally
from qtool.generation.runner import guided, prompted
from qtool.graph.load import ModelFile
from qtool.memory import release_memory
from qtool.signature import Array

MAX_BATCH_SIZE, BATCH_BYTES = 16, 4 << 20
# Where a range spans the call, a larger batch is a harder test.
MAX_DYNAMIC_BATCH_SIZE, DYNAMIC_BATCH_BYTES = 64, 128 << 20
KEPT_OUTPUT_BYTES = 512 << 20

_PROBE_SIZE = 3  # axes of size 1 or 2 occur in outputs that have no batch axis
_LABELS_SEEN = 16


class Comparison:
    """Making one is quick, and raises for a metric or a gate that this data cannot give."""

    def __init__(
        self,
        model: ModelFile,
        dataset: Dataset,
        options: EvalOptions | None = None,
        gates: Gates | None = None,
        *,
        keep_float_outputs: bool = False,
    ) -> None:
        """With `keep_float_outputs`, later scorings reuse them, up to `KEPT_OUTPUT_BYTES`."""
        self.model, self.dataset = model, dataset
        self.options, self.gates = options or EvalOptions(), gates or Gates()
        if self.options.engine == "qnn" and qnn.is_simulated() and self.gates.min_speedup:
            raise QtoolError(
                "The simulator's time says nothing of the NPU's, so --min-speedup needs a device."
            )
        self._kept: dict[tuple[int, ...], Outputs] = {}
        self._room = KEPT_OUTPUT_BYTES if keep_float_outputs and not model.generates else 0
        asked = set(map(canonical, (*self.gates.metric_names, *map(str, self.options.metric))))
        self._is_prompted = model.generates == "continuation" and "words_changed" in asked

        batch, outputs = self._probe()
        self._sample_bytes = _sample_bytes(batch, outputs)
        sample = next(split(guided(batch, outputs), count(), outputs, outputs))
        layouts = {str(v.name): layout_of(v, sample) for v in model.results}
        labels = [] if batch.labels is None else _some_labels(dataset)
        evidence = Evidence(model, sample, labels, dataset, lambda x: as_outputs(self.run_float(x)))
        task = choose_task(evidence, layouts, self.options, self.gates.metric_names)
        fidelities = [Fidelity(lay, outputs[n].dtype.kind == "f") for n, lay in layouts.items()]
        self._blank = Tally(task, fidelities, InputRanges())
        self.labelled = bool(labels)
        self.metric_names, self.inferred = task.metric_names, task.inferred
        copy.deepcopy(self._blank).add(sample)  # labels that do not fit are found now
        check_gates(self.gates, task, outputs, dataset)

    @cached_property
    def run_float(self) -> Runner:
        return float_runner(self.model, self.options)

    def close_float(self) -> None:
        """It is opened again when it is next needed."""
        vars(self).pop("run_float", None)
        release_memory(self.model.size_bytes)

    def batch_size(self, dynamic: bool) -> int:
        """`dynamic` says that a range spans the call."""
        if self.model.generates:
            return 1
        if self.options.batch_size or self._sample_bytes is None:
            return self.options.batch_size or 1
        if dynamic:
            return min(max(DYNAMIC_BATCH_BYTES // self._sample_bytes, 2), MAX_DYNAMIC_BATCH_SIZE)
        return min(max(BATCH_BYTES // self._sample_bytes, 1), MAX_BATCH_SIZE)

    def tally(
        self,
        runners: Mapping[str, Runner],
        *,
        dynamic: bool = False,
        shard: Sequence[int] | None = None,
        advance: progress.Advance = lambda steps: None,
    ) -> Tallies:
        """`shard` holds ascending positions. Tallies of disjoint shards merge into the whole's."""
        tallies = {runtime: copy.deepcopy(self._blank) for runtime in runners}
        dataset = self.dataset if shard is None else self.dataset.subset(shard)
        unread = iter(range(len(dataset)) if shard is None else shard)
        for read in self._batches(dataset, self.batch_size(dynamic)):
            positions = tuple(next(unread) for _ in read.names)
            self._add(read, positions, runners, tallies)
            advance(read.count)
        return Tallies(tallies)

    def _add(
        self,
        read: Batch,
        positions: tuple[int, ...],
        runners: Mapping[str, Runner],
        tallies: Mapping[str, Tally],
    ) -> None:
        """Apart from the loop, so that no batch's outputs outlive it."""
        reference = self._float_outputs(read, positions)
        batch = guided(read, reference)
        for runtime, run in runners.items():
            for sample in split(batch, iter(positions), reference, as_outputs(run(batch.feeds))):
                tallies[runtime].add(sample)

    def _batches(self, dataset: Dataset, size: int) -> Iterator[Batch]:
        return map(prompted, dataset.batches(size)) if self._is_prompted else dataset.batches(size)

    def _float_outputs(self, batch: Batch, positions: tuple[int, ...]) -> Outputs:
        reference = self._kept.get(positions) or as_outputs(self.run_float(batch.feeds))
        size = sum(output.nbytes for output in reference.values())
        if positions not in self._kept and size < self._room:
            self._kept[positions] = reference
            self._room -= size
        return reference

    def _probe(self) -> tuple[Batch, Outputs]:
        size = (
            1 if self.model.generates else min(self.options.batch_size or _PROBE_SIZE, _PROBE_SIZE)
        )
        first = self.dataset.subset(range(min(size, len(self.dataset))))
        batch = next(self._batches(first, size))
        try:
            outputs = as_outputs(self.run_float(batch.feeds))
            if batch.count == 1 or _has_batch_axis(batch, outputs):
                return batch, outputs
        except QtoolError:
            # Some exports name a batch axis, yet reshape for one sample.
            if batch.count == 1 or self.options.batch_size:
                raise
        batch = next(first.batches(1))
        return batch, as_outputs(self.run_float(batch.feeds))


def _some_labels(dataset: Dataset) -> list[Array]:
    """From all over the data, in twos. If they show only one value, another is looked for."""

    def twos(of: Dataset) -> Iterator[list[Array]]:
        for batch in of.batches(2):
            yield [x.label for x in split(batch, count(), {}, {}) if x.label is not None]

    labels = [label for two in twos(spread(dataset, _LABELS_SEEN)) for label in two]

    def varies(others: list[Array]) -> bool:
        return any(not np.array_equal(label, labels[0]) for label in others)

    if labels and labels[0].size == 1 and not varies(labels):
        labels.extend(next((two for two in twos(dataset) if varies(two)), []))
    return labels


def _has_batch_axis(batch: Batch, outputs: Outputs) -> bool:
    return all(output.shape[:1] == (batch.rows_fed,) for output in outputs.values())


def _sample_bytes(batch: Batch, outputs: Outputs) -> int | None:
    """None after a probe of one sample, which does not show that the model takes more."""
    if batch.count == 1:
        return None
    size = sum(array.nbytes for array in (*batch.feeds.values(), *outputs.values()))
    return max(size // batch.rows_fed, 1)
