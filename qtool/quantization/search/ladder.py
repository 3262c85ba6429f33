"""The cheapest choices for each level of noise.

Time gets a price in noise. At a given price every group takes, by itself, what makes noise plus
cost least. A falling price so gives a ladder of plans, from all in int8 to nearly float. Integer
work and bytes get prices of their own, which rise until their limits hold.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from qtool.graph.layers import Weight
from qtool.quantization.plan import Prices
from qtool.quantization.search.choices import Choice, Cost, Group, Reading
from qtool.signature import Array

_RUNGS_PER_DECADE = 8
_PRICES = 10 ** (np.arange(6 * _RUNGS_PER_DECADE, -9 * _RUNGS_PER_DECADE, -1) / _RUNGS_PER_DECADE)
# What all of a model's int8 bytes and all of its integer work are worth, in times its time.
_USUAL_WORTH = Cost(1.0, 0.5, 0.4)
USUAL_PRICES = np.outer(_PRICES, _USUAL_WORTH)
_MOST_DOUBLINGS, _BISECTIONS = 48, 9
_FORBIDDEN = 1e200

Allowed = Callable[[Weight, Choice], bool]


@dataclass(frozen=True, eq=False)
class Rung:
    prices: Prices
    noise: Array
    """Predicted, for each group of outputs."""
    cost: Cost
    """As shares of the whole model's."""
    picks: tuple[tuple[int, ...], ...]
    """For each group: its reading, and then each weight's choice."""

    @property
    def price_paid(self) -> float:
        return float(np.dot(self.cost, _USUAL_WORTH))


class AnyLadder(Protocol):
    def rungs(self, most_bytes: float, most_float_macs: float) -> list[Rung]: ...

    def noise_of(self, rung: Rung) -> Array: ...


def chosen(groups: Sequence[Group], rung: Rung) -> Iterator[tuple[Group, Reading, list[Choice]]]:
    for group, (way, *picks) in zip(groups, rung.picks, strict=True):
        reading = group.readings[way]
        yield group, reading, [own[n] for own, n in zip(reading.choices, picks, strict=True)]


class _Table(NamedTuple):
    """One weight's choices as arrays, with the axes (reading, choice, ...)."""

    noise: Array
    cost: Array
    to_float: Array
    """By choice: the one that is the same, but for a result that is not rounded."""


class Ladder:
    def __init__(self, groups: Sequence[Group], whole: Cost, allowed: Allowed) -> None:
        self.groups, self.whole = groups, whole
        self._tables = {
            weight: self._table(group, place, allowed)
            for group in groups
            for place, weight in enumerate(group.weights)
        }

    def rungs(self, most_bytes: float, most_float_macs: float) -> list[Rung]:
        """Each is quieter than the last. A limit below the cheapest plan's cost counts as that."""
        prices = USUAL_PRICES.copy()
        least = self._solve(prices[:1])[1][0]
        limits = np.maximum(Cost(np.inf, most_bytes, most_float_macs), least) + 1e-9
        for column in (2, 1, 2):
            self._raise(prices, column, limits[column])
        found: list[Rung] = []
        for rung in self.at(prices):
            choices = (x for _, _, own in chosen(self.groups, rung) for x in own)
            is_useful = not all(choice.formats.weights.is_float for choice in choices)
            is_within = is_useful and (rung.cost <= limits).all()
            if not found or (is_within and rung.noise.sum() < found[-1].noise.sum()):
                found.append(rung)
        return found

    def at(self, prices: ArrayLike) -> list[Rung]:
        rows = np.array(prices)
        noise, cost, picks = self._solve(rows)
        by_group = [np.transpose(own).tolist() for own in picks]
        return [
            Rung(Prices(*row), noise[n], Cost(*cost[n]), tuple(tuple(g[n]) for g in by_group))
            for n, row in enumerate(rows.tolist())
        ]

    def noise_of(self, rung: Rung) -> Array:
        """For a rung of another ladder of the same choices."""
        choices = (x for _, _, own in chosen(self.groups, rung) for x in own)
        return sum((x.noise for x in choices), np.zeros(1))

    def _raise(self, prices: Array, column: int, limit: float) -> None:
        """One price of each rung, to about the least at which that cost is within its limit."""
        over = np.flatnonzero(self._solve(prices)[1][:, column] > limit)
        if not len(over):
            return
        trial, low, high = prices[over], np.zeros(len(over)), np.full(len(over), _MOST_DOUBLINGS)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            trial[:, column] = prices[over, column] * 2**middle
            holds = self._solve(trial)[1][:, column] <= limit
            low, high = np.where(holds, low, middle), np.where(holds, middle, high)
        prices[over, column] *= 2.0**high

    def _solve(self, prices: Array) -> tuple[Array, Array, list[list[Array]]]:
        """For all rows of prices at once: noise, cost, and what each group picks."""
        rungs = np.arange(len(prices))
        picked: dict[Weight, tuple[Array, Array]] = {}
        ways, cost = [], np.zeros_like(prices)
        for group in self.groups:
            tables = [self._tables[weight] for weight in group.weights]
            own = np.array([reading.cost for reading in group.readings]) / self.whole
            scores = [table.noise.sum(2)[..., None] + table.cost @ prices.T for table in tables]
            totals = own @ prices.T + sum(score.min(1) for score in scores)
            needs_float = np.array([reading.needs_float for reading in group.readings])
            if group.maker in picked:
                maker, (its_way, pick) = self._tables[group.maker], picked[group.maker]
                unrounded = maker.to_float[pick]
                extra = maker.cost[its_way, unrounded] - maker.cost[its_way, pick]
                totals += np.outer(needs_float, (extra * prices).sum(1))
            way = totals.argmin(0)
            if group.maker in picked:
                picked[group.maker] = its_way, np.where(needs_float[way], unrounded, pick)
            for weight, score in zip(group.weights, scores, strict=True):
                picked[weight] = way, score[way, :, rungs].argmin(1)
            ways.append(way)
            cost += own[way]
        noise = sum((self._tables[w].noise[at] for w, at in picked.items()), 0.0 * rungs[:, None])
        cost += sum(self._tables[weight].cost[at] for weight, at in picked.items())
        by_group = zip(ways, self.groups, strict=True)
        return noise, cost, [[way, *(picked[w][1] for w in g.weights)] for way, g in by_group]

    def _table(self, group: Group, place: int, allowed: Allowed) -> _Table:
        weight, rows = group.weights[place], [reading.choices[place] for reading in group.readings]
        noise = np.array([[x.noise for x in row] for row in rows])
        is_allowed = np.array([[allowed(weight, choice) for choice in row] for row in rows])
        if is_allowed.any():
            noise[~is_allowed] = _FORBIDDEN
        cost = np.array([[choice.cost for choice in row] for row in rows]) / self.whole
        kinds = [choice.result.kind for choice in rows[0]]
        unrounded = [
            kinds.index("float") if kind and "float" in kinds else n for n, kind in enumerate(kinds)
        ]
        return _Table(np.nan_to_num(noise, nan=_FORBIDDEN), cost, np.array(unrounded))
