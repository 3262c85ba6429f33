"""Telling images from audio, and opening either.

Pillow and pydantic take a while to import and arrays need neither, so readers are imported late.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from qtool.data.audio.decode import AUDIO_SUFFIXES
from qtool.data.conform import listing
from qtool.data.folders import suffix_of
from qtool.data.media.items import FileItems, Items, TableItems
from qtool.data.media.labelling import Labeller
from qtool.data.request import ReadRequest
from qtool.data.stream import Reader
from qtool.data.tables.cells import Cell
from qtool.data.tables.numbers import is_number
from qtool.data.tables.table import DataTable
from qtool.errors import QtoolError
from qtool.notices import warn

_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".m4a", ".aac", ".wma")
_AUDIO_STARTS = (b"fLaC", b"OggS", b"ID3", b"FORM", b"RF64", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2")


def samples_among(names: Sequence[str], request: ReadRequest) -> list[str]:
    """The images or the clips. Where there are both, the model's input decides."""
    from qtool.data.images.decode import IMAGE_SUFFIXES

    images, clips = (_with(names, suffixes) for suffixes in (IMAGE_SUFFIXES, AUDIO_SUFFIXES))
    takes_images = len(request.inputs[0].shape or ()) == 4
    return (images or clips) if takes_images else (clips or images)


def open_files(folder: Path, names: Sequence[str], request: ReadRequest, given: Path) -> Reader:
    samples = samples_among(names, request)
    others = sorted(set(names).difference(samples))
    if not samples:
        raise QtoolError(
            f"{given} holds no samples that qtool reads ({listing(others, 3)}). Give an .npz, "
            ".npy, .csv, .tsv, .jsonl, .parquet or .txt file, a data.yaml, or a folder of images, "
            "audio, NumPy files or test_data_set_* folders. Read anything else with --loader."
        )
    if unread := _with(others, _UNREAD_SUFFIXES):
        warn(f"Left out, since qtool cannot decode them: {listing(unread, 3)}.")
    return _reader(FileItems(folder, samples), others, request, is_audio=_is_audio(samples[0]))


def open_split(path: Path, split: Literal["train", "val"], request: ReadRequest) -> Reader:
    from qtool.data.images.data_yaml import read_split
    from qtool.data.images.reader import ImageReader

    found = read_split(path, split, request.options.encoding)
    return ImageReader(found.items, (), request, found)


def open_column(path: Path, parts: Sequence[Path], request: ReadRequest) -> Reader | None:
    """None unless the table holds images or clips, or names their files, and the model fits."""
    kinds = {spec.dtype and spec.dtype.kind for spec in request.inputs}
    shape = request.inputs[0].shape
    is_row = shape is not None and len(shape) < 3 and all(isinstance(n, int) for n in shape[1:])
    is_told = request.options.sample_rate or request.options.preprocessor
    if "O" in kinds or kinds.isdisjoint("fu"):
        return None
    if is_row and not (is_told or request.stated.side_files.folders):
        return None
    labeller = Labeller(request, (), transcribes=True)
    names = [*labeller.column_names, *(request.options.columns or ())]
    try:
        table = DataTable(
            path, request.options, names, lambda x: _is_sample(x) or is_number(x), parts=parts
        )
    except QtoolError:
        return None  # the reader of numbers knows more names, and says what is wrong
    first = table.first_rows(1)[0].cells
    given = [table.column(name, "--columns") for name in request.options.columns or ()]
    found = [column for column in given or range(table.width) if _is_sample(first[column])]
    found = [column for column in found if column in table.nested] or found
    if len(found) > 1:
        raise QtoolError(f"{path} has samples in {table.named(found)}. Choose one with --columns.")
    if not found:
        return None
    return _reader(TableItems(table, found[0]), (), request, is_audio=_is_audio(first[found[0]]))


def _reader(items: Items, others: Sequence[str], request: ReadRequest, *, is_audio: bool) -> Reader:
    from qtool.data.audio.reader import AudioReader
    from qtool.data.images.reader import ImageReader

    return (AudioReader if is_audio else ImageReader)(items, others, request)


def _with(names: Sequence[str], suffixes: Collection[str]) -> list[str]:
    return [name for name in names if suffix_of(name) in suffixes]


def _is_sample(cell: Cell) -> bool:
    from qtool.data.images.decode import IMAGE_SUFFIXES

    if isinstance(cell, dict):
        return bool(cell.keys() & {"bytes", "path", "array"})
    if isinstance(cell, str):
        return suffix_of(cell) in IMAGE_SUFFIXES | AUDIO_SUFFIXES
    return isinstance(cell, bytes)


def _is_audio(cell: Cell) -> bool:
    if isinstance(cell, dict):
        return "sampling_rate" in cell or _is_audio(cell.get("bytes") or cell.get("path"))
    if isinstance(cell, bytes):
        return cell.startswith(_AUDIO_STARTS) or cell[8:12] == b"WAVE"
    return isinstance(cell, str) and suffix_of(cell) in AUDIO_SUFFIXES
