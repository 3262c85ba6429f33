"""How the channels of each layer's input vary together, for compensated rounding.

They grow with the square of a layer's width, so they wait in a temporary file until they are used.
"""

import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import onnx_ir as ir

from qtool.calibration.covariance import Covariance, covariances
from qtool.data.dataset import Dataset
from qtool.data.subsets import spread
from qtool.errors import QtoolError
from qtool.graph.layers import find_layers
from qtool.resources import Resources
from qtool.signature import Array

MAX_CHANNELS = 1 << 14
_MOST_SAMPLES, _ROWS_PER_CALL = 256, 1024
_ONE = 32767  # a correlation is held in 16 bits


@dataclass(frozen=True)
class Entry:
    channels: int
    rows: int
    """How many were measured."""

    @property
    def size(self) -> int:
        """In bytes: the means, the standard deviations, and the matrix below its diagonal."""
        return self.channels * (8 + self.channels - 1)


class Correlations:
    """By the name of the tensor."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._places: dict[str, int] = {}
        self._file: IO[bytes] | None = None

    def add(self, name: str, entry: Entry, content: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="qtool-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self.entries[name], self._places[name] = entry, self._file.seek(0, 2)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise QtoolError(
                f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a disk with room for a quarter of the model."
            ) from error

    def content(self, name: str) -> bytes:
        assert self._file is not None
        self._file.seek(self._places[name])
        return self._file.read(self.entries[name].size)

    def contents(self) -> Iterator[bytes]:
        return map(self.content, sorted(self.entries))

    def of(self, name: str, channels: int) -> Covariance | None:
        if name not in self.entries or self.entries[name].channels != channels:
            return None
        content = self.content(name)
        mean, spread = moments_in(content, channels)
        matrix = np.zeros((channels, channels), np.float32)
        matrix[np.tri(channels, k=-1, dtype=bool)] = np.frombuffer(
            content, "<i2", offset=8 * channels
        )
        matrix += matrix.T
        np.fill_diagonal(matrix, _ONE)
        matrix *= spread[:, None] / _ONE
        matrix *= spread
        return Covariance(mean, matrix, self.entries[name].rows)

    def __or__(self, other: "Correlations") -> "Correlations":
        """The ones that rest on more rows. Their order makes no difference."""
        return max(self, other, key=Correlations._rank)

    def _rank(self) -> tuple[int, bytes]:
        return sum(entry.rows for entry in self.entries.values()), next(self.contents(), b"")


def moments_in(content: bytes, channels: int) -> Array:
    """The means, and the standard deviations."""
    return np.frombuffer(content, "<f4", 2 * channels).reshape(2, channels)


def measure_correlations(model: ir.Model, dataset: Dataset, resources: Resources) -> Correlations:
    rows = (x for x in find_layers(model) if x.reads_rows and x.has_output_channels)
    layers = list({x.input: x for x in rows if x.inputs <= MAX_CHANNELS}.values())
    samples, found = spread(dataset, _MOST_SAMPLES), Correlations()
    for layer, covariance in covariances(model, layers, samples, resources, _ROWS_PER_CALL):
        matrix = covariance.matrix[0]
        deviations = np.sqrt(np.maximum(matrix.diagonal(), 0))
        inverse = 1 / np.maximum(deviations, np.float32(1e-18))
        matrix *= inverse[:, None]
        matrix *= inverse * _ONE
        below = np.rint(matrix[np.tri(layer.inputs, k=-1, dtype=bool)]).clip(-_ONE, _ONE)
        content = np.array([covariance.mean[0], deviations], "<f4").tobytes()
        entry = Entry(layer.inputs, covariance.rows)
        found.add(str(layer.input.name), entry, content + below.astype("<i2").tobytes())
    return found
