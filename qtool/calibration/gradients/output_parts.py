"""What counts as the signal and the error of one output."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qtool.signature import Array

_VOCABULARY = 4096  # no axis of channels is this long
_FAINT = 0.01  # of the other channels' power: a pooled SQNR says nothing about such scores
_FEWEST_ROWS = 64  # in fewer, a logit may lie between 0 and 1 by chance
# A channel counts as having at least this share of the mean power, so that no weak one is lost.
_LEAST_SHARE, _DEAD_SHARE = 0.1, 1e-12
_BOX = 4
# A box loses overlap by twice its centre's error and once its size's, as shares of that size. The
# four losses add up, which makes 1.6 times as much as if they could cancel.
_OVERLAP_LOST = 1.6 * np.array([2, 2, 1, 1], np.float32)
_GATED_SCORE = 0.02  # without an objectness, the usual row's best score is far below this


@dataclass(frozen=True, eq=False)
class Part:
    """Its channels count by `weights`, which are shaped to broadcast."""

    label: str = ""
    weights: tuple[Array, ...] = ()

    def fits(self, x: Array) -> bool:
        """An axis that kept its size in the first few calls may yet change it."""
        return all(x.ndim >= own.ndim and x.shape[-own.ndim] == len(own) for own in self.weights)

    def signal(self, x: Array) -> Array:
        return _centred(x) * (self._weight > 0)

    def seed(self, x: Array, signs: Array) -> Array:
        """The gradient of the signal's error along these random signs."""
        return _centred(signs) * self._weight

    @property
    def _weight(self) -> Array:
        return functools.reduce(np.maximum, self.weights) if self.weights else np.ones((), bool)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Scores(Part):
    """Of rows that hold a box's centre and size, and then its scores."""

    axis: int
    has_objectness: bool
    """The first score multiplies the others."""

    def signal(self, x: Array) -> Array:
        return np.moveaxis(self._scores(np.moveaxis(x, self.axis, -1)), -1, self.axis)

    def seed(self, x: Array, signs: Array) -> Array:
        rows, seed = np.moveaxis(x, self.axis, -1), np.moveaxis(signs * self._weight, self.axis, -1)
        if self.has_objectness:
            seed[..., _BOX] = (seed * rows)[..., _BOX + 1 :].sum(-1)
            seed[..., _BOX + 1 :] *= rows[..., _BOX, None]
        return np.moveaxis(seed, -1, self.axis)

    def _scores(self, rows: Array) -> Array:
        scores = rows * rows[..., _BOX, None] if self.has_objectness else rows.copy()
        scores[..., : _BOX + self.has_objectness] = 0
        return scores


class _Boxes(_Scores):
    """The overlap that the boxes lose, each counted as much as it scores."""

    def signal(self, x: Array) -> Array:
        scores = super().signal(x)
        best: Array = scores * (scores == scores.max(self.axis, keepdims=True))
        return best

    def seed(self, x: Array, signs: Array) -> Array:
        rows, seed = np.moveaxis(x, self.axis, -1), np.moveaxis(signs, self.axis, -1)
        sizes = np.maximum(np.abs(rows[..., [2, 3, 2, 3]]), 1)
        seed[..., :_BOX] *= self._scores(rows).max(-1, keepdims=True) * _OVERLAP_LOST / sizes
        seed[..., _BOX:] = 0
        return np.moveaxis(seed, -1, self.axis)


class NextTokens(Part):
    """Logits, whose error is the KL divergence that it causes, as a mean over the tokens."""

    def signal(self, x: Array) -> Array:
        """With a power of 2 for each token, since the divergence is half of a squared error."""
        signal = np.zeros_like(x)
        signal[..., :2] = 1
        return signal

    def seed(self, x: Array, signs: Array) -> Array:
        roots = np.exp((x - x.max(-1, keepdims=True)) / 2)
        roots /= np.linalg.norm(roots, axis=-1, keepdims=True)
        signs -= roots * (roots * signs).sum(-1, keepdims=True)
        return np.asarray(roots * signs)


def parts_of(seen: list[Array]) -> list[Part]:
    """A detector's scores lie between 0 and 1, beside boxes that are hundreds of pixels large."""
    lifts = []
    for axis, rows in _channel_rows(seen):
        shape = -1, *[1] * (seen[0].ndim - 1 - axis)
        is_score = (rows.min(0) >= 0) & (rows.max(0) <= 1)
        power = np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        is_faint = 0 < power[is_score].sum() < _FAINT * power[~is_score].sum()
        if is_faint and len(rows) >= _FEWEST_ROWS:
            scores, others = (is_score.reshape(shape),), (~is_score.reshape(shape),)
            if seen[0].ndim < 3 or np.flatnonzero(~is_score).tolist() != list(range(_BOX)):
                return [Part(" (scores)", scores), Part("", others)]
            is_gated = np.median(rows[:, _BOX + 1 :].max(1, initial=0)) > _GATED_SCORE
            return [
                _Scores(" (scores)", scores, axis=axis, has_objectness=bool(is_gated)),
                _Boxes(" (boxes)", others, axis=axis, has_objectness=bool(is_gated)),
            ]
        if not is_score.all():  # a weak score is one that is never high, and it needs no lift
            shares = power / power.mean()
            needed = np.where(shares > _DEAD_SHARE, _LEAST_SHARE / shares, 1)
            lifts.append(np.sqrt(np.maximum(needed, 1), dtype=np.float32).reshape(shape))
    return [Part("", tuple(lifts))]


def _centred(x: Array) -> Array:
    """A vocabulary's logits share a large offset, which changes no answer and would hide errors."""
    return x - x.mean(-1, keepdims=True) if x.ndim and x.shape[-1] >= _VOCABULARY else x


def _channel_rows(seen: list[Array]) -> Iterator[tuple[int, Array]]:
    """Each axis that may hold channels, with all the values as (row, channel)."""
    rank = seen[0].ndim
    if rank < 2 or any(x.ndim != rank for x in seen):
        return
    for axis in dict.fromkeys((rank - 1, 1)):
        size = seen[0].shape[axis]
        if size < _VOCABULARY and all(x.shape[axis] == size for x in seen):
            yield axis, np.concatenate([np.moveaxis(x, axis, -1).reshape(-1, size) for x in seen])
