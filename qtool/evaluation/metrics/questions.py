"""Question answering: which span of the context each model takes for the answer."""

import re
import string
from collections import Counter
from typing import NamedTuple

import numpy as np

from qtool.data.details import Passage
from qtool.evaluation.metrics.base import Change, both, effect, ratio
from qtool.evaluation.metrics.grouped import GroupedMetric
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.results import MetricResult, Texts
from qtool.evaluation.samples import Sample
from qtool.signature import Array

MAX_ANSWER_TOKENS = 30

_EXACT, _F1, _SAME, _QUESTIONS = range(4)
_SPANS = Need("outputs that score each token as start and as end", lambda r: bool(r.span_end))
_TEXTS = Need("a table of questions, contexts and answers", lambda r: r.hints.holds == "questions")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Span(NamedTuple):
    score: float
    place: tuple[int, int]
    """In the context's characters or, without the text, in tokens."""
    text: str
    no_answer: float
    """The score of the first token, which stands for "there is none"."""


class _Window(NamedTuple):
    position: int
    name: str
    answers: tuple[str, ...] | None
    spans: tuple[_Span, _Span]


@register("exact_match", "question answering", aliases=("em",), needs=(_SPANS, _TEXTS))
@register("span_agreement", "question answering", needs_labels=False, needs=(_SPANS,))
class Spans(GroupedMetric[_Window]):
    """Also gives `f1`, which for this task counts the words of the answer."""

    sums_per_model = 4

    @classmethod
    def is_wanted(cls, reading: Reading, names: tuple[str, ...]) -> bool:
        return bool(reading.span_end)

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._end, self._may_abstain = str(reading.span_end), reading.hints.has_unanswerable
        self._is_labelled = bool(reading.evidence.labels) and _TEXTS.is_met(reading)

    def part_of(self, sample: Sample) -> _Window:
        passage = sample.detail if isinstance(sample.detail, Passage) else None
        starts, ends = both(sample, self._layout.name), both(sample, self._end)
        before, after = (
            _best(a[0], b[0], sample, passage) for a, b in zip(starts, ends, strict=True)
        )
        return _Window(
            sample.position, sample.name, passage.answers if passage else None, (before, after)
        )

    def add_group(self, group: int, parts: list[_Window]) -> Change | None:
        texts, choices = [], []
        for spans in zip(*(window.spans for window in parts), strict=True):
            best = max(spans, key=lambda span: span.score)
            doubts = min(span.no_answer for span in spans) > best.score
            abstains = doubts and self._may_abstain
            texts.append("" if abstains else best.text)
            choices.append((doubts, None if abstains else best.place))
        first, is_same = parts[0], choices[0] == choices[1]
        scores = [_scores(text, first.answers or ()) for text in texts]
        self.sums.add(group, [[*scores[0], 1, 1], [*scores[1], is_same, 1]])
        if is_same:
            return None
        before, after = (
            "no answer" if doubts or place is None else f"from {place[0]} to {place[1]}"
            for doubts, place in choices
        )
        # Where every question has an answer, the best span is scored even if the model doubts it.
        shown = [
            f"{text} (but it would rather not answer)" if doubts and text else text
            for text, (doubts, _) in zip(texts, choices, strict=True)
        ]
        return Change(
            effect(*(score[_EXACT] > 0 for score in scores)) if self._is_labelled else "changed",
            before,
            after,
            sample=(first.position, first.name),
            texts=Texts(shown[0], shown[1], " | ".join(first.answers or ()) or None),
        )

    def results(self, level: float) -> dict[str, MetricResult]:
        count = self.sums.samples
        found = self.paired("span_agreement", ratio(_SAME, _QUESTIONS), level, decisions=count)
        for name, index in (("exact_match", _EXACT), ("f1", _F1)) if self._is_labelled else ():
            found |= self.paired(name, ratio(index, _QUESTIONS), level, decisions=count, chance=0)
        return found


def _best(starts: Array, ends: Array, sample: Sample, passage: Passage | None) -> _Span:
    if passage:
        allowed = passage.offsets[:, 0] >= 0
    else:
        assert sample.token_mask is not None
        allowed = sample.token_mask[0] & (np.arange(len(starts)) > 0)
    first, last = (np.where(allowed & ~np.isnan(x), x, -np.inf) for x in (starts, ends))
    padded = np.pad(last, (0, MAX_ANSWER_TOKENS - 1), constant_values=-np.inf)
    totals = first[:, None] + np.lib.stride_tricks.sliding_window_view(padded, MAX_ANSWER_TOKENS)
    start, more = map(int, np.unravel_index(totals.argmax(), totals.shape))
    place, text = (start, start + more), ""
    if passage:
        place = int(passage.offsets[start, 0]), int(passage.offsets[start + more, 1])
        text = passage.context[slice(*place)]
    return _Span(float(totals[start, more]), place, text, float(starts[0] + ends[0]))


def _scores(text: str, answers: tuple[str, ...]) -> tuple[float, float]:
    """Exact match and F1 against the nearest answer, as SQuAD defines them."""
    given, right = _words(text), list(filter(None, map(_words, answers))) or [[]]
    return float(given in right), max(_f1(given, words) for words in right)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _f1(given: list[str], right: list[str]) -> float:
    if not (given and right):
        return float(given == right)
    return 2 * (Counter(given) & Counter(right)).total() / (len(given) + len(right))
