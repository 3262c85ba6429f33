"""What every reader of text has in common."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qtool.data.dataset import Batch
from qtool.data.details import Shown
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.data.texts.outputs import SENTENCE_EMBEDDING, stated_pooling
from qtool.data.texts.tokenizer import TextEncoder
from qtool.notices import warn

_LENGTH_STEP = 32


@dataclass(frozen=True)
class Entry:
    """A sample before it is encoded."""

    name: str
    texts: tuple[str, ...]
    """One text, or a pair."""


class EncodingReader(Reader):
    def __init__(self, path: Path, encoder: TextEncoder, request: ReadRequest) -> None:
        self.where, self.encoder = str(path), encoder
        self.settings, self.made_masks = encoder.files, encoder.masks
        self.hints = replace(self.hints, pooling=stated_pooling(request))
        is_whole = any(spec.name == SENTENCE_EMBEDDING for spec in request.outputs)
        if not is_whole and any(kind == "Dense" for _, kind in request.side_files.modules()):
            warn(
                "The folder has a Dense layer that is not in the ONNX file, so embeddings are "
                "judged without it. An export by optimum-cli includes that layer."
            )

    @abstractmethod
    def entries(self, indices: Sequence[int]) -> Iterator[Entry]:
        """The samples at these ascending positions."""

    def show(self, index: int) -> Shown:
        (entry,) = self.entries([index])
        return Shown(entry.texts)

    def encode(self, entry: Entry) -> Any:
        return self.encoder.encode(entry.texts, f"{self.where}, {entry.name}")

    def alone(self, encoding: Any, name: str, index: int) -> Batch:
        """One sample, padded a little, so that a model sees only a few different lengths."""
        length = len(encoding)
        if self.encoder.masks:
            length = min(math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP, self.encoder.limit)
        feeds, _, mask = self.encoder.arrays([encoding], self.encoder.length or length)
        return Batch(feeds, (name,), None if self.labels is None else self.labels[[index]], mask)
