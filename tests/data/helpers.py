"""Small models' signatures, and data read back whole."""

import numpy as np

from qtool.data.options import DataOptions
from qtool.data.sources import open_dataset
from qtool.signature import TensorSpec


def spec(name, *shape, dtype="float32"):
    return TensorSpec(name, np.dtype(dtype), shape)


def scores(width):
    return [spec("logits", "n", width)]


def opened(source, inputs, outputs=(), **options):
    return open_dataset(source, inputs, DataOptions(**options), outputs=outputs)


def column(dataset, name, size=3):
    return np.concatenate([batch.feeds[name][: batch.count] for batch in dataset.batches(size)])


def labels(dataset, size=3):
    return [label.tolist() for batch in dataset.batches(size) for label in batch.labels]


def names(dataset, size=3):
    return [name for batch in dataset.batches(size) for name in batch.names]


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path
