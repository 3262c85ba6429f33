"""The search's ladder for widths: from all in 8 bits to all in 16, as the price of time falls.

A tensor keeps 16 bits only if its maker and its reader both have them. So units cannot choose by
themselves, as layers do on a CPU, and each rung is one cut through the whole graph.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np

from qtool.graph.query import size_of
from qtool.quantization.algorithms.noise import ReadingLayer
from qtool.quantization.effects import Effects
from qtool.quantization.npu.context import NpuContext
from qtool.quantization.npu.grids import Grids
from qtool.quantization.npu.units import Reading, Unit, Units
from qtool.quantization.plan import Plan, Prices
from qtool.quantization.search.choices import Cost
from qtool.quantization.search.cut import cheapest_set
from qtool.quantization.search.ladder import USUAL_PRICES, Rung
from qtool.signature import Array

_UNPAIRED_NOISE = 0.75  # of weights that need not be pair-safe, and so have all 127 steps
_LONGEST_STRIDE = 0.05  # of the time
_FORCED = 1e150


class WidthLadder:
    """No device was timed, so time is counted in the bytes of activations that are written."""

    def __init__(
        self,
        context: NpuContext,
        effects: Effects,
        plan: Plan,
        units: Units,
        imposed: dict[Unit, int],
    ) -> None:
        """`imposed` widths hold wherever the operator has them."""
        grids, self._imposed = Grids(context, effects, plan, units), imposed
        self._units, self._places = units, {unit: n for n, unit in enumerate(units.all)}
        self._weight_noise: dict[Unit, Array] = {}
        self._floor = np.zeros(effects.outputs)
        self._narrow_noise = np.reshape(
            [*map(grids.noise_of_unit, units.all)], (-1, effects.outputs)
        )
        self._reading_noise = self._noise_of_readings(grids)
        self._costs = np.zeros((len(units.all), len(Cost._fields)))
        for place, unit in enumerate(units.all):
            layer, macs = context.layer_at.get(unit.node) if unit.node else None, 0
            if layer:
                held, macs = plan[layer].input_map, plan[layer].macs
                scale = np.ones(layer.inputs) if held is None else held.scale.astype(float)
                noise = self._weight_noise[unit] = ReadingLayer.of(layer, effects).weight_noise(
                    scale
                )
                self._floor += noise * _UNPAIRED_NOISE
                self._narrow_noise[place] += noise * (1 - _UNPAIRED_NOISE)
            table = 0 if unit.table is None else unit.table.size
            self._costs[place] = sum(map(size_of, unit.tensors)), table, macs
        time, tables, macs = self._costs.sum(0).tolist()
        weights = sum(layer.tensor.size for layer in context.layers)
        self.whole = Cost(max(time, 1), max(tables + weights, 1), max(macs, 1))
        self._costs /= self.whole

    def at(self, prices: Prices, imposed: Mapping[Unit, int]) -> Rung:
        gains = self._narrow_noise.sum(1) - self._costs @ prices
        for unit, place in self._places.items():
            allowed = [imposed[unit]] if imposed.get(unit) in unit.bits else unit.bits
            if len(allowed) == 1:
                gains[place] = _FORCED if allowed[0] == 16 else -_FORCED
        links = []
        for reading, noise in zip(self._units.readings, self._reading_noise.sum(1), strict=True):
            source, reader = self._places[reading.source], self._places[reading.reader]
            conversion = prices.time * size_of(reading.value) / self.whole.time
            if reading.is_narrow:
                gains[source] -= noise + conversion
            else:
                links += [(source, reader, noise + conversion), (reader, source, conversion)]
        chosen = cheapest_set(gains.tolist(), links)
        return self._rung(prices, np.array([place in chosen for place in range(len(gains))], bool))

    def rungs(self, most_bytes: float, most_float_macs: float) -> list[Rung]:
        """Each is quieter than the last."""
        found = [self._all_rungs[0]]
        for rung in self._all_rungs:
            is_within = rung.cost.bytes <= most_bytes and rung.cost.float_macs <= most_float_macs
            if is_within and rung.noise.sum() < found[-1].noise.sum():
                found.append(rung)
        return found

    def noise_of(self, rung: Rung) -> Array:
        return rung.noise

    def widths(self, rung: Rung) -> dict[Unit, int]:
        return dict(zip(self._units.all, rung.picks[0], strict=True))

    def own_noise(self, unit: Unit, bits: int) -> Array:
        """Of a layer's weights and of its result."""
        narrow = self._narrow_noise[self._places[unit]]
        noise: Array = self._weight_noise[unit] * _UNPAIRED_NOISE + narrow * (bits == 8)
        return noise

    @cached_property
    def _all_rungs(self) -> list[Rung]:
        found = [self.at(Prices(*row), self._imposed) for row in USUAL_PRICES.tolist()]
        between = [rung for pair in pairwise(found) for rung in self._between(*pair)]
        return sorted([*found, *between], key=lambda rung: rung.price_paid)

    def _between(self, before: Rung, after: Rung) -> Iterator[Rung]:
        """A long row of layers may widen at one price, since conversions hold it together.

        Each end of such a row is then tried by itself.
        """
        narrower, wider = self.widths(before), self.widths(after)
        layers = [unit for unit in self._weight_noise if narrower[unit] < wider[unit]]
        steps = min(int((after.cost.time - before.cost.time) / _LONGEST_STRIDE), len(layers) - 1)
        for count in np.linspace(0, len(layers), max(steps, 0) + 2).astype(int)[1:-1]:
            for chosen in (layers[:count], layers[-count:]):
                widths = {x: 16 if x in chosen else narrower[x] for x in self._weight_noise}
                yield self.at(after.prices, self._imposed | widths)

    def _rung(self, prices: Prices, is_wide: Array) -> Rung:
        noise, cost = self._floor + ~is_wide @ self._narrow_noise, is_wide @ self._costs
        converted = set()
        for reading, own in zip(self._units.readings, self._reading_noise, strict=True):
            source, reader = (is_wide[self._places[x]] for x in (reading.source, reading.reader))
            if source != (reader and not reading.is_narrow):
                noise = noise + own * source
                converted.add(reading.value)
        cost[0] += sum(map(size_of, converted)) / self.whole.time
        return Rung(prices, noise, Cost(*cost), (tuple(np.where(is_wide, 16, 8).tolist()),))

    def _noise_of_readings(self, grids: Grids) -> Array:
        """What is not measured for a reader is its part of the tensor's whole noise."""
        readings = self._units.readings
        measured = [grids.noise_of_reading(reading) for reading in readings]
        pairs = list(zip(readings, measured, strict=True))
        others = Counter(reading.source for reading, noise in pairs if noise is None)
        shares = [
            self._narrow_noise[self._places[x.source]] / others[x.source]
            if noise is None
            else noise
            for x, noise in pairs
        ]
        return np.reshape(shares, (len(readings), len(self._floor)))


def bits_read(reading: Reading, widths: Mapping[Unit, int]) -> int:
    return 8 if reading.is_narrow else widths[reading.reader]
