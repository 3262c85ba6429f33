"""Which input marks padding, and with which value. The model is run to find out."""

from collections.abc import Iterator, Sequence

import numpy as np

from qtool.data.conform import is_mask, listing
from qtool.data.dataset import Padding
from qtool.data.request import RunModel
from qtool.errors import QtoolError
from qtool.notices import warn
from qtool.signature import Array, Feeds, TensorSpec

_MOST_TOKENS = 16
# Relative changes of an output. The gap between them keeps a faint effect from passing for none.
_NO_CHANGE, _CLEAR_CHANGE = 1e-5, 1e-3


def given_padding(text: str, inputs: Sequence[TensorSpec]) -> Padding | None:
    name, _, value = text.rpartition("=")
    names = [spec.name for spec in inputs if spec.shape is None or len(spec.shape) == 2]
    if name and name not in names:
        raise QtoolError(
            f"--padding: the model has no input {name!r} of shape [samples, tokens]. "
            f"It has {listing(names)}."
        )
    return Padding(name, int(value)) if name else None


def may_have_mask(inputs: Sequence[TensorSpec]) -> bool:
    rows = [spec for spec in inputs if spec.shape is None or len(spec.shape) == 2]
    return len(inputs) > 1 and bool(rows)


def find_padding(
    feeds: Feeds, inputs: Sequence[TensorSpec], run: RunModel | None
) -> tuple[Padding | None, tuple[str, ...]]:
    """The mask among one call's `feeds`, and a sentence that says how it is known."""
    flags = [name for name, feed in feeds.items() if feed.ndim == 2 and _is_binary(feed).all()]
    named = [name for name, feed in feeds.items() if feed.ndim == 2 and is_mask(name)]
    for name in sorted(flags, key=lambda name: (not is_conventional(name), name not in named)):
        value = _hiding_value(feeds, name, flags, inputs, run) if run else None
        if value is not None:
            how = "running the model shows that it ignores those tokens"
            return Padding(name, value), (f"Padding is where {name!r} is {value}: {how}.",)
    if name := min(filter(is_conventional, named), key=len, default=""):
        return Padding(name, 0), (f"Padding is where {name!r} is 0, as is usual for that name.",)
    return next((Padding(name, None) for name in named if name in flags), None), ()


def warn_of_unknown_sense(name: str) -> None:
    warn(
        f"Neither value of {name!r} was seen to hide a token, so every position is calibrated and "
        f"scored. If it marks padding, give its value there: --padding {name}=0 or --padding "
        f"{name}=1."
    )


def is_conventional(name: str) -> bool:
    """Hugging Face's name for a mask that is 0 at padding. Other names are used both ways."""
    return name.lower().split(":")[0].endswith("attention_mask")


def token_mask(feeds: Feeds, padding: Padding | None) -> Array | None:
    """False at padding. A sample whose mask is additive, or hides it all, counts whole."""
    if padding is None or (mask := feeds[padding.input]).ndim != 2:
        return None
    real = mask != padding.value
    whole = ~(_is_binary(mask).all(axis=1) & real.any(axis=1))
    result: Array = real | whole[:, None]
    return result


def _is_binary(array: Array) -> Array:
    result: Array = (array == 0) | (array == 1)
    return result


def _hiding_value(
    feeds: Feeds, name: str, flags: Sequence[str], inputs: Sequence[TensorSpec], run: RunModel
) -> int | None:
    for call in _short_then_whole(feeds, name, inputs):
        trial = _MaskTrial(call, name, flags, run)
        try:
            values = [value for value in (0, 1) if trial.hides(value)]
        except _RefusedError:
            continue
        return values[0] if len(values) == 1 else None
    return None


def _short_then_whole(feeds: Feeds, name: str, inputs: Sequence[TensorSpec]) -> Iterator[Feeds]:
    """A few tokens tell as much as many, at a fraction of a large model's time."""
    shape = feeds[name].shape
    alike = [spec for spec in inputs if feeds[spec.name].shape[:2] == shape]
    if shape[1] > _MOST_TOKENS and not any(s.shape and isinstance(s.shape[1], int) for s in alike):
        yield feeds | {spec.name: feeds[spec.name][:, :_MOST_TOKENS].copy() for spec in alike}
    yield feeds


class _RefusedError(Exception):
    """The model cannot run a made-up call, which says nothing about the user's data."""


class _MaskTrial:
    """Changes the inputs at half of the tokens, and sees which outputs change.

    The masks are made up, so the answer does not depend on whether the sample has padding.
    """

    def __init__(self, feeds: Feeds, name: str, flags: Sequence[str], run: RunModel) -> None:
        self._feeds, self._name, self._run = feeds, name, run
        self._tokens = feeds[name].shape[1]
        self._changeable = [
            key
            for key, feed in feeds.items()
            if key not in flags and feed.dtype.kind in "fiu" and self._tokens in feed.shape[1:]
        ]

    def hides(self, value: int) -> bool:
        if self._tokens < 2 or not self._changeable:
            return False
        tail = np.arange(self._tokens) >= self._tokens // 2
        # In a causal model the tail reaches no other token, whatever the mask says.
        return self._hides_at(tail, value) or self._hides_at(~tail, value)

    def _hides_at(self, half: Array, value: int) -> bool:
        mask = np.where(half, value, 1 - value)
        before = self._outputs(mask)
        own, others = self._reach(before, mask, half)
        if others > _NO_CHANGE:
            return False
        if own <= _NO_CHANGE and self._reach(before, mask, ~half, skip_pooled=True)[1] > _NO_CHANGE:
            return False  # the model fills these positions in, so its outputs there matter
        unmasked = np.full(self._tokens, 1 - value)
        open_own, open_others = self._reach(self._outputs(unmasked), unmasked, half)
        return open_others > _CLEAR_CHANGE or (own <= _NO_CHANGE and open_own > _CLEAR_CHANGE)

    def _reach(
        self, before: list[Array], mask: Array, half: Array, *, skip_pooled: bool = False
    ) -> tuple[float, float]:
        """How far outputs move at the changed tokens, and anywhere else."""
        own = others = 0.0
        for a, b in zip(before, self._outputs(mask, half), strict=True):
            change = _relative_change(a, b)
            axes = [axis for axis in range(1, change.ndim) if change.shape[axis] == self._tokens]
            if axes:  # another axis may have the same size by chance
                outside = min(change.compress(~half, axis).max(initial=0) for axis in axes)
                own, others = max(own, change.max(initial=0)), max(others, outside)
            elif not skip_pooled:
                others = max(others, change.max(initial=0))
        return own, others

    def _outputs(self, mask: Array, changed: Array | None = None) -> list[Array]:
        feeds = dict(self._feeds)
        feeds[self._name] = np.tile(mask, (len(feeds[self._name]), 1)).astype(
            feeds[self._name].dtype
        )
        if changed is not None:
            feeds |= {key: _changed(feeds[key], changed) for key in self._changeable}
        try:
            outputs = self._run(feeds).values()
        except QtoolError as error:
            raise _RefusedError from error
        # A chosen class may stay the same by luck.
        return [x for x in outputs if isinstance(x, np.ndarray) and x.dtype.kind == "f"]


def _changed(feed: Array, tokens: Array) -> Array:
    if feed.dtype.kind == "f":
        size = np.abs(feed[np.isfinite(feed)]).max(initial=0) or 1
        other = np.random.default_rng(0).uniform(-size, size, feed.shape)
    else:
        other = np.where(feed > 0, feed - 1, feed + 1)  # still inside any table of embeddings
    axis = feed.shape.index(len(tokens), 1)
    where = tokens.reshape(-1, *[1] * (feed.ndim - axis - 1))
    return np.where(where, other, feed).astype(feed.dtype)


@np.errstate(all="ignore")
def _relative_change(a: Array, b: Array) -> Array:
    if a.shape != b.shape:
        return np.ones(1)
    if np.array_equal(a, b):
        return np.zeros_like(a)
    a, b = a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)
    sizes = np.abs(a)
    # The median, since a masked logit would swamp a mean.
    nonzero = sizes[sizes > 0]
    usual = np.median(nonzero[:: nonzero.size // 4096 + 1]) if nonzero.size else 0
    return np.asarray(np.nan_to_num(np.abs(a - b) / (sizes + np.abs(b) + usual)))


def sees_later_tokens(run: RunModel, feeds: Feeds, ids: str, output: str) -> bool:
    """Whether the first token's output changes with the tokens after it, as in a masked model."""
    later = np.arange(feeds[ids].shape[1]) > 0
    before, after = (run(x)[output] for x in (feeds, feeds | {ids: _changed(feeds[ids], later)}))
    return bool(_relative_change(before[:, 0], after[:, 0]).max(initial=0) > _CLEAR_CHANGE)
