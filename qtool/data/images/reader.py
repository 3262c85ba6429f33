"""An image folder as samples."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qtool.data.classes import known_classes
from qtool.data.dataset import Batch
from qtool.data.images import yolo
from qtool.data.images.labelling import find_labels
from qtool.data.images.prepare import Preparer
from qtool.data.request import Request
from qtool.data.stream import Reader
from qtool.errors import QtoolError
from qtool.signature import Array

_DECODING_THREADS = min(4, os.cpu_count() or 1)


class ImageReader(Reader):
    def __init__(
        self, folder: Path, images: Sequence[str], others: Sequence[str], request: Request
    ) -> None:
        if len(request.inputs) != 1:
            raise QtoolError(
                f"Images fill one input, but the model takes "
                f"{'; '.join(map(str, request.inputs[:8]))}. Read them with --loader."
            )
        self.where = str(folder)
        self._input = request.inputs[0].name
        self._prepare = Preparer(request.inputs[0], request.options)
        self._encoding = request.options.encoding
        found = find_labels(folder, images, others, request)
        self._names, self._box_files = found.names, found.box_files
        self.count = len(found.names)
        self.files = (*(folder / name for name in found.names), *found.files)
        if found.labels:
            self.use_labels(found.labels)
        elif found.box_files and (classes := known_classes(request)):
            self.class_names = classes.names

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        with ThreadPoolExecutor(_DECODING_THREADS, "qtool-decode") as pool:
            for start in range(0, len(indices), size):
                yield from pool.map(self._sample, indices[start : start + size])

    def identities(self, indices: Sequence[int]) -> Iterator[bytes]:
        """Files, not pixels: JPEG decoders differ slightly between versions."""
        yield repr(self._prepare.recipe).encode()
        for index in indices:
            yield hashlib.sha256(self.files[index].read_bytes()).digest()
            if self.labels is not None:
                yield self.labels[index].tobytes()
            elif self._box_files:
                yield yolo.read_boxes(self._box_files[index], self._encoding).tobytes()

    def _sample(self, index: int) -> Batch:
        pixels, placement = self._prepare(self.files[index])
        labels: Array | list[Array] | None = None
        if self.labels is not None:
            labels = self.labels[index : index + 1]
        elif self._box_files:
            labels = [
                yolo.placed(yolo.read_boxes(self._box_files[index], self._encoding), placement)
            ]
        return Batch({self._input: pixels[None]}, (self._names[index],), labels)
