"""The one door to data: tell its kind, and open it for a model's inputs."""

import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qtool.data import masks
from qtool.data.array_folder import open_array_folder
from qtool.data.arrays import ArrayReader
from qtool.data.calls import TEST_DATA_INPUT, CallReader
from qtool.data.classes import class_files
from qtool.data.conform import listing
from qtool.data.dataset import Conventions, Dataset, Padding
from qtool.data.folders import files_under, suffix_of
from qtool.data.loader import ItemReader, LoaderItems
from qtool.data.npy import stored_arrays
from qtool.data.options import DataOptions
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader, StreamedDataset
from qtool.data.table import TABLE_SUFFIXES
from qtool.data.tabular import TabularReader
from qtool.data.text import TextReader
from qtool.errors import QtoolError
from qtool.files import StrPath
from qtool.notices import warn
from qtool.signature import Array, TensorSpec

DataSource = StrPath | Mapping[str, ArrayLike] | Array | Iterable[Any] | Dataset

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
    known: Conventions | None = None,
    preprocessor: Path | None = None,
    run_model: masks.RunModel | None = None,
) -> Dataset:
    """`outputs` tell how many classes there are, and an embedder from a classifier of pairs.

    A job that needs no labels passes `with_labels=False`, and no fault in them stops it.
    `run_model` lets a mask be checked; without it, only the name `attention_mask` is trusted.
    """
    options = options or DataOptions()
    if isinstance(source, Dataset):
        return _sampled(source, options)
    if not inputs:
        raise QtoolError("The model has no inputs, so it takes no data.")
    with_labels = with_labels and not options.no_labels
    known = known or Conventions()
    request = ReadRequest(tuple(inputs), tuple(outputs), options, with_labels, known, preprocessor)
    if isinstance(source, str | os.PathLike):
        reader = _open_path(Path(source), request)
    else:
        reader = _open_memory(source, request)
    if not reader.count:
        raise QtoolError(f"{reader.where} holds no samples. Give at least one.")
    reader.files = tuple(dict.fromkeys((*reader.files, *_named_by(options))))
    padding = _padding(reader, request, run_model)
    reader.conventions = replace(reader.conventions, padding=padding)
    return _sampled(StreamedDataset(reader, inputs), options)


def _named_by(options: DataOptions) -> list[Path]:
    """These are the user's inputs even to a job that has no use for them."""
    named = [Path(path) for path in (options.labels, options.preprocessor) if path]
    return [*filter(Path.is_file, named), *class_files(options)]


def _padding(reader: Reader, request: ReadRequest, run: masks.RunModel | None) -> Padding | None:
    """Found before any subset is taken, so that every shard and every worker has the same."""
    given, known, padding = request.options.padding, request.known.padding, None
    if given is not None:
        padding = masks.given_padding(given, request.inputs)
    elif known and known.value is not None and any(x.name == known.input for x in request.inputs):
        padding, where = known, f"{known.input!r} is {known.value}"
        reader.inferred += (f"Padding is where {where}, as in the calibration.",)
    elif masks.may_have_mask(request.inputs):
        (first,) = StreamedDataset(reader, request.inputs, [0]).batches(1)
        padding, how = masks.find_padding(first.feeds, request.inputs, run)
        reader.inferred += how
        if run and padding and padding.value is None and not reader.made_masks:
            masks.warn_of_unknown_sense(padding.input)
    for name in reader.made_masks:
        if padding not in (Padding(name, 0), Padding(name, 1)) and not masks.is_conventional(name):
            raise QtoolError(
                f"Cannot tell whether the model wants 0 or 1 in {name!r} at padding. "
                f"Say which with --padding {name}=0 or --padding {name}=1, or use --loader."
            )
    return padding


def _open_memory(source: Any, request: ReadRequest) -> Reader:
    where = "The data"
    if not isinstance(source, Mapping) and not hasattr(source, "__array__"):
        items = list(source) if isinstance(source, Iterator) else source
        return ItemReader(items, request, where)
    if request.options.feeds:
        return ItemReader([source], request, where)
    arrays = source if isinstance(source, Mapping) else {"arr_0": source}
    return ArrayReader({name: np.asarray(value) for name, value in arrays.items()}, request, where)


def _open_path(path: Path, request: ReadRequest) -> Reader:
    options = request.options
    if options.loader:
        items = LoaderItems(options.loader, path)
        reader = ItemReader(items, request, f"--loader {options.loader}")
        reader.files = (path, *items.source_files())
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


def _open_text(path: Path, request: ReadRequest) -> Reader:
    _check_image_options(path, request)
    if request.options.tokenizer:
        return TextReader(path, Path(request.options.tokenizer), request)
    if any(spec.name == "input_ids" for spec in request.inputs):
        raise QtoolError(f"The text in {path} needs --tokenizer, with the model's tokenizer.json.")
    return TabularReader(path, request)


def _open_folder(folder: Path, request: ReadRequest) -> Reader:
    names = files_under(folder)
    test_sets: dict[str, list[Path]] = defaultdict(list)
    for name in names:
        if found := TEST_DATA_INPUT.fullmatch(name):
            test_sets[found[1] or folder.name].append(folder / name)
    if test_sets:
        return CallReader(test_sets, request, str(folder))
    from qtool.data.images.decode import IMAGE_SUFFIXES

    arrays = [name for name in names if suffix_of(name) in _ARRAY_SUFFIXES]
    images = [name for name in names if suffix_of(name) in IMAGE_SUFFIXES]
    if arrays and images:
        fewer = listing(min(arrays, images, key=len), 3)
        warn(f"{folder} has both images and arrays. The fewer are left out: {fewer}.")
    if len(arrays) <= len(images):
        return _open_images(folder, names, request, folder)
    if request.options.feeds:
        return CallReader({name: [folder / name] for name in arrays}, request, str(folder))
    _check_image_options(folder, request)
    return open_array_folder(folder, arrays, request)


def _open_images(folder: Path, names: Sequence[str], request: ReadRequest, given: Path) -> Reader:
    # Pillow and pydantic take a while to import, and arrays need neither.
    from qtool.data.images.decode import IMAGE_SUFFIXES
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
        warn(f"Left out, since qtool cannot decode them: {listing(unread, 3)}.")
    return ImageReader(folder, images, others, request)


def _check_image_options(path: Path, request: ReadRequest) -> None:
    """For data that is not images. One command may read images too, so most are only warned of."""
    options = request.options
    if any((options.preset, options.preprocessor, options.resize, options.crop, options.mean)):
        warn(f"{path} is not an image folder, so no preprocessing is applied to it.")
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
