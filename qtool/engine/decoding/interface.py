"""A decoder's inputs and outputs, known by the names that exporters give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from qtool.signature import TensorSpec

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"


class NotFusable(Exception):
    """Why a graph cannot be run with its cache in place. The ordinary engine runs it instead."""


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, TensorSpec]
    outputs: tuple[str, ...]
    presents: dict[str, str]
    """For each input that holds a cache, the output that gives it back."""

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> "Interface":
        names = tuple(spec.name for spec in outputs)
        presents = {
            spec.name: present
            for spec in inputs
            for past in ("past_key_values", "past")
            if spec.name.startswith(past)
            and (present := re.sub(f"^{past}", "present", spec.name)) in names
        }
        return cls({spec.name: spec for spec in inputs}, names, presents)

    @property
    def is_cached_decoder(self) -> bool:
        return bool(self.presents) and IDS in self.inputs and LOGITS in self.outputs
