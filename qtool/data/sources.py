"""The one door to data: tell its kind, and open it for a model's inputs."""

import logging
import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qtool.data.array_folder import open_array_folder
from qtool.data.arrays import ArrayReader
from qtool.data.calls import TEST_DATA_INPUT, CallReader
from qtool.data.conform import listing
from qtool.data.dataset import Dataset
from qtool.data.folders import files_under, suffix_of
from qtool.data.loader import ItemReader, LoaderItems
from qtool.data.npy import stored_arrays
from qtool.data.options import DataOptions
from qtool.data.request import Request
from qtool.data.stream import Reader, StreamedDataset
from qtool.data.table import TABLE_SUFFIXES
from qtool.data.tabular import TabularReader
from qtool.data.text import TextReader
from qtool.errors import QtoolError
from qtool.files import StrPath
from qtool.signature import Array, TensorSpec

DataSource = StrPath | Mapping[str, ArrayLike] | Array | Iterable[Any] | Dataset

_log = logging.getLogger("qtool")
_ARRAY_SUFFIXES = (".npy", ".npz")
_TEXT_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".text", ".raw")
_UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm")


def open_dataset(
    source: DataSource,
    inputs: Sequence[TensorSpec],
    options: DataOptions | None = None,
    *,
    outputs: Sequence[TensorSpec] = (),
    with_labels: bool = True,
) -> Dataset:
    """`outputs` tell how many classes there are, and an embedder from a classifier of pairs.

    A job that needs no labels passes `with_labels=False`, and no fault in them stops it.
    """
    options = options or DataOptions()
    if isinstance(source, Dataset):
        return _sampled(source, options)
    if not inputs:
        raise QtoolError("The model has no inputs, so it takes no data.")
    request = Request(tuple(inputs), tuple(outputs), options, with_labels and not options.no_labels)
    if isinstance(source, str | os.PathLike):
        reader = _open_path(Path(source), request)
    else:
        reader = _open_memory(source, request)
    if not reader.count:
        raise QtoolError(f"{reader.where} holds no samples. Give at least one.")
    return _sampled(StreamedDataset(reader, inputs), options)


def _open_memory(source: Any, request: Request) -> Reader:
    where = "The data"
    if not isinstance(source, Mapping) and not hasattr(source, "__array__"):
        items = list(source) if isinstance(source, Iterator) else source
        return ItemReader(items, request, where)
    if request.options.feeds:
        return ItemReader([source], request, where)
    arrays = source if isinstance(source, Mapping) else {"arr_0": source}
    return ArrayReader({name: np.asarray(value) for name, value in arrays.items()}, request, where)


def _open_path(path: Path, request: Request) -> Reader:
    options = request.options
    if options.loader:
        items = LoaderItems(options.loader, path)
        reader = ItemReader(items, request, f"--loader {options.loader}")
        reader.files = (path,)
        return reader
    if not path.exists():
        raise QtoolError(f"The data {path} does not exist. Check the path.")
    if path.is_dir():
        return _open_folder(path, request)
    suffix = path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        return _open_text(path, request)
    if suffix not in _ARRAY_SUFFIXES:
        return _open_images(path.parent, [path.name], request, path)
    if options.feeds:
        return CallReader({path.name: [path]}, request, str(path))
    _check_image_options(path, request)
    return ArrayReader(stored_arrays(path), request, str(path))


def _open_text(path: Path, request: Request) -> Reader:
    _check_image_options(path, request)
    if request.options.tokenizer:
        return TextReader(path, Path(request.options.tokenizer), request)
    if any(spec.name == "input_ids" for spec in request.inputs):
        raise QtoolError(f"The text in {path} needs --tokenizer, with the model's tokenizer.json.")
    return TabularReader(path, request)


def _open_folder(folder: Path, request: Request) -> Reader:
    names = files_under(folder)
    test_sets: dict[str, list[Path]] = defaultdict(list)
    for name in names:
        if found := TEST_DATA_INPUT.fullmatch(name):
            test_sets[found[1] or folder.name].append(folder / name)
    if test_sets:
        return CallReader(test_sets, request, str(folder))
    from qtool.data.images.prepare import IMAGE_SUFFIXES

    arrays = [name for name in names if suffix_of(name) in _ARRAY_SUFFIXES]
    if len(arrays) <= sum(suffix_of(name) in IMAGE_SUFFIXES for name in names):
        return _open_images(folder, names, request, folder)
    if request.options.feeds:
        return CallReader({name: [folder / name] for name in arrays}, request, str(folder))
    _check_image_options(folder, request)
    return open_array_folder(folder, arrays, request)


def _open_images(folder: Path, names: Sequence[str], request: Request, given: Path) -> Reader:
    # Pillow and pydantic take a while to import, and arrays need neither.
    from qtool.data.images.prepare import IMAGE_SUFFIXES
    from qtool.data.images.reader import ImageReader

    images = [name for name in names if suffix_of(name) in IMAGE_SUFFIXES]
    others = [name for name in names if suffix_of(name) not in IMAGE_SUFFIXES]
    if not images:
        raise QtoolError(
            f"{given} holds no samples that qtool reads ({listing(others, 3)}). Give an .npz, "
            ".npy, .csv, .tsv, .jsonl or .txt file, or a folder of images, NumPy files or "
            "test_data_set_* folders. Read anything else with --loader."
        )
    if unread := [name for name in others if suffix_of(name) in _UNREAD_IMAGE_SUFFIXES]:
        _log.warning("Left out, since qtool cannot decode them: %s.", listing(unread, 3))
    return ImageReader(folder, images, others, request)


def _check_image_options(path: Path, request: Request) -> None:
    """For data that is not images. One command may read images too, so most are only warned of."""
    options = request.options
    if any((options.preset, options.preprocessor, options.resize, options.crop, options.mean)):
        _log.warning("%s is not an image folder, so no preprocessing is applied to it.", path)
    if options.labels and request.with_labels:
        raise QtoolError(
            f"--labels is for image folders. Put the labels of {path} in it, "
            "as an array called labels or a column called label."
        )


def _sampled(dataset: Dataset, options: DataOptions) -> Dataset:
    if options.samples is None or options.samples >= len(dataset):
        return dataset
    group = dataset.group_size
    population = range(0, len(dataset) - group + 1, group)
    firsts = random.Random(options.seed).sample(population, max(1, options.samples // group))
    return dataset.subset([first + i for first in sorted(firsts) for i in range(group)])
