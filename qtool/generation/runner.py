"""A generative model as a function from one sample to its logits and its text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from qtool.data.dataset import Batch
from qtool.data.texts.tokenizer import tokenizer_from
from qtool.errors import QtoolError
from qtool.generation.cache import ENCODER_MASK, ENCODER_STATES, CachedDecoder, Part, State
from qtool.generation.model import GenerativeModel, logits_of
from qtool.generation.settings import LANGUAGE
from qtool.graph.load import ModelFile
from qtool.signature import Array, Feeds

GUIDE = "generated ids"
"""The tokens of an encoder-decoder's text. As a feed, the logits are to follow these."""
PROMPT = "prompt length"
"""A feed that asks a plain decoder to write on from that many tokens."""
TEXT = "generated text"

_SINGLE_STEPS = 4  # at the end of a window, so that the cache is used
_CONTINUED_TOKENS = 24

Run = Callable[[Feeds], Mapping[str, Any]]


class Generator:
    """Decoding is greedy, and takes one sample at a time."""

    def __init__(self, model: GenerativeModel, open_part: Callable[[ModelFile], Run]) -> None:
        roles, self._settings = model.roles, model.settings
        parts = {n: Part(open_part(model.by_name[n]), model.by_name[n].inputs) for n in roles.used}
        self._encoder = parts[roles.encoder] if roles.encoder else None
        self._logits = str(logits_of(model.model).name)
        self._decoder = CachedDecoder(
            parts[roles.first], parts[roles.later], self._logits, model.settings
        )

    def __call__(self, feeds: Feeds) -> dict[str, Array]:
        if self._encoder:
            logits, guide, own = self._transduce(feeds)
            return {
                self._logits: logits[None],
                GUIDE: np.array([guide]),
                TEXT: self._as_output(own),
            }
        ids = feeds["input_ids"][0].tolist()
        cut = max(len(ids) - _SINGLE_STEPS, 1)
        pieces, state = [], State()
        for piece in (ids[:cut], *([token] for token in ids[cut:])):
            logits, state = self._decoder.feed(state, piece)
            pieces.append(logits)
        if sum(map(len, pieces)) < len(ids):
            raise QtoolError("The model gives the last token's logits only. Export it with all.")
        written: dict[str, Array] = {}
        if PROMPT in feeds:
            written[TEXT] = self._as_output(self._continued(ids[: feeds[PROMPT].item()], len(ids)))
        return {self._logits: np.concatenate(pieces)[None], **written}

    def continuation(self, feeds: Feeds) -> tuple[str, str]:
        """The first half of a plain decoder's sample, and what it writes after that."""
        ids = feeds["input_ids"][0].tolist()
        prompt = ids[: prompt_length(feeds)]
        return self._text(prompt), self._text(self._continued(prompt, len(ids)))

    def one_step(self, feeds: Feeds) -> Run:
        """For timing: takes one more token after the sample's prompt, whatever it is fed."""
        if self._encoder:
            state = self._context(feeds)
            ids = self._start(state)
        else:
            state, ids = State(), feeds["input_ids"][0, : prompt_length(feeds)].tolist()
        step = partial(self._decoder.feed, self._decoder.feed(state, ids)[1], ids[-1:])
        return lambda _: {self._logits: step()[0]}

    def _transduce(self, feeds: Feeds) -> tuple[Array, list[int], list[int]]:
        """The logits along the guide, the guide, and the model's own text.

        With no guide, its own text is the guide.
        """
        state, count = self._context(feeds), len(self._settings.start)
        guide = feeds[GUIDE][0].tolist() if GUIDE in feeds else None
        logits, state = self._decoder.feed(state, guide[:count] if guide else self._start(state))
        rows, own, most = [logits], None, count + self._settings.most_tokens
        while True:
            at = len(state.tokens)
            best = None if at >= most else self._best(rows[-1][-1], is_first=at == count)
            wanted = best if guide is None else guide[at] if at < len(guide) else None
            if own is None and best != wanted:
                # A broken model may never stop, and its text is wrong long before the limit.
                own = self._written(state, best, min(most, 2 * len(guide or ()) + count))
            if wanted is None:
                return np.concatenate(rows), list(state.tokens), (own or [*state.tokens])[count:]
            logits, state = self._decoder.feed(state, [wanted])
            rows.append(logits)

    def _context(self, feeds: Feeds) -> State:
        assert self._encoder is not None
        own = {spec.name: feeds[spec.name] for spec in self._encoder.inputs}
        states = next(iter(self._encoder.run(own).values()))
        mask = own.get("attention_mask", np.zeros(0))
        mask = mask if mask.shape == states.shape[:2] else np.ones(states.shape[:2])
        return State({ENCODER_STATES: states, ENCODER_MASK: mask})

    def _start(self, state: State) -> list[int]:
        start, languages = list(self._settings.start), list(self._settings.languages)
        if LANGUAGE in start:
            logits = self._decoder.feed(state, start[: start.index(LANGUAGE)])[0][-1]
            start[start.index(LANGUAGE)] = languages[int(logits[languages].argmax())]
        return start

    def _continued(self, prompt: Sequence[int], longest: int) -> list[int]:
        logits, state = self._decoder.feed(State(), prompt)
        most = min(len(prompt) + _CONTINUED_TOKENS, longest)
        return self._written(state, self._best(logits[-1]), most)[len(prompt) :]

    def _written(self, state: State, token: int | None, most: int) -> list[int]:
        """All the tokens, once the model has written on from `token`."""
        while token is not None and len(state.tokens) + 1 < most:
            logits, state = self._decoder.feed(state, [token])
            token = self._best(logits[-1])
        return [*state.tokens, *([] if token is None else [token])]

    def _best(self, logits: Array, *, is_first: bool = False) -> int | None:
        """None for the end of the text."""
        settings, scores = self._settings, logits.copy()
        barred = (*settings.suppressed, *(settings.suppressed_at_first if is_first else ()))
        scores[[token for token in barred if token < len(scores)]] = -np.inf
        return None if (best := int(scores.argmax())) in settings.ends else best

    def _as_output(self, ids: Sequence[int]) -> Array:
        return np.array([self._text(ids)])

    def _text(self, ids: Sequence[int]) -> str:
        """Without a tokenizer, each token's number stands for a word."""
        text = self._tokenizer.decode(ids) if self._tokenizer else " ".join(map(str, ids))
        return str(text).strip()

    @cached_property
    def _tokenizer(self) -> Any:
        content = self._settings.tokenizer
        return None if content is None else tokenizer_from(content, "of the model's folder")


def prompt_length(feeds: Feeds) -> int:
    return max(int(feeds["input_ids"].shape[1]) // 2, 1)


def prompted(batch: Batch) -> Batch:
    """So that a plain decoder also writes a text."""
    return replace(batch, feeds={**batch.feeds, PROMPT: np.array([prompt_length(batch.feeds)])})


def guided(batch: Batch, reference: Mapping[str, Array]) -> Batch:
    """With the float model's text as its tokens, so that both models score the same words."""
    if GUIDE not in reference:
        return batch
    return replace(batch, feeds={GUIDE: reference[GUIDE], **batch.feeds}, token_mask=None)
