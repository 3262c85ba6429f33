"""An image folder as samples."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from qtool.data.classes import class_files, known_classes
from qtool.data.dataset import Batch, Conventions
from qtool.data.images import yolo
from qtool.data.images.decode import clear_bit_depth
from qtool.data.images.labelling import find_labels, label_tables
from qtool.data.images.prepare import Preparer
from qtool.data.images.recipe import preprocessor_file
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.errors import QtoolError
from qtool.signature import Array

_DECODING_THREADS = min(4, os.cpu_count() or 1)


class ImageReader(Reader):
    def __init__(
        self, folder: Path, images: Sequence[str], others: Sequence[str], request: ReadRequest
    ) -> None:
        if len(request.inputs) != 1:
            raise QtoolError(
                f"Images fill one input, but the model takes "
                f"{'; '.join(map(str, request.inputs[:8]))}. Read them with --loader."
            )
        self.where = str(folder)
        self._input = request.inputs[0].name
        if stated := _stated_preprocessor(request):
            request = replace(request, options=replace(request.options, preprocessor=stated))
            self.inferred = (f"Images are prepared as {stated} says.",)
        self._prepare = Preparer(request.inputs[0], request.options)
        self._encoding = request.options.encoding
        found = find_labels(folder, images, others, request)
        self._names, self._box_files = found.names, found.box_files
        self.count = len(found.names)
        self._paths = [folder / name for name in found.names]
        preprocessor = request.options.preprocessor
        self.files = (
            *(folder / name for name in (*images, *label_tables(others))),
            *found.files,
            *class_files(request.options),
            *([preprocessor_file(Path(preprocessor))] if preprocessor else []),
        )
        depth = request.options.bit_depth or request.known.bit_depth
        if depth and not request.options.bit_depth:
            self.inferred += (f"16-bit images use {depth} bits, as in the calibration.",)
        if depth is None and (depth := clear_bit_depth(folder / name for name in images)):
            self.inferred += (f"The 16-bit images of {folder} use all 16 bits: white is 65535.",)
        self.conventions = Conventions(bit_depth=depth)
        self.inferred += found.inferred
        if found.labels:
            self.use_labels(found.labels)
        elif found.box_files and (classes := known_classes(request)):
            self.class_names = classes.names
            self.inferred += classes.inferred

    def read(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        with ThreadPoolExecutor(_DECODING_THREADS, "qtool-decode") as pool:
            for start in range(0, len(indices), size):
                yield from pool.map(self._sample, indices[start : start + size])

    def identities(self, indices: Sequence[int]) -> Iterator[bytes]:
        """Files, not pixels: JPEG decoders differ slightly between versions."""
        yield repr(self._prepare.recipe).encode()
        if (depth := self.conventions.bit_depth or 16) < 16:
            yield bytes([depth])
        for index in indices:
            yield hashlib.sha256(self._paths[index].read_bytes()).digest()
            if self.labels is not None:
                yield self.labels[index].tobytes()
            elif self._box_files:
                yield yolo.read_boxes(self._box_files[index], self._encoding).tobytes()

    def _sample(self, index: int) -> Batch:
        pixels, placement = self._prepare(self._paths[index], self.conventions.bit_depth)
        labels: Array | list[Array] | None = None
        if self.labels is not None:
            labels = self.labels[index : index + 1]
        elif self._box_files:
            labels = [
                yolo.placed(yolo.read_boxes(self._box_files[index], self._encoding), placement)
            ]
        return Batch({self._input: pixels[None]}, (self._names[index],), labels)


def _stated_preprocessor(request: ReadRequest) -> Path | None:
    """The model's own, unless the user chose the scaling or the model takes raw pixels."""
    options, dtype = request.options, request.inputs[0].dtype
    chosen = (options.preset, options.preprocessor, options.pixel_range, options.mean, options.std)
    takes_floats = dtype is not None and dtype.kind == "f"
    return request.preprocessor if takes_floats and not any(chosen) else None
