"""Driving a decoder through a prompt and then single tokens, as its clients do."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qtool.errors import QtoolError
from qtool.generation.settings import Settings
from qtool.signature import Array, Feeds, TensorSpec

ENCODER_STATES, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
BRANCH = "use_cache_branch"

_RANKS = {
    **dict.fromkeys(("input_ids", "attention_mask", "decoder_attention_mask"), 2),
    **dict.fromkeys(("position_ids", "token_type_ids", ENCODER_MASK), 2),
    **dict.fromkeys(("cache_position", BRANCH), 1),
    ENCODER_STATES: 3,
}


class Part(NamedTuple):
    """One file, ready to run."""

    run: Callable[[Feeds], Mapping[str, Any]]
    inputs: Sequence[TensorSpec]


@dataclass(frozen=True)
class State:
    """What has been read so far. A step gives a new one, so that a text can branch."""

    context: Feeds = field(default_factory=dict)
    """The encoder's result and its mask."""
    tokens: tuple[int, ...] = ()
    presents: Mapping[str, Array] = field(default_factory=dict)
    """By the name of the output."""


def is_cache(name: str) -> bool:
    return name.startswith("past_") and name != "past_sequence_length"


def can_feed(spec: TensorSpec) -> bool:
    if spec.dtype is None or spec.shape is None:
        return spec.dtype is not None and spec.name in _RANKS
    return is_cache(spec.name) or _RANKS.get(spec.name) == len(spec.shape)


class CachedDecoder:
    def __init__(self, first: Part, later: Part, logits: str, settings: Settings) -> None:
        self._first, self._later, self._logits, self._settings = first, later, logits, settings
        self._has_cache = any(is_cache(spec.name) for spec in later.inputs)

    def feed(self, state: State, ids: Sequence[int]) -> tuple[Array, State]:
        """The logits after each of these tokens, and the state after them all."""
        part, tokens = self._later if state.tokens else self._first, (*state.tokens, *ids)
        if self._has_cache:
            outputs = part.run(call_of(part.inputs, state, ids, self._settings))
        else:
            outputs = part.run(call_of(part.inputs, State(state.context), tokens, self._settings))
        presents = {name: x for name, x in outputs.items() if name.startswith("present")}
        # The encoder's keys never change, and a merged decoder gives only stand-ins for them.
        presents |= {name: x for name, x in state.presents.items() if ".encoder." in name}
        logits = outputs[self._logits][0, -len(ids) :]
        return logits.astype(np.float32, copy=False), State(state.context, tokens, presents)


def call_of(
    inputs: Sequence[TensorSpec], state: State, ids: Sequence[int], settings: Settings
) -> Feeds:
    start, end = len(state.tokens), len(state.tokens) + len(ids)
    known = {
        "input_ids": [ids],
        **dict.fromkeys(("attention_mask", "decoder_attention_mask"), np.ones((1, end))),
        "position_ids": [np.arange(start, end)],
        "cache_position": np.arange(start, end),
        "token_type_ids": np.zeros((1, len(ids))),
        BRANCH: [start > 0],
        **state.context,
    }
    feeds = {}
    for spec in inputs:
        value = _cached(spec, state, settings) if is_cache(spec.name) else known[spec.name]
        feeds[spec.name] = np.asarray(value, spec.dtype)
    return feeds


def _cached(spec: TensorSpec, state: State, settings: Settings) -> Array:
    if not state.tokens:
        return np.zeros(empty_shape(spec, settings), spec.dtype)
    names = (re.sub(f"^{past}", "present", spec.name) for past in ("past_key_values", "past"))
    if (name := next(filter(state.presents.__contains__, names), None)) is None:
        raise QtoolError(
            f"The model takes {spec.name!r} but gives no such cache back. Export it again with "
            "its cache, as Optimum's tasks that end in -with-past do."
        )
    return state.presents[name]


def empty_shape(spec: TensorSpec, settings: Settings) -> list[int]:
    """For one sample. A cache's axes are usually (sample, head, token, channel)."""
    shape = spec.shape or ()
    usual = [1, *[settings.heads] * (len(shape) - 3), 0, settings.head_size][: len(shape)]
    sizes = [size if isinstance(size, int) else usual[axis] for axis, size in enumerate(shape)]
    if None in sizes:
        raise QtoolError(
            f"The model leaves the sizes of {spec} open, and its config.json does not give them. "
            "Put the config.json or the genai_config.json of its export beside it."
        )
    return [size or 0 for size in sizes]
