"""Timing decoders in tokens a second: a prompt, and then one token at a time."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qtool import progress
from qtool.signature import Array

PROMPT_TOKENS, SINGLE_TOKENS = 128, 32
_LEAST_ROUNDS = 3

Reader = Callable[[Array, int], object]
"""Reads these tokens after that many earlier ones."""


class Speed(NamedTuple):
    """Tokens a second."""

    prompt: float
    decode: float


def one_round(read: Reader, prompt: int = PROMPT_TOKENS, singles: int = SINGLE_TOKENS) -> Speed:
    ids = np.arange(prompt + singles) % 2  # any vocabulary has two tokens
    start = time.perf_counter()
    read(ids[:prompt], 0)
    middle = time.perf_counter()
    for past in range(prompt, prompt + singles):
        read(ids[past : past + 1], past)
    return Speed(prompt / (middle - start), singles / (time.perf_counter() - middle))


def median_speeds(readers: Sequence[Reader], seconds: float) -> list[Speed]:
    """The readers take turns, for about `seconds` each."""
    rounds: list[list[Speed]] = [[] for _ in readers]
    end = time.perf_counter() + seconds * len(readers)
    with progress.task("Timing", _LEAST_ROUNDS) as advance:
        while readers and (len(rounds[0]) < _LEAST_ROUNDS or time.perf_counter() < end):
            for read, speeds in zip(readers, rounds, strict=True):
                time.sleep(min(0.15, seconds / 10))  # the last entrant's workers stop spinning
                speeds.append(one_round(read))
            advance(int(len(rounds[0]) <= _LEAST_ROUNDS))
    return [Speed(*np.median(speeds, axis=0).tolist()) for speeds in rounds]
