"""What some tasks need to know beyond a sample's feeds and label."""

from dataclasses import dataclass
from typing import Literal

from qtool.signature import Array


@dataclass(frozen=True)
class Scene:
    """The rest of an image's box labels. Positions are in the input's pixels."""

    area: tuple[float, float, float, float]
    """The corners of the image on the input, which a letterbox makes smaller than the input."""
    crowds: Array
    """Rows of (class, x1, y1, x2, y2) for groups of objects that were labelled as one."""
    outlines: Array
    """The four corners of each labelled object, [objects, 8], which show how it is turned."""


@dataclass(frozen=True)
class Passage:
    """One window of the text in which a question's answer is sought."""

    context: str
    offsets: Array
    """[tokens, 2]: each token's start and end in `context`, or -1 for a token outside it."""
    answers: tuple[str, ...] | None
    """Empty if the question has no answer, and None if the data has no labels."""


Detail = Scene | Passage


@dataclass(frozen=True)
class Alphabet:
    """The pieces of text that a CTC model scores. The blank and other markers are empty."""

    pieces: tuple[str, ...]


@dataclass(frozen=True)
class Hints:
    """What the data and the model's folder tell about the task. It travels with the data."""

    holds: Literal["pairs", "rankings", "questions"] | None = None
    """Pairs: each sample joins two texts. Rankings: each group has a query's documents."""
    has_unanswerable: bool = False
    pooling: tuple[str, ...] = ()
    """As sentence-transformers names them. Several are joined end to end."""
    alphabet: Alphabet | None = None
    model_classes: tuple[str, ...] | None = None
    """The model's own class names, whether or not the labels use them."""


@dataclass(frozen=True)
class Shown:
    """A sample as a person would look at it."""

    texts: tuple[str, ...] = ()
    """One text, or the two of a pair."""
    pixels: Array | None = None
    """[height, width, 3] bytes, in the geometry of the model's input."""
