"""Driving any decoder through an ordinary session, with the cache passed in and out."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.stated import SideFiles
from qtool.engine.decoding.interface import IDS, LOGITS, MASK, POSITIONS, Interface
from qtool.errors import QtoolError, some_of
from qtool.signature import Array, TensorSpec

Run = Callable[[dict[str, Array]], Mapping[str, Array]]


def _plain_inputs(ids: Array, past: int) -> dict[str, Any]:
    places = np.arange(past, past + len(ids))
    return {
        IDS: ids[None],
        MASK: np.ones((1, past + len(ids))),
        POSITIONS: places[None],
        "cache_position": places,
        "token_type_ids": np.zeros((1, len(ids))),
        "use_cache_branch": [past > 0],
    }


def other_inputs(interface: Interface) -> list[str]:
    """Those that do not follow from the tokens, such as an encoder's result."""
    known = {*_plain_inputs(np.zeros(0), 0), *interface.presents}
    return [name for name in interface.inputs if name not in known]


class OutsideCache:
    """A model that has no cache reads the whole text again on every call."""

    def __init__(self, run: Run, interface: Interface, model: Path) -> None:
        self._run, self._interface = run, interface
        if IDS not in interface.inputs or LOGITS not in interface.outputs:
            raise QtoolError(f"{model} is not a decoder, which takes {IDS} and gives {LOGITS}.")
        if unknown := other_inputs(interface):
            raise QtoolError(
                f"{model} needs more than tokens and their cache: it takes {some_of(unknown)}. "
                "Run it with qtool.Session."
            )
        self._model = model
        self._text = np.zeros(0, np.int64)
        self.cache: dict[str, Array] = {}

    def last_logits(self, ids: Array, past: int) -> Array:
        """Read `ids` after `past` tokens. The result is [1, vocabulary]."""
        inputs, presents = self._interface.inputs, self._interface.presents
        if not presents:
            self._text = np.concatenate([self._text[:past], ids])
            ids, past = self._text, 0
        cache = self.cache if past else {name: self._empty(inputs[name]) for name in presents}
        given = _plain_inputs(ids, past) | cache
        outputs = self._run({name: np.asarray(given[name], x.dtype) for name, x in inputs.items()})
        self.cache = {name: outputs[present] for name, present in presents.items()}
        logits = outputs[LOGITS]
        return logits.reshape(-1, logits.shape[-1])[-1:].copy()

    def _empty(self, spec: TensorSpec) -> Array:
        """A cache's axes are usually (text, head, token, channel)."""
        shape = spec.shape or ()
        heads, width = self._stated
        usual = [1, *[heads] * (len(shape) - 3), 0, width]
        sizes = [size if isinstance(size, int) else usual[axis] for axis, size in enumerate(shape)]
        if None in sizes or not shape:
            raise QtoolError(
                f"The model leaves the sizes of {spec} open. "
                "Put the config.json or the genai_config.json of its export beside it."
            )
        return np.zeros([size or 0 for size in sizes], np.dtype(spec.dtype))

    @cached_property
    def _stated(self) -> tuple[int | None, int | None]:
        """The heads of the cache and their width, from the files beside the model."""
        files = SideFiles.of_model(self._model)
        found = files.settings("genai_config.json")
        for key in ("model", "decoder"):
            found = section if isinstance(section := found.get(key), dict) else {}
        found = found | files.settings("config.json")

        def number(*keys: str) -> int | None:
            return next((found[key] for key in keys if isinstance(found.get(key), int)), None)

        heads, hidden = number("num_attention_heads", "n_head"), number("hidden_size", "n_embd")
        width = number("head_size", "head_dim") or (heads and hidden and hidden // heads)
        return number("num_key_value_heads") or heads, width
