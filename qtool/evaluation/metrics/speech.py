"""Error rates of the text that a model writes down."""

import unicodedata

import numpy as np

from qtool.evaluation.metrics.base import Change, SummedMetric, both, label_of, ratio
from qtool.evaluation.metrics.reading import Reading
from qtool.evaluation.metrics.registry import Need, register
from qtool.evaluation.results import MetricResult, Texts
from qtool.evaluation.samples import Sample
from qtool.generation.runner import TEXT
from qtool.signature import Array

_NAMES = ("wer", "cer", "words_changed")
_WRITES = Need(
    "a generative model, or a CTC model with its vocab.json beside it or given as --tokenizer",
    lambda reading: reading.writes_text,
)
_NO_WORDS = "the transcripts hold no words"


@register("wer", "speech recognition", needs=(_WRITES,), undefined_since=_NO_WORDS)
@register("cer", "speech recognition", needs=(_WRITES,), undefined_since=_NO_WORDS)
@register(
    "words_changed",
    "speech recognition",
    needs_labels=False,
    needs=(_WRITES,),
    undefined_since="the float model writes no words. Check the clips and their sample rate",
)
class ErrorRates(SummedMetric):
    """For each name, the sums are a count of edits and the length that they are a share of."""

    compares_answers, sums_per_model = True, 2 * len(_NAMES)

    def __init__(self, reading: Reading, names: tuple[str, ...]) -> None:
        super().__init__(reading, names)
        self._pieces = reading.hints.alphabet.pieces if reading.hints.alphabet else ()

    def add(self, sample: Sample) -> Change | None:
        if TEXT in sample.reference:
            texts = [str(outputs[TEXT].item()) for outputs in (sample.reference, sample.quantized)]
        else:
            texts = [self._text(output) for output in both(sample, self._layout.name)]
        is_text = sample.label is not None and sample.label.dtype.kind == "U"
        truth = str(label_of(sample).item()) if is_text else None
        before, after, right = map(words_of, (*texts, truth or ""))
        sums = [
            [
                *_edits(right, words),
                *_edits(" ".join(right), " ".join(words)),
                *_edits(before, words),
            ]
            for words in (before, after)
        ]
        self.sums.add(sample.position, sums)
        if before == after:
            return None
        shown, errors = Texts(texts[0], texts[1], truth), [row[0] for row in sums]
        if truth is None:
            return Change("changed", f"{len(before)} words", f"{sums[1][4]} changed", texts=shown)
        worse = np.sign(errors[1] - errors[0])
        return Change(
            "broke" if worse > 0 else "fixed" if worse < 0 else "changed",
            f"{errors[0]} wrong",
            f"{errors[1]} wrong",
            f"{len(right)} words",
            texts=shown,
        )

    def results(self, level: float) -> dict[str, MetricResult]:
        found: dict[str, MetricResult] = {}
        for index, name in enumerate(_NAMES):
            found |= self.paired(
                name,
                ratio(2 * index, 2 * index + 1),
                level,
                higher_is_better=False,
                chance=1,  # what writing nothing scores
                decisions=self.sums.total[0, 2 * index + 1],
                possible=(0, np.inf),
            )
        return found

    def _text(self, scores: Array) -> str:
        """Greedy CTC decoding: the best piece at each step, with repeats joined."""
        best = scores[0].argmax(-1)
        pieces = (self._pieces[index] for index in best[np.diff(best, prepend=-1) != 0])
        return " ".join("".join(pieces).split())


def words_of(text: str) -> list[str]:
    """Without case and punctuation, which a recogniser's alphabet often lacks."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return "".join(kept).split()


def _edits(right: list[str] | str, given: list[str] | str) -> tuple[int, int]:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(right, given), len(right)
