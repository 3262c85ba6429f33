"""Images as samples."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from qtool.data.dataset import Batch, Conventions
from qtool.data.details import Shown
from qtool.data.images.boxes import find_boxes
from qtool.data.images.data_yaml import Split
from qtool.data.images.decode import IMAGE_SUFFIXES, clear_bit_depth
from qtool.data.images.objects import ObjectLabels
from qtool.data.images.prepare import Preparer
from qtool.data.images.recipe import recipe_for
from qtool.data.media.items import FileItems, Item, Items
from qtool.data.media.labelling import Labeller
from qtool.data.media.reader import MediaReader
from qtool.data.request import ReadRequest
from qtool.errors import QtoolError

_DECODING_THREADS = min(4, os.cpu_count() or 1)


class ImageReader(MediaReader):
    def __init__(
        self, items: Items, others: Sequence[str], request: ReadRequest, split: Split | None = None
    ) -> None:
        if len(request.inputs) != 1:
            raise QtoolError(
                f"Images fill one input, but the model takes "
                f"{'; '.join(map(str, request.inputs[:8]))}. Read them with --loader."
            )
        super().__init__(items, others)
        self._input = request.inputs[0].name
        recipe, origin = recipe_for(request)
        self._prepare = Preparer(request.inputs[0], recipe)
        self.inferred += (split.inferred,) if split else ()
        self.inferred += (f"Images are prepared as {origin} says.",) if origin else ()
        self.files += (split.path, *split.lists) if split else ()
        depth = request.options.bit_depth or request.known.bit_depth
        if depth and not request.options.bit_depth:
            self.inferred += (f"16-bit images use {depth} bits, as in the calibration.",)
        if depth is None and (depth := clear_bit_depth(items.take(range(len(items))))):
            self.inferred += (
                f"The 16-bit images of {self.where} use all 16 bits: white is 65535.",
            )
        self.conventions = Conventions(bit_depth=depth)
        self._objects: ObjectLabels | None = None
        boxes = None
        if isinstance(items, FileItems) and request.with_labels:
            boxes = find_boxes(items, others, request, split)
        if boxes:
            self.items, self._objects = boxes.items, boxes.objects
            self.class_names = boxes.classes.names if boxes.classes else None
            self.files += boxes.files
            self.inferred += boxes.inferred
        else:
            self.label_with(Labeller(request, IMAGE_SUFFIXES), others)
        self.count = len(self.items)

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        found = zip(indices, self.items.take(indices), strict=True)
        with ThreadPoolExecutor(_DECODING_THREADS, "qtool-decode") as pool:
            while chunk := dict(islice(found, size)):
                yield from pool.map(self._sample, chunk, chunk.values())

    def show(self, index: int) -> Shown:
        (item,) = self.items.take([index])
        return Shown(pixels=self._prepare.visible(item, self.conventions.bit_depth))

    def identities(self, indices: Sequence[int]) -> Iterator[bytes]:
        """Files, not pixels: JPEG decoders differ slightly between versions."""
        yield repr(self._prepare.recipe).encode()
        if (depth := self.conventions.bit_depth or 16) < 16:
            yield bytes([depth])
        for index, item in zip(indices, self.items.take(indices), strict=True):
            yield item.digest()
            if self.labels is not None:
                yield self.labels[index].tobytes()
            elif self._objects:
                objects = self._objects.of(index)
                yield objects.boxes.tobytes() + objects.crowds.tobytes()

    def _sample(self, index: int, item: Item) -> Batch:
        pixels, at = self._prepare(item, self.conventions.bit_depth)
        feeds = {self._input: pixels[None]}
        if self._objects is None:
            return Batch(feeds, (item.name,), self.label_at(index))
        boxes, scene = self._objects.of(index, at.original).placed(at)
        return Batch(feeds, (item.name,), [boxes], details=(scene,))
