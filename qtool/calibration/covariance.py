"""How the values that a layer multiplies vary together, measured on samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool import progress
from qtool.calibration.probe import Probe
from qtool.calibration.sites import Site
from qtool.calibration.tokens import limit_loud_tokens
from qtool.data.dataset import Dataset
from qtool.graph.layers import Layer
from qtool.graph.padding import same_pads
from qtool.graph.query import attribute
from qtool.resources import Resources
from qtool.signature import Array

_BYTES_PER_PASS = 640 << 20
_ROWS_PER_CALL = 256
_SHALLOW = 32  # a depthwise filter has so few weights that this many rows a call tell enough
_ROWS_PER_PRODUCT = 1024


@dataclass(frozen=True)
class Covariance:
    """For each group, over a filter's positions flattened as (input, tap)."""

    mean: Array
    matrix: Array
    rows: int


def covariances(
    model: ir.Model,
    layers: Sequence[Layer],
    dataset: Dataset,
    resources: Resources,
    rows_per_call: int = _ROWS_PER_CALL,
) -> Iterator[tuple[Layer, Covariance]]:
    """The matrices of a large model do not fit in memory together, so it takes several passes."""
    for chunk in _chunks(layers):
        sites = {layer.input: Site() for layer in chunk}
        probe = Probe(model, sites, resources)
        gatherers = {_key(layer): _Gatherer(layer, rows_per_call) for layer in chunk}
        with progress.task("Measuring layers' inputs", len(dataset)) as advance:
            for batch in dataset.batches(1):
                tensors = probe.run(batch)
                for gatherer in gatherers.values():
                    layer = gatherer.layer
                    for x in tensors.get(str(layer.input.name), ()):
                        gatherer.add(batch.real_tokens(x, layer.channel_axis))
                advance(batch.count)
        del probe
        results = {key: gatherer.result() for key, gatherer in gatherers.items()}
        del gatherers
        yield from ((layer, found) for layer in chunk if (found := results[_key(layer)]))
        del results


def _key(layer: Layer) -> object:
    """Layers that read one tensor row by row, as attention's projections do, share a matrix."""
    return layer.input if layer.reads_rows else layer


def _chunks(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    chunk: list[Layer] = []
    sizes: dict[object, int] = {}
    for layer in layers:
        groups, _, inputs, taps = layer.filter_shape
        size = 4 * groups * inputs * taps * (inputs * taps + _ROWS_PER_PRODUCT)
        if chunk and _key(layer) not in sizes and sum(sizes.values()) + size > _BYTES_PER_PASS:
            yield chunk
            chunk, sizes = [], {}
        chunk.append(layer)
        sizes[_key(layer)] = size
    if chunk:
        yield chunk


class _Gatherer:
    def __init__(self, layer: Layer, rows_per_call: int) -> None:
        self.layer = layer
        self._random = np.random.default_rng(0)
        _, _, inputs, taps = layer.filter_shape
        self._rows_per_call = _SHALLOW if inputs == 1 and taps <= _SHALLOW else rows_per_call
        self._waiting: list[Array] = []
        self._rows = 0
        self._origin = self._sums = self._products = np.zeros(0)

    def add(self, x: Array) -> None:
        rows = limit_loud_tokens(x) if self.layer.reads_rows else self._patches(x)
        if len(rows) > self._rows_per_call:
            rows = rows[self._some_of(len(rows))]
        self._waiting.append(rows.reshape(len(rows), self.layer.filter_shape[0], -1).copy())
        if sum(map(len, self._waiting)) >= _ROWS_PER_PRODUCT:
            self._multiply()

    def result(self) -> Covariance | None:
        self._multiply()
        if self._rows < 2:
            return None
        offset, matrix = (self._sums / self._rows).astype(np.float32), self._products
        matrix /= self._rows
        matrix -= offset[:, :, None] * offset[:, None, :]
        return (
            Covariance(self._origin + offset, matrix, self._rows)
            if np.isfinite(matrix).all()
            else None
        )

    def _multiply(self) -> None:
        if not self._waiting:
            return
        rows = np.ascontiguousarray(np.concatenate(self._waiting).swapaxes(0, 1))
        if not self._rows:
            # Centred roughly, or float32 would lose a small variance beside a large mean.
            self._origin = rows.mean(1)
            self._sums = np.zeros(self._origin.shape)
            self._products = np.zeros((*self._origin.shape, rows.shape[2]), np.float32)
        rows -= self._origin[:, None]
        self._sums += rows.sum(1)
        self._products += rows.swapaxes(1, 2) @ rows
        self._rows += rows.shape[1]
        self._waiting.clear()

    def _some_of(self, count: int) -> Array:
        return self._random.choice(count, min(count, self._rows_per_call), replace=False)

    def _patches(self, x: Array) -> Array:
        """Some of the windows that the Conv sees, with the axes (window, input, *kernel)."""
        node, kernel = self.layer.node, self.layer.tensor.shape.numpy()[2:]
        strides, dilations = (
            attribute(node, n, [1] * len(kernel)) for n in ("strides", "dilations")
        )
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        pads = attribute(node, "pads", [0] * 2 * len(kernel))
        if (mode := attribute(node, "auto_pad", "NOTSET")).startswith("SAME"):
            pads = same_pads(mode, x.shape[2:], kernel, strides, dilations)
        padding = np.reshape(pads, (2, -1)).T.tolist()
        padded = np.pad(x, [(0, 0), (0, 0), *padding]) if np.any(padding) else x
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
        steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
        windows = np.moveaxis(windows[tuple(steps)], 1, x.ndim - 1)
        places = windows.shape[: x.ndim - 1]
        chosen: Array = windows[np.unravel_index(np.sort(self._some_of(math.prod(places))), places)]
        return chosen
