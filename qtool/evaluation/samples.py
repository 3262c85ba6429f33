"""One sample at a time, which is how every accumulator sees the data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qtool.data.dataset import Batch
from qtool.data.details import Detail
from qtool.measure.tokens import token_ids, token_mask
from qtool.signature import Array, Feeds

Outputs = dict[str, Array]


@dataclass(frozen=True)
class Sample:
    """Arrays keep their batch axis: of size 1, or as it was for a whole call."""

    position: int
    name: str
    feeds: Feeds
    label: Array | None
    token_mask: Array | None
    reference: Outputs
    quantized: Outputs
    detail: Detail | None = None

    @property
    def token_ids(self) -> Array | None:
        return token_ids(self.feeds)


def as_outputs(results: Mapping[str, Any]) -> Outputs:
    return {name: _as_array(value) for name, value in results.items()}


def split(
    batch: Batch, positions: Iterator[int], reference: Outputs, quantized: Outputs
) -> Iterator[Sample]:
    """An output with no batch axis belongs to the batch's first sample."""
    fed, mask = batch.rows_fed, token_mask(batch)

    def share(arrays: Outputs, row: int) -> Outputs:
        if batch.whole_call:
            return arrays
        batched = {name for name, array in arrays.items() if array.shape[:1] == (fed,)}
        return {
            name: array[row : row + 1] if name in batched else array
            for name, array in arrays.items()
            if row == 0 or name in batched
        }

    for row, name in enumerate(batch.names):
        yield Sample(
            position=next(positions),
            name=name,
            feeds=share(batch.feeds, row),
            label=None if batch.labels is None else np.asarray(batch.labels[row]),
            token_mask=mask if mask is None or batch.whole_call else mask[row : row + 1],
            reference=share(reference, row),
            quantized=share(quantized, row),
            detail=batch.details[row] if batch.details else None,
        )


def _as_array(value: Any) -> Array:
    """ONNX Runtime returns a sequence as a list, of arrays or (from ZipMap) of dictionaries."""
    if not isinstance(value, list):
        return np.asarray(np.empty(0) if value is None else value)
    if value and isinstance(value[0], dict):
        return np.array([list(row.values()) for row in value])
    return np.concatenate([np.ravel(part) for part in value]) if value else np.empty(0)
