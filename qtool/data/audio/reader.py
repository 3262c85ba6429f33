"""Audio clips as samples. Each keeps its own length, so that no padding changes its result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qtool.data import conform
from qtool.data.audio.alphabet import find_alphabet
from qtool.data.audio.decode import AUDIO_SUFFIXES, check_installed, decode
from qtool.data.audio.features import LogMel, features_for
from qtool.data.dataset import Batch
from qtool.data.details import Shown
from qtool.data.media.items import Item, Items
from qtool.data.media.labelling import Labeller
from qtool.data.media.reader import MediaReader
from qtool.data.request import ReadRequest
from qtool.errors import QtoolError
from qtool.notices import warn
from qtool.signature import Feeds, TensorSpec


class AudioReader(MediaReader):
    def __init__(self, items: Items, others: Sequence[str], request: ReadRequest) -> None:
        check_installed()
        super().__init__(items, others)
        self._input, self._helpers = _roles(request.inputs)
        self.made_masks = tuple(x.name for x in self._helpers if conform.is_mask(x.name))
        last = self._input.shape[-1] if self._input.shape else None
        self._features, origin = features_for(request, last if isinstance(last, int) else None)
        rate = self._features.rate
        if origin:
            form = "log-mel spectrograms" if isinstance(self._features, LogMel) else "waveforms"
            self.inferred += (f"Clips are fed as {form} at {rate:,} Hz, as {origin} says.",)
        self.hints = replace(
            self.hints, alphabet=None if request.stated.generates else find_alphabet(request)
        )
        transcribes = bool(self.hints.alphabet) or not request.score_widths
        self.label_with(Labeller(request, AUDIO_SUFFIXES, transcribes), others)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        for index, item in zip(indices, self.items.take(indices), strict=True):
            label = self.label_at(index)
            if label is not None and label.dtype == object:
                label = label.astype(str)
            yield Batch(self._feeds(item), (item.name,), label)

    def show(self, index: int) -> Shown:
        return Shown()

    def identities(self, indices: Sequence[int]) -> Iterator[bytes]:
        """Files, not values: decoders and resamplers differ slightly between versions."""
        yield repr(self._features).encode()
        for index, item in zip(indices, self.items.take(indices), strict=True):
            yield item.digest() + (b"" if self.labels is None else str(self.labels[index]).encode())

    def _feeds(self, item: Item) -> Feeds:
        features, spec = self._features, self._input
        values = decode(item, features.rate)
        if features.length and len(values) > features.length:
            seconds = features.length / features.rate
            warn(f"The model hears only the first {seconds:g} seconds of a longer clip.")
            values = values[: features.length]
        array = features(values)[None]
        if array.ndim == 2 and spec.shape and len(spec.shape) == 3:
            array = array[:, None]  # an axis for its one channel
        conform.check_samples_shape(spec, array.shape, item.where)
        steps = len(values) // (features.hop if isinstance(features, LogMel) else 1)
        feeds = {spec.name: array}
        for helper in self._helpers:
            mask = np.arange(array.shape[-1])[None] < steps
            feeds[helper.name] = mask if helper.name in self.made_masks else np.array([steps])
        return feeds


def _roles(inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, list[TensorSpec]]:
    """The input for the clip, and those for its mask or its length."""
    helpers = [spec for spec in inputs if conform.is_mask(spec.name) or "len" in spec.name.lower()]
    others = [spec for spec in inputs if spec not in helpers]
    if len(others) != 1:
        raise QtoolError(
            "A clip fills one input, with its mask or its length, but the model takes "
            f"{'; '.join(map(str, inputs[:8]))}. Read the clips with --loader."
        )
    return others[0], helpers
