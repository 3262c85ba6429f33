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
from qtool.calibration.correlations import measure_correlations
from qtool.calibration.gradients.measure import measure_sensitivities
from qtool.calibration.record import Calibration
from qtool.data.dataset import Dataset
from qtool.errors import QtoolError, install_command
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.layers.analysis import LayerAnalysis
from qtool.evaluation.options import ClusterOptions, EvalOptions, Gates
from qtool.evaluation.runners import is_dynamic, open_engine, runners_to_judge
from qtool.evaluation.tally import Tallies
from qtool.generation.view import calibrated_data, calibrated_graph
from qtool.graph.load import ModelFile, load_model
from qtool.graph.normalise import normalise
from qtool.measure.error import ErrorSums
from qtool.memory import release_memory

if TYPE_CHECKING:
    from qtool.cluster.connection import Cluster


class _Mergeable(Protocol):
    def merge(self, other: Self) -> None: ...


_Sum = TypeVar("_Sum", bound=_Mergeable)
_Opener = Callable[[Path], ModelFile]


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
    *,
    with_correlations: bool = False,
    for_npu: bool = False,
) -> Calibration:
    """`model` is the file's `calibrated_graph`. The first shard measures the sensitivities and the
    correlations of them all."""
    calls, generates = calibrated_data(file, dataset, options.on("cpu")), bool(file.generates)
    if cluster is None:
        collector = _collector(file, model, options, for_npu)
        total = collector.collect(calls.subset(shard) if shard else calls)
        del collector  # its copies of the weights
    else:
        own = dataset if shard is None else dataset.subset(shard)
        start = partial(_start_calibration, file.opener, own, options, for_npu)
        shares = cluster.spread("Calibrating", start, [file], own)
        total = next(shares)
        for share in shares:
            total.extend(share)
    if shard is None or shard.start == 0:
        resources = options.on("cpu")
        total.sensitivities = measure_sensitivities(
            model, calls, resources, generates=generates, for_npu=for_npu
        )
        if generates or with_correlations:
            release_memory(file.size_bytes)
            total.correlations = measure_correlations(model, calls, resources)
    return total


def tally(
    cluster: "Cluster | None", comparison: Comparison, quantized: ModelFile
) -> Tallies | None:
    """For `compare`, which makes its own when there is no cluster."""
    if cluster is None:
        return None
    # Gates are judged here. Workers only need to know which metrics they name.
    gates = Gates(max_drop=tuple(f"{name}=0" for name in comparison.gates.metric_names))
    models = [comparison.model, quantized]
    openers = [model.opener for model in models]
    start = partial(_start_evaluation, openers, comparison.dataset, comparison.options, gates)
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


def _collector(
    file: ModelFile, model: ir.Model, options: ClusterOptions, for_npu: bool
) -> Collector:
    resources = options.on(options.float_device)
    return Collector(model, file.sha256, resources, generates=bool(file.generates), for_npu=for_npu)


def _start_calibration(
    opener: _Opener,
    dataset: Dataset,
    options: ClusterOptions,
    for_npu: bool,
    paths: Sequence[Path],
    threads: int,
) -> Callable[[range], Calibration]:
    file, options = opener(paths[0]), replace(options, threads=threads)
    collector = _collector(file, calibrated_graph(file), options, for_npu)
    calls = calibrated_data(file, dataset, options.on("cpu"))
    return lambda share: collector.collect(calls.subset(share))


def _start_evaluation(
    openers: Sequence[_Opener],
    dataset: Dataset,
    options: EvalOptions,
    gates: Gates,
    paths: Sequence[Path],
    threads: int,
) -> Callable[[range], Tallies]:
    reference, quantized = (opener(path) for opener, path in zip(openers, paths, strict=True))
    options = replace(options, threads=threads)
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
