"""The listed samples as people see them, for the HTML page. No other format holds samples."""

import base64
import io
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

from qtool.data.dataset import Dataset
from qtool.evaluation.results import Box, ChangedSample, Texts
from qtool.report.schema import Report
from qtool.report.tables import EFFECT_TONES
from qtool.report.wording import Tone, precision, quantity
from qtool.signature import Array

MOST_CARDS = 12

_THUMBNAIL_SIDE = 320
_MOST_CHARACTERS, _PROMPT_CHARACTERS = 600, 240


@dataclass(frozen=True)
class Picture:
    address: str
    """A data: address, so that the page needs no other file."""
    width: int
    height: int
    """Of the model's input, in whose pixels boxes are given."""

    def caption_at(self, box: Box) -> tuple[float, float]:
        """Above the box, and inside the picture."""
        x, y = min(box.corners[0::2]), min(box.corners[1::2]) - self.height / 80
        return min(max(x, 0.0), 0.7 * self.width), max(y, self.height / 20)


class Answer(NamedTuple):
    title: str
    words: list[tuple[str, bool]]
    """Runs of words, and whether the other model's differ there."""


@dataclass(frozen=True)
class Card:
    name: str
    verdict: str
    tone: Tone
    picture: Picture | None
    texts: list[str]
    answers: list[Answer]
    boxes: tuple[tuple[Box, ...], tuple[Box, ...]] | None

    @property
    def form(self) -> str:
        return "scenes" if self.boxes else "pictures" if self.picture else "texts"


def gallery(report: Report, dataset: Dataset | None) -> list[Card]:
    """Empty for data that nobody would look at, such as rows of numbers."""
    listed = report.changes.listed[:MOST_CARDS] if dataset else []
    if any(sample.texts and sample.texts.prompt is not None for sample in listed):
        listed = [sample for sample in listed if sample.texts]
    cards = (_card(sample, dataset, precision(report).title()) for sample in listed if dataset)
    return [card for card in cards if card]


def _card(sample: ChangedSample, dataset: Dataset, title: str) -> Card | None:
    shown, written = dataset.show(sample.position), sample.texts
    texts = shown.texts
    if sample.chosen:
        texts, written = texts[:1], Texts(texts[-1], dataset.show(sample.chosen[1]).texts[-1], None)
    elif written and written.prompt is not None:
        texts = (_end_of(written.prompt),)
    elif written and len(texts) == 2:
        texts = texts[0], _from_near(texts[1], written.before)
    if not (texts or written or shown.pixels is not None):
        return None
    picture = None if shown.pixels is None else _picture(shown.pixels)
    before, after, label = (
        written[:3] if written else (sample.float, sample.quantized, sample.label)
    )
    answers = []
    if before is not None and after is not None:
        marks = bool(sample.texts)
        answers += [
            Answer("Float", _runs(before, after, marks)),
            Answer(title, _runs(after, before, marks)),
        ]
    if label is not None:
        answers.append(Answer("Label", [(_cut(label), False)]))
    verdict = quantity(sample.sqnr_db, "dB") if sample.effect is None else sample.effect
    return Card(
        name=sample.name,
        verdict="" if verdict == "changed" else verdict,
        tone=EFFECT_TONES.get(sample.effect, "plain"),
        picture=picture,
        texts=list(map(_cut, texts)),
        answers=answers,
        boxes=sample.boxes if picture else None,
    )


def _runs(text: str, other: str, marks: bool) -> list[tuple[str, bool]]:
    words = _cut(text).split()
    if not (marks and words):
        return [(" ".join(words) or "(nothing)", False)]
    steps = SequenceMatcher(None, words, _cut(other).split(), autojunk=False).get_opcodes()
    return [(" ".join(words[a:b]), kind != "equal") for kind, a, b, _, _ in steps if a < b]


def _from_near(context: str, answer: str) -> str:
    """Without its start, if a cut would lose the answer."""
    at = context.find(answer)
    if at + len(answer) < _MOST_CHARACTERS:
        return context
    return "\u2026" + context[context.rfind(" ", 0, max(at - _MOST_CHARACTERS // 2, 0)) + 1 :]


def _end_of(prompt: str) -> str:
    return prompt if len(prompt) <= _PROMPT_CHARACTERS else "\u2026" + prompt[-_PROMPT_CHARACTERS:]


def _cut(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "\u2026"


def _picture(pixels: Array) -> Picture:
    from PIL import Image

    image, stored = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(stored, "JPEG", quality=80)
    address = "data:image/jpeg;base64," + base64.b64encode(stored.getvalue()).decode()
    return Picture(address, pixels.shape[1], pixels.shape[0])
