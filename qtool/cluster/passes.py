"""The passes over the data that can be spread. With no cluster, each runs in this process."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, TypeVar

import onnx_ir as ir

from qtool.calibration.collect import Collector
from qtool.calibration.gradients.measure import measure_sensitivities
from qtool.calibration.record import Calibration
from qtool.data.dataset import Dataset
from qtool.errors import QtoolError, install_command
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.layers.analysis import LayerAnalysis
from qtool.evaluation.options import ClusterOptions, EvalOptions, Gates
from qtool.evaluation.runners import is_dynamic, open_engine, runners_to_judge
from qtool.evaluation.tally import Tallies
from qtool.graph.load import ModelFile, load_model
from qtool.graph.normalise import normalise
from qtool.measure.error import ErrorSums

if TYPE_CHECKING:
    from qtool.cluster.connection import Cluster


class _Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


_Sum = TypeVar("_Sum", bound=_Mergeable)


def open_cluster(options: ClusterOptions) -> AbstractContextManager["Cluster | None"]:
    if options.cluster is None:
        return nullcontext()
    if find_spec("distributed") is None:
        raise QtoolError(f"--cluster needs Dask: {install_command('cluster')}")
    from qtool.cluster.connection import Cluster

    return Cluster(options.cluster, options.threads)


def collect(
    cluster: "Cluster | None",
    file: ModelFile,
    model: ir.Model,
    dataset: Dataset,
    options: ClusterOptions,
    shard: range | None = None,
) -> Calibration:
    """`model` is the file's, normalised. The first shard measures the sensitivities of them all."""
    own = dataset if shard is None else dataset.subset(shard)
    if cluster is None:
        total = _collector(file, model, options).collect(own)
    else:
        shares = cluster.spread(
            "Calibrating", partial(_start_calibration, own, options), [file], own
        )
        total = next(shares)
        for share in shares:
            total.extend(share)
    if shard is None or shard.start == 0:
        total.sensitivities = measure_sensitivities(model, dataset, options.on("cpu"))
    return total


def tally(
    cluster: "Cluster | None", comparison: Comparison, quantized: ModelFile
) -> Tallies | None:
    """For `compare`, which makes its own when there is no cluster."""
    if cluster is None:
        return None
    # Gates are judged here. Workers only need to know which metrics they name.
    gates = Gates(max_drop=tuple(f"{name}=0" for name in comparison.gates.metric_names))
    start = partial(_start_evaluation, comparison.dataset, comparison.options, gates)
    models = [comparison.model, quantized]
    return _merged(cluster.spread("Evaluating", start, models, comparison.dataset))


def layer_sums(
    cluster: "Cluster | None", reference: ModelFile, quantized: ModelFile, options: EvalOptions
) -> Callable[[Dataset], ErrorSums] | None:
    """For `LayerAnalysis.run`, which makes its own when there is no cluster."""
    if cluster is None:
        return None

    def sums(dataset: Dataset) -> ErrorSums:
        start = partial(_start_analysis, dataset, options)
        return _merged(cluster.spread("Analysing layers", start, [reference, quantized], dataset))

    return sums


def _merged(shares: Iterator[_Sum]) -> _Sum:
    total = next(shares)
    for share in shares:
        total.merge(share)
    return total


def _collector(file: ModelFile, model: ir.Model, options: ClusterOptions) -> Collector:
    return Collector(model, file.sha256, options.on(options.float_device))


def _start_calibration(
    dataset: Dataset, options: ClusterOptions, paths: Sequence[Path], threads: int
) -> Callable[[range], Calibration]:
    file = load_model(paths[0])
    collector = _collector(file, normalise(file), replace(options, threads=threads))
    return lambda share: collector.collect(dataset.subset(share))


def _start_evaluation(
    dataset: Dataset, options: EvalOptions, gates: Gates, paths: Sequence[Path], threads: int
) -> Callable[[range], Tallies]:
    (reference, quantized), options = map(load_model, paths), replace(options, threads=threads)
    comparison = Comparison(reference, dataset, options, gates)
    engine, dynamic = open_engine(quantized, options), is_dynamic(quantized)
    runners = runners_to_judge(quantized, engine, options)

    def macs_so_far() -> Counter[str]:
        work = engine.coverage() if engine.coverage else None
        return Counter(int8=work.int8_macs or 0, total=work.total_macs or 0) if work else Counter()

    def evaluate(share: range) -> Tallies:
        before = macs_so_far()
        result = comparison.tally(runners, dynamic=dynamic, shard=share)
        result.macs = macs_so_far() - before
        return result

    return evaluate


def _start_analysis(
    dataset: Dataset, options: EvalOptions, paths: Sequence[Path], threads: int
) -> Callable[[range], ErrorSums]:
    reference, quantized = map(load_model, paths)
    analysis = LayerAnalysis(normalise(reference), quantized, replace(options, threads=threads))
    return lambda share: analysis.tally(dataset.subset(share))
