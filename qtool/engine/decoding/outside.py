"""Driving any decoder through an ordinary session, with the cache passed in and out."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

from qtool.data.stated import SideFiles
from qtool.engine.decoding.interface import IDS, LOGITS, Interface
from qtool.errors import QtoolError, some_of
from qtool.generation.cache import (
    ENCODER_MASK,
    ENCODER_STATES,
    CachedDecoder,
    Part,
    State,
    can_feed,
)
from qtool.generation.settings import read_settings
from qtool.signature import Array, Feeds


def other_inputs(interface: Interface) -> list[str]:
    """Those that do not follow from the tokens, such as an encoder's result."""
    return [
        name
        for name, spec in interface.inputs.items()
        if name in (ENCODER_STATES, ENCODER_MASK) or not can_feed(spec)
    ]


class OutsideCache:
    """A model that has no cache reads the whole text again on every call."""

    def __init__(
        self, run: Callable[[Feeds], Mapping[str, Array]], interface: Interface, model: Path
    ) -> None:
        if IDS not in interface.inputs or LOGITS not in interface.outputs:
            raise QtoolError(f"{model} is not a decoder, which takes {IDS} and gives {LOGITS}.")
        if unknown := other_inputs(interface):
            raise QtoolError(
                f"{model} needs more than tokens and their cache: it takes {some_of(unknown)}. "
                "Run it with qtool.Session."
            )
        self._part, self._model = Part(run, list(interface.inputs.values())), model
        self._presents, self._state = interface.presents, State()

    def start(self, length: int = 0, pasts: Mapping[str, Array] | None = None) -> None:
        """Begin a new text, or take over the cache of one that has this many tokens."""
        presents = {self._presents[name]: x for name, x in (pasts or {}).items()}
        self._state = State(tokens=(0,) * length, presents=presents)

    def last_logits(self, ids: Array, past: int) -> Array:
        """Read `ids` after `past` tokens. The result is [1, vocabulary]."""
        logits, self._state = self._decoder.feed(self._state if past else State(), ids.tolist())
        return logits[-1:].copy()

    @cached_property
    def _decoder(self) -> CachedDecoder:
        settings = read_settings(SideFiles.of_model(self._model))
        return CachedDecoder(self._part, self._part, LOGITS, settings)
