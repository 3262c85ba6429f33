"""Which layers to move to a safer treatment, when trying a choice is slow.

Each layer's noise at the output was measured alone. Taking the noises to add up gives a ladder of
ever quieter choices, each the cheapest for its level. Trials find the lowest rung that holds.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from qtool.quantization.formats import Treatment

Moves = dict[str, Treatment]

_INTEGER = ("static", "dynamic")
_RUNG_DB = 0.25
_RUNGS = 400
_SINGLE_TRIALS = 4
# What a move costs, for the layer's share of the multiply-accumulates and of the weights.
_MAC_COST = {"dynamic": 0.25, "weight_only": 0.9, "float": 1.0}
_FLOAT_WEIGHT_COST = 0.25


@dataclass(frozen=True)
class Movable:
    name: str
    treatment: Treatment
    macs: int
    weights: int
    noise: float
    """Its power at the model's output, over the signal's."""
    activation_share: float
    """The part of `noise` that activations cause."""
    can_be_dynamic: bool


class Search:
    def __init__(
        self,
        layers: Sequence[Movable],
        holds: Callable[[Moves], bool],
        least_share: float | None = None,
    ) -> None:
        """`least_share` of the int8 work must stay. Without it: half, or all but one layer."""
        self._layers = {layer.name: layer for layer in layers}
        self._holds, self._least_share = holds, least_share
        self._macs = sum(map(_int8_macs, layers))
        self._weights = sum(layer.weights for layer in layers)

    def run(self) -> Moves | None:
        """None if no usefully quantized model holds."""
        dynamic, floats = self._ladder("dynamic"), self._ladder("float")
        best = self._lowest(dynamic) if dynamic and self._holds(dynamic[-1]) else None
        if best is not None:
            floats = [moves for moves in floats if self._cost(moves) < self._cost(best)]
        best = self._lowest(floats) or best
        if best is None and dynamic and floats and self._holds(dynamic[-1] | floats[-1]):
            best = self._lowest([dynamic[-1] | moves for moves in floats])
        return best and self._softened(self._pruned(best))

    def _ladder(self, to: Treatment) -> list[Moves]:
        gains = {name: gain for name, x in self._layers.items() if (gain := _gain(x, to)) > 0}
        costs = {name: self._cost({name: to}) for name in gains}
        order = sorted(gains, key=lambda name: -gains[name] / costs[name])
        order = [name for name in order if self._is_useful({name: to})]
        total = sum(gains[name] for name in order)
        choices = [order, *([name] for name in order)]
        for rung in range(1, _RUNGS):
            choices.append(_cover(order, gains, costs, total * (1 - 10 ** (-rung * _RUNG_DB / 10))))
        ladder, left = [], total
        for moves in sorted((dict.fromkeys(names, to) for names in choices), key=self._cost):
            remaining = sum(gains[name] for name in order if name not in moves)
            if moves and remaining < left * 10 ** (-_RUNG_DB / 10) and self._is_useful(moves):
                ladder.append(moves)
                left = remaining
        return ladder

    def _lowest(self, ladder: Sequence[Moves]) -> Moves | None:
        """Strides grow from the bottom, since few moves usually do; then it bisects."""
        failing, holding = -1, 0
        while ladder and not self._holds(ladder[holding]):
            if holding == len(ladder) - 1:
                return None
            failing, holding = holding, min(4 * holding + 3, len(ladder) - 1)
        while holding - failing > 1:
            middle = (failing + holding) // 2
            if self._holds(ladder[middle]):
                holding = middle
            else:
                failing = middle
        return ladder[holding] if ladder else None

    def _pruned(self, moves: Moves) -> Moves:
        """Noises do not quite add up, so a short list may hold a layer that need not move."""
        if len(moves) <= 2 * _SINGLE_TRIALS:
            for name in sorted(moves, key=lambda name: self._layers[name].noise)[:_SINGLE_TRIALS]:
                fewer = {other: to for other, to in moves.items() if other != name}
                if fewer and self._holds(fewer):
                    moves = fewer
        return moves

    def _softened(self, moves: Moves) -> Moves:
        """A layer whose activations are to blame can often keep its int8 weights."""
        floats = (self._layers[name] for name, to in moves.items() if to == "float")
        hopeful = [x for x in floats if x.treatment in _INTEGER and x.activation_share > 0.5]
        names = [layer.name for layer in sorted(hopeful, key=lambda layer: -layer.weights)]
        for group in (names, *([name] for name in names[:_SINGLE_TRIALS])):
            softer: Moves = {x: "weight_only" if x in group else to for x, to in moves.items()}
            if softer != moves and self._holds(softer):
                moves = softer
        return moves

    def _cost(self, moves: Moves) -> float:
        return sum(
            _MAC_COST[to] * _int8_macs(self._layers[name]) / max(self._macs, 1)
            + _FLOAT_WEIGHT_COST * (to == "float") * self._share_of_weights([name])
            + 1e-9
            for name, to in moves.items()
        )

    def _share_of_weights(self, names: Iterable[str]) -> float:
        return sum(self._layers[name].weights for name in names) / max(self._weights, 1)

    def _is_useful(self, moves: Moves) -> bool:
        leaving = [name for name, to in moves.items() if to not in _INTEGER]
        if self._macs:
            kept = 1 - sum(_int8_macs(self._layers[name]) for name in leaving) / self._macs
        else:
            kept = 1 - self._share_of_weights(leaving)
        if self._least_share is not None:
            return kept > 0 and kept >= self._least_share
        return kept >= 0.5 or (kept > 0 and len(leaving) == 1)


def _int8_macs(layer: Movable) -> int:
    return layer.macs if layer.treatment in _INTEGER else 0


def _gain(layer: Movable, to: Treatment) -> float:
    """The most noise that the move can take away."""
    if to == "float":
        return layer.noise
    is_open = layer.treatment == "static" and layer.can_be_dynamic
    return layer.noise * layer.activation_share if is_open else 0.0


def _cover(
    order: Sequence[str], gains: dict[str, float], costs: dict[str, float], wanted: float
) -> list[str]:
    """Takes the best bargains until they gain enough, then returns the dearest that it can."""
    chosen, spare = [], -wanted
    for name in order:
        if spare < 0:
            chosen.append(name)
            spare += gains[name]
    for name in sorted(chosen, key=lambda name: -costs[name]):
        if gains[name] <= spare:
            chosen.remove(name)
            spare -= gains[name]
    return chosen
