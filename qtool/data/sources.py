"""The one door to data: tell its kind, and open it for a model's inputs."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from qtool.data import masks
from qtool.data.array_folder import open_array_folder
from qtool.data.arrays import ArrayReader
from qtool.data.calls import TEST_DATA_INPUT, CallReader
from qtool.data.classes import class_files, known_classes
from qtool.data.conform import listing
from qtool.data.dataset import Conventions, Dataset, Padding
from qtool.data.folders import files_under, suffix_of
from qtool.data.loader import ItemReader, LoaderItems
from qtool.data.media import sources as media
from qtool.data.npy import stored_arrays
from qtool.data.options import DataOptions
from qtool.data.request import Probes, ReadRequest, RunModel
from qtool.data.stated import Stated
from qtool.data.stream import Reader, StreamedDataset
from qtool.data.subsets import sampled
from qtool.data.tables.parquet import PARQUET_SUFFIXES
from qtool.data.tables.reader import TabularReader, open_table
from qtool.data.tables.table import TABLE_SUFFIXES
from qtool.data.texts.sources import open_texts
from qtool.data.texts.tokenizer import stated_tokenizer
from qtool.errors import QtoolError
from qtool.files import StrPath
from qtool.notices import warn
from qtool.signature import Array, TensorSpec

DataSource = StrPath | Mapping[str, ArrayLike] | Array | Iterable[Any] | Dataset

_ARRAY_SUFFIXES = (".npy", ".npz")
_TEXT_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".text", ".raw")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|calib)(?![a-z])")


def open_dataset(
    source: DataSource,
    inputs: Sequence[TensorSpec],
    options: DataOptions | None = None,
    *,
    outputs: Sequence[TensorSpec] = (),
    with_labels: bool = True,
    split: Literal["train", "val"] = "val",
    known: Conventions | None = None,
    stated: Stated | None = None,
    probes: Probes | None = None,
) -> Dataset:
    """`outputs` tell how many classes there are, and an embedder from a classifier of pairs.

    A job that needs no labels passes `with_labels=False`, and no fault in them stops it.
    `split` chooses among the images of a data.yaml.
    `probes` let a mask be checked; without them, only the name `attention_mask` is trusted.
    """
    options, probes = options or DataOptions(), probes or Probes()
    if isinstance(source, Dataset):
        return sampled(source, options.samples, options.seed)
    if not inputs:
        raise QtoolError("The model has no inputs, so it takes no data.")
    request = ReadRequest(
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        options=options,
        with_labels=with_labels and not options.no_labels,
        known=known or Conventions(),
        stated=stated or Stated(),
    )
    if isinstance(source, str | os.PathLike) and has_splits(source) and not options.loader:
        reader = media.open_split(Path(source), split, request)
    elif isinstance(source, str | os.PathLike):
        reader = _open_path(Path(source), request, probes)
    else:
        reader = _open_memory(source, request)
    if not reader.count:
        raise QtoolError(f"{reader.where} holds no samples. Give at least one.")
    reader.settings += _named_by(request)
    with suppress(QtoolError):  # here the names only make the report easier to read
        if classes := known_classes(request):
            reader.hints = replace(reader.hints, model_classes=classes.names)
    padding = _padding(reader, request, probes.run)
    reader.conventions = replace(reader.conventions, padding=padding)
    count = options.samples or reader.usual_samples
    if count and count < reader.count and not options.samples:
        reader.inferred += (
            f"{count} of its {reader.count:,} samples are used. "
            "--samples and --eval-samples take more.",
        )
    return sampled(StreamedDataset(reader, inputs), count, options.seed)


def has_splits(source: DataSource | None) -> bool:
    """Whether it is Ultralytics' data.yaml, which names images to train on and others to score."""
    return isinstance(source, str | os.PathLike) and suffix_of(os.fspath(source)) in (
        ".yaml",
        ".yml",
    )


def is_text(source: DataSource | None) -> bool:
    """Whether it may hold text, going by the names of its files."""
    if not isinstance(source, str | os.PathLike):
        return False
    if os.path.isdir(source):
        return any(suffix_of(name) in PARQUET_SUFFIXES for name in files_under(Path(source)))
    return suffix_of(os.fspath(source)) in _TEXT_SUFFIXES


def _named_by(request: ReadRequest) -> tuple[Path, ...]:
    """These are the user's inputs even to a job that has no use for them."""
    options = request.options
    named = [path for path in (options.labels, options.preprocessor) if path and path.is_file()]
    return (*named, *class_files(options), *request.side_files.files)


def _padding(reader: Reader, request: ReadRequest, run: RunModel | None) -> Padding | None:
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


def _open_path(path: Path, request: ReadRequest, probes: Probes) -> Reader:
    options = request.options
    if options.loader:
        items = LoaderItems(options.loader, path)
        reader = ItemReader(items, request, f"--loader {options.loader}")
        reader.files = (path, *items.source_files())
        return reader
    if not path.exists():
        raise QtoolError(f"The data {path} does not exist. Check the path.")
    if path.is_dir():
        return _open_folder(path, request, probes)
    suffix = path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        return _open_rows(path, (), request, probes)
    if suffix not in _ARRAY_SUFFIXES:
        return media.open_files(path.parent, [path.name], request, path)
    if options.feeds:
        return CallReader({path.name: [path]}, request, str(path))
    _check_media_options(path, request)
    return ArrayReader(stored_arrays(path), request, str(path))


def _open_rows(path: Path, parts: Sequence[Path], request: ReadRequest, probes: Probes) -> Reader:
    """Rows of text, of numbers, or of images or clips. `parts` are a folder's Parquet files."""
    takes_ids = any(spec.name == "input_ids" for spec in request.inputs)
    if not takes_ids and (reader := media.open_column(path, parts, request)):
        return reader
    _check_media_options(path, request)
    stated = stated_tokenizer(request.stated.side_files) if takes_ids else None
    if tokenizer := request.options.tokenizer or stated:
        return open_texts(path, parts, tokenizer, request, probes.run)
    if takes_ids:
        raise QtoolError(
            f"The text in {path} needs --tokenizer, with the model's tokenizer.json. "
            "Or give the model's folder in place of its file."
        )
    return TabularReader(open_table(path, request, parts), request, probes.imputes)


def _open_folder(folder: Path, request: ReadRequest, probes: Probes) -> Reader:
    names = files_under(folder)
    test_sets: dict[str, list[Path]] = defaultdict(list)
    for name in names:
        if found := TEST_DATA_INPUT.fullmatch(name):
            test_sets[found[1] or folder.name].append(folder / name)
    if test_sets:
        return CallReader(test_sets, request, str(folder))
    arrays = [name for name in names if suffix_of(name) in _ARRAY_SUFFIXES]
    files = media.samples_among(names, request)
    parquet = [name for name in names if suffix_of(name) in PARQUET_SUFFIXES]
    if parquet and not (arrays or files):
        _check_one_split(folder, parquet)
        return _open_rows(folder, [folder / name for name in parquet], request, probes)
    if arrays and files:
        fewer = listing(min(arrays, files, key=len), 3)
        warn(f"{folder} has both arrays and other samples. The fewer are left out: {fewer}.")
    if len(arrays) <= len(files):
        return media.open_files(folder, names, request, folder)
    if request.options.feeds:
        return CallReader({name: [folder / name] for name in arrays}, request, str(folder))
    _check_media_options(folder, request)
    return open_array_folder(folder, arrays, request)


def _check_one_split(folder: Path, names: Sequence[str]) -> None:
    splits = {found[1]: name for name in names if (found := _SPLIT_NAME.search(name.lower()))}
    if len(splits) > 1:
        raise QtoolError(
            f"{folder} holds several splits: {listing(splits.values(), 4)}. "
            "Give one file, or a folder with the files of one split."
        )


def _check_media_options(path: Path, request: ReadRequest) -> None:
    """For data that is neither images nor audio. One command may read those too."""
    options = request.options
    if any((options.preset, options.preprocessor, options.resize, options.crop, options.mean)):
        warn(f"{path} holds neither images nor audio, so no preprocessing is applied to it.")
    if options.labels and request.with_labels:
        raise QtoolError(
            f"--labels is for folders of images or audio. Put the labels of {path} in it, "
            "as an array called labels or a column called label."
        )
