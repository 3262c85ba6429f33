"""Counting which layers ran where."""

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

Place = Literal["int8 kernel", "float kernel", "onnxruntime"]

_TALLIED_SHAPES = 256


class LayerWork(NamedTuple):
    """A layer's multiply-accumulates. Only those in an "int8 kernel" count as int8."""

    name: str
    op_type: str
    macs: int
    where: Place


@dataclass(frozen=True)
class WorkCount:
    """The work of all runs so far, attention products and float islands included."""

    layers: tuple[LayerWork, ...]

    @property
    def total_macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def int8_macs(self) -> int:
        return sum(layer.macs for layer in self.layers if layer.where == "int8 kernel")

    @property
    def int8_mac_fraction(self) -> float:
        return self.int8_macs / max(self.total_macs, 1)


class Work(Protocol):
    """One stage of a program at one set of shapes."""

    @property
    def layers(self) -> Iterable[LayerWork]: ...


@dataclass(eq=False)
class KnownWork:
    layers: list[LayerWork] = field(default_factory=list)


class CoverageCounter:
    """Each thread counts apart, so no lock is needed and none can be held across a fork."""

    def __init__(self) -> None:
        self._threads: dict[int, tuple[Counter[Work], Counter[LayerWork]]] = {}

    def count(self, work: Work) -> None:
        thread = threading.get_ident()
        if thread not in self._threads:
            self._threads[thread] = Counter(), Counter()
        runs, settled = self._threads[thread]
        runs[work] += 1
        if len(runs) > _TALLIED_SHAPES:
            self._threads[thread] = Counter(), _total(runs, settled)

    def coverage(self) -> WorkCount:
        totals: Counter[LayerWork] = Counter()
        for runs, settled in list(self._threads.values()):
            totals.update(_total(runs, settled))
        return WorkCount(tuple(layer._replace(macs=macs) for layer, macs in totals.items()))


def _total(runs: Counter[Work], settled: Counter[LayerWork]) -> Counter[LayerWork]:
    totals = settled.copy()
    for work, times in list(runs.items()):
        for layer in work.layers:
            totals[layer._replace(macs=0)] += times * layer.macs
    return totals
