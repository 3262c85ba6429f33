"""The limits on the search, and where the default stands within them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, tee

import numpy as np

from qtool.quantization.search.ladder import AnyLadder, Ladder, Rung

AIMED_SQNR_DB = 20.0
_OPTIMISM_DB = 3.0  # the predictions leave out clipping, and the rarest samples
# The error's amplitude against time: at 20 dB one more decibel is worth a fifth of the model's
# time, and at 30 dB a fourteenth.
_WORTH_OF_ERROR = 20.0
# Beyond 33 dB, harder samples than calibration saw make most of the error. So a decibel keeps the
# worth that it has there, as long as it takes no more work out of integers.
_DOUBTED_NOISE = 5e-4
# The most that the default adds to the size, and moves out of integers, unless its aim needs more.
_USUAL_BYTES, _USUAL_FLOAT_MACS = 0.3, 0.4
_FREE_BYTES = 4096  # which a tiny model may add all the same
_MOST_BYTES = 2.5  # float weights would add 3


@dataclass(frozen=True)
class Limits:
    """The most that a plan may add, as shares of the model's int8 size and integer work."""

    bytes: float = _MOST_BYTES
    float_macs: float = 1.0

    def hold_for(self, rung: Rung) -> bool:
        return rung.cost.bytes <= self.bytes and rung.cost.float_macs <= self.float_macs

    def ladders(self, ladder: AnyLadder) -> Iterator[list[Rung]]:
        """The rungs that keep half of the work in integers, and then all within the limits."""
        for share in dict.fromkeys((min(self.float_macs, 0.5), self.float_macs)):
            yield ladder.rungs(min(self.bytes, _MOST_BYTES), share)


def default_rung(ladder: Ladder, limits: Limits, *, is_measured: bool) -> Rung:
    """Takes what gains much for little, and then goes on to the aim if that can be reached."""
    most_bytes = min(limits.bytes, max(_USUAL_BYTES, _FREE_BYTES / ladder.whole.bytes))
    usual = ladder.rungs(most_bytes, min(limits.float_macs, _USUAL_FLOAT_MACS))
    best = min(usual, key=lambda x: _WORTH_OF_ERROR * np.sqrt(x.noise.sum()) + x.price_paid)
    if best.noise.sum() < _DOUBTED_NOISE:
        in_integers = ladder.rungs(most_bytes, best.cost.float_macs)
        best = min(in_integers, key=lambda x: _doubting_merit(x.noise.sum()) + x.price_paid)
    rungs = chain(usual, chain.from_iterable(limits.ladders(ladder)))
    return on_to_aim(best, rungs, is_measured=is_measured)


def on_to_aim(best: Rung, rungs: Iterable[Rung], *, is_measured: bool) -> Rung:
    """The first of `rungs` that is as quiet as `best` and reaches the aim, if any does."""
    aims = (AIMED_SQNR_DB + _OPTIMISM_DB, AIMED_SQNR_DB) if is_measured else ()
    for aim_db, own in zip(aims, tee(rungs), strict=False):
        for rung in own:
            if rung.noise.sum() <= best.noise.sum() and rung.noise.max() <= 10 ** (-aim_db / 10):
                return rung
    return best


def price_of_time(noise: float) -> float:
    """The noise that the default would give for all of a model's time, if it had this much."""
    return 2 * noise / (_WORTH_OF_ERROR * float(np.sqrt(max(noise, _DOUBTED_NOISE))))


def _doubting_merit(noise: float) -> float:
    """The amplitude's worth, continued below `_DOUBTED_NOISE` at the same slope by the decibel."""
    ratio = np.sqrt(max(noise, 1e-30) / _DOUBTED_NOISE)
    return float(
        _WORTH_OF_ERROR * np.sqrt(_DOUBTED_NOISE) * (ratio if ratio > 1 else 1 + np.log(ratio))
    )
