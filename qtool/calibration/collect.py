"""One pass over the data that gathers every statistic."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from qtool import progress
from qtool.calibration.digest import DIGEST_MODULUS, Sketch, feeds_hash, sample_hashes, shortened
from qtool.calibration.probe import Probe
from qtool.calibration.record import Calibration, Part
from qtool.calibration.sites import Site, block_sites, find_sites, inner_name, inner_sites
from qtool.calibration.statistics import TensorStatistics
from qtool.calibration.tokens import (
    limit_loud_tokens,
    padded_name,
    peaks_name,
    row_peaks,
    typical_name,
)
from qtool.data.dataset import Batch, Dataset
from qtool.graph.layers import find_layers
from qtool.graph.query import weight_bytes
from qtool.kernels.cpus import available_cpus
from qtool.resources import Resources
from qtool.signature import Array

_MOST_COUNTERS = 4
# Two calls at once, on half of the threads each, leave no core waiting. They take twice the memory.
_LANES = 2
_SMALL_MODEL_BYTES, _SMALL_CALL_BYTES = 1 << 30, 1 << 27


class Collector:
    """Calibrates one normalised model, on as many data sets as it is given."""

    def __init__(
        self,
        model: ir.Model,
        model_sha256: str,
        resources: Resources,
        *,
        generates: bool = False,
        for_npu: bool = False,
    ) -> None:
        layers, self._generates, self._for_npu = find_layers(model), generates, for_npu
        sites = block_sites(layers) if generates else find_sites(model, layers)
        inner = inner_sites(model, layers) if for_npu else {}
        self._sites = {str(value.name): site for value, site in sites.items()}
        self._sites |= {inner_name(value.name): site for value, site in inner.items()}

        def new_probes(own: Resources) -> dict[Callable[[str | None], str], Probe]:
            """By how their tensors are named. Exposing the inner ones changes a float's last bits,
            so they have a probe of their own, and the other targets' files do not depend on it."""
            probes = {inner_name: Probe(model, inner, own)} if inner else {}
            return {str: Probe(model, sites, own), **probes}

        self._new_probes = new_probes
        self._model_sha256, self._threads = model_sha256, resources.threads or available_cpus()
        self._resources = replace(resources, threads=self._threads)
        is_small = resources.device == "cpu" and weight_bytes(model) < _SMALL_MODEL_BYTES
        self._lanes = _LANES if is_small and self._threads % _LANES == 0 else 1
        self._probes = new_probes(replace(resources, threads=self._threads // self._lanes))

    def collect(self, dataset: Dataset) -> Calibration:
        calibration = Calibration(self._model_sha256, generative=self._generates)
        digest, fills = 0, set[str | None]()
        running: deque[Future[int]] = deque()
        with (
            progress.task("Calibrating", len(dataset)) as advance,
            ThreadPoolExecutor(min(self._threads, _MOST_COUNTERS)) as counters,
            ThreadPoolExecutor(_LANES) as lanes,
        ):
            # One sample a call: results then cannot depend on how the data is split.
            for index, batch in enumerate(dataset.batches(1)):
                given = batch if batch.given is None else Batch(batch.given, batch.names)
                digest = (digest + feeds_hash(given.feeds)) % DIGEST_MODULUS
                calibration.sketch |= Sketch.of(map(shortened, sample_hashes(given)))
                if self._for_npu:
                    calibration.admit_shapes({n: x.shape for n, x in batch.feeds.items()})
                if len(fills) < 2:
                    fills.add(_fill_of(given))
                observe = partial(_observe, calibration, batch, self._for_npu)
                running.append(lanes.submit(self._take, batch, observe, counters, [*running]))
                while len(running) >= (self._lanes if index else 1):
                    if running.popleft().result() > _SMALL_CALL_BYTES and self._lanes > 1:
                        self._lanes, self._probes = 1, self._new_probes(self._resources)
                advance(batch.count)
            for last in running:
                last.result()
        calibration.parts = [Part(len(dataset), digest)]
        calibration.fill = fills.pop() if len(fills) == 1 else None
        calibration.conventions = dataset.conventions
        return calibration

    def _take(
        self,
        batch: Batch,
        observe: Callable[[str, Site, list[Array]], None],
        counters: ThreadPoolExecutor,
        earlier: list[Future[int]],
    ) -> int:
        """Run one call and, after the earlier ones, count its tensors. Gives their size."""
        found = ((named, probe.run(batch)) for named, probe in self._probes.items())
        tensors = {named(name): x for named, own in found for name, x in own.items()}
        wait(earlier)
        list(
            counters.map(observe, tensors, map(self._sites.__getitem__, tensors), tensors.values())
        )
        return sum(x.nbytes for arrays in tensors.values() for x in arrays)


def _fill_of(batch: Batch) -> str | None:
    """What `Calibration.fill` says of this call alone."""
    feeds = {name: x for name, x in sorted(batch.feeds.items()) if x.size}
    if any((x != x.flat[0]).any() for x in feeds.values()):
        return None
    return ", ".join(f"{name} = {x.flat[0]}" for name, x in feeds.items()) or None


def _observe(
    calibration: Calibration,
    batch: Batch,
    for_npu: bool,
    name: str,
    site: Site,
    arrays: list[Array],
) -> None:
    def observed(key: str, x: Array, real: Array, axis: int | None = site.axis) -> None:
        if key not in calibration.tensors:
            calibration.tensors[key] = TensorStatistics.suited_to(x, axis)
        statistics = calibration.tensors[key]
        statistics.elements += x.size
        statistics.observe(real)

    for x in arrays:
        real = batch.real_tokens(x, site.axis)
        observed(name, x, limit_loud_tokens(real) if site.only_typical else real)
        if for_npu and real.size < x.size:
            observed(padded_name(name), x, x)
        if site.uneven_tokens:
            real = limit_loud_tokens(real)
            observed(typical_name(name), x, real)
        if site.has_rows:
            peaks = row_peaks(real)
            observed(peaks_name(name), peaks, peaks, None)
