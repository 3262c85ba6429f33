"""Metrics whose unit is a group of samples, such as a query with its documents."""

from abc import abstractmethod
from collections import Counter
from typing import Generic, Self, TypeVar

from qtool.evaluation.metrics.base import Change, SummedMetric
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.samples import Sample

_Part = TypeVar("_Part")


class GroupedMetric(SummedMetric, Generic[_Part]):
    """Keeps a little of each sample until its group is whole. Without groups, each is its own."""

    compares_answers = True

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._groups = reading.evidence.dataset.groups
        self._sizes = Counter(() if self._groups is None else self._groups.tolist())
        self._waiting: dict[int, dict[int, _Part]] = {}

    @abstractmethod
    def part_of(self, sample: Sample) -> _Part: ...

    @abstractmethod
    def add_group(self, group: int, parts: list[_Part]) -> Change | None:
        """`parts` are in the order of the samples."""

    @property
    def answers(self) -> int | None:
        return len(self._sizes) or None

    def add(self, sample: Sample) -> Change | None:
        group = sample.position if self._groups is None else int(self._groups[sample.position])
        return self._gather(group, {sample.position: self.part_of(sample)})

    def merge(self, other: Self) -> list[Change]:
        super().merge(other)
        return [found for item in other._waiting.items() if (found := self._gather(*item))]

    def _gather(self, group: int, parts: dict[int, _Part]) -> Change | None:
        held = self._waiting.setdefault(group, {})
        held |= parts
        if len(held) < self._sizes[group]:
            return None
        del self._waiting[group]
        return self.add_group(group, [held[position] for position in sorted(held)])
