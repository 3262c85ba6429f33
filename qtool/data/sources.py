"""The one door to data: tell its kind, and open it for a model's inputs."""

import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from qtool.data.arrays import ArrayReader
from qtool.data.dataset import Dataset
from qtool.data.npy import stored_arrays
from qtool.data.options import DataOptions
from qtool.data.stream import Reader, StreamedDataset
from qtool.errors import QtoolError
from qtool.files import StrPath
from qtool.signature import Array, TensorSpec

DataSource = StrPath | Mapping[str, ArrayLike] | Array | Dataset


def open_dataset(
    source: DataSource,
    inputs: Sequence[TensorSpec],
    options: DataOptions | None = None,
    *,
    outputs: Sequence[TensorSpec] = (),
    with_labels: bool = True,
) -> Dataset:
    """`outputs` tell an embedding model from a classifier of sentence pairs.

    A job that needs no labels passes `with_labels=False`, and no fault in them stops it.
    """
    options = options or DataOptions()
    if isinstance(source, Dataset):
        return _sampled(source, options)
    if not inputs:
        raise QtoolError("The model has no inputs, so it takes no data.")
    reader = _reader(source, inputs, with_labels)
    if not reader.count:
        raise QtoolError(f"{reader.where} holds no samples. Give at least one.")
    return _sampled(StreamedDataset(reader, inputs), options)


def _reader(source: DataSource, inputs: Sequence[TensorSpec], with_labels: bool) -> Reader:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return ArrayReader(stored_arrays(path), inputs, str(path), with_labels=with_labels)
    if isinstance(source, Mapping):
        arrays = {name: np.asarray(value) for name, value in source.items()}
        return ArrayReader(arrays, inputs, "The data", with_labels=with_labels)
    return ArrayReader(np.asarray(source), inputs, "The data", with_labels=with_labels)


def _sampled(dataset: Dataset, options: DataOptions) -> Dataset:
    if options.samples is None or options.samples >= len(dataset):
        return dataset
    group = dataset.group_size
    population = range(0, len(dataset), group)
    firsts = random.Random(options.seed).sample(population, max(1, options.samples // group))
    return dataset.subset([first + i for first in sorted(firsts) for i in range(group)])
