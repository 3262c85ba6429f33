"""Running a model over a data set and saving its outputs."""

import gc
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from qtool import progress
from qtool.api.data import open_data_for
from qtool.api.inputs import named_files
from qtool.data.dataset import Batch, Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource
from qtool.engine.session import Session
from qtool.errors import QtoolError, some_of
from qtool.evaluation.options import EngineOptions
from qtool.files import (
    FILE_BROWSERS_OWN,
    atomic_folder,
    atomic_path,
    check_folder_can_move,
    check_not_read,
    check_output,
    scratch_folder,
)
from qtool.graph.load import load_model
from qtool.options import gather
from qtool.signature import Array, TensorSpec

_BATCH_SIZE = 8
_FOLDER_HINT = "Give -o a folder, which gets one file for each call."
_MARK = b"Written by `qtool run`"
"""The zip comment of each file in an output folder. A file that is saved again loses it."""

Calls = Iterator[tuple[Batch, dict[str, Array]]]


class _NoSampleAxis(QtoolError):
    """An output can be saved only from calls with one sample."""


@dataclass(frozen=True)
class Saved:
    samples: int
    outputs: tuple[TensorSpec, ...]
    """The arrays of the .npz file, or of the last file in the folder."""
    session: Session


def run_on_data(model: Path, data: DataSource, output: Path, **keywords: Any) -> Saved:
    """An `.npz` gets samples on axis 0; any other `output` is a folder."""
    options, data_options = gather(keywords, EngineOptions, DataOptions)
    dataset = open_data_for(load_model(model), data, data_options, options, with_labels=False)
    gc.collect()  # frees that copy of the weights before the engine makes its own
    session = Session.using(options, model, options.backend)
    inputs = [*session.files, *dataset.files, *named_files(data_options, options)]
    is_archive = output.suffix.lower() == ".npz"
    if is_archive:
        check_output(output, inputs)
    else:
        _check_folder(output, inputs)
    # With dynamic ranges, a sample's result would depend on the others in its batch.
    size = options.batch_size or (_BATCH_SIZE if is_archive and not session.is_dynamic else 1)
    save = _save_archive if is_archive else _save_files

    def run(size: int) -> Saved:
        with progress.task("Running", len(dataset)) as advance:
            return Saved(
                len(dataset), save(_calls(session, dataset, size, advance), output), session
            )

    try:
        return run(size)
    except _NoSampleAxis:
        if options.batch_size or size == 1:
            raise
    return run(1)


def _calls(session: Session, dataset: Dataset, size: int, advance: progress.Advance) -> Calls:
    for batch in dataset.batches(size):
        yield batch, {name: _storable(name, x) for name, x in session.run(batch.feeds).items()}
        advance(batch.count)


def _storable(name: str, value: Any) -> Array:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        # ZipMap gives each sample a map from class to score, in the order of the sorted classes.
        return np.array([list(row.values()) for row in value], np.float32)
    if not isinstance(value, np.ndarray):
        raise QtoolError(
            f"The output {name!r} is a sequence, which an .npz cannot hold. "
            "Export the model with tensor outputs, or call qtool.Session from Python."
        )
    return value.astype(str) if value.dtype == object else value


def _check_folder(folder: Path, inputs: Sequence[Path]) -> None:
    real = Path(os.path.realpath(folder))
    if not real.is_dir() and (os.path.lexists(real) or folder.suffix.lower() in (".npy", ".onnx")):
        raise QtoolError(f"Cannot write outputs to {folder}. Name an .npz file or a folder.")
    if real.is_dir():
        if any(p.suffix == ".npz" and real.samefile(p.parent) for p in inputs):
            raise QtoolError(f"The output folder {folder} holds the data. Choose another.")
        check_folder_can_move(folder)
        check_not_read(_earlier_outputs(real), inputs)
    with scratch_folder(real):
        pass


def _earlier_outputs(folder: Path) -> list[Path]:
    """Everything in the folder. Refuses one that holds anything else."""
    found = sorted(folder.iterdir()) if folder.exists() else []
    if others := [p.name for p in found if not _is_ours(p) and p.name not in FILE_BROWSERS_OWN]:
        raise QtoolError(
            f"The output folder {folder} holds {some_of(others)}, which this version of "
            "`qtool run` did not write. Name a new or empty folder."
        )
    return found


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size < len(_MARK):
        return False
    with path.open("rb") as file:
        file.seek(-len(_MARK), os.SEEK_END)  # a zip file ends with its comment
        return path.suffix == ".npz" and file.read() == _MARK


def _save_files(calls: Calls, folder: Path) -> tuple[TensorSpec, ...]:
    taken: set[str] = set()
    outputs: dict[str, Array] = {}
    with atomic_folder(Path(os.path.realpath(folder)), _earlier_outputs) as new:
        for index, (batch, outputs) in enumerate(calls):
            stem = re.sub(r"[^\w.-]+", "_", Path(batch.names[0]).stem).strip("._")[:100]
            while not stem or stem.lower() in taken:
                stem += f"_{index}"
            taken.add(stem.lower())
            _save_call(batch, outputs, new / f"{stem}.npz")
    return tuple(TensorSpec(name, array.dtype, array.shape) for name, array in outputs.items())


def _save_call(batch: Batch, outputs: dict[str, Array], path: Path) -> None:
    with zipfile.ZipFile(path, "x") as archive:
        archive.comment = _MARK
        for name, array in outputs.items():
            real = array[: batch.count] if _has_sample_axis(batch, array) else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, real, allow_pickle=False)


def _save_archive(calls: Calls, output: Path) -> tuple[TensorSpec, ...]:
    with atomic_path(output) as path, ExitStack() as stack:
        spools: dict[str, _Spool] = {}
        for batch, outputs in calls:
            for name, array in outputs.items():
                if name not in spools:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                    spools[name] = _Spool(name, file)
                spools[name].append(batch, array)
        with zipfile.ZipFile(path, "w") as archive:
            return tuple(spool.write_to(archive) for spool in spools.values())


def _has_sample_axis(batch: Batch, array: Array) -> bool:
    return not batch.whole_call and array.shape[:1] == (batch.rows_fed,)


class _Spool:
    """One output's batches, kept on disk until their joint shape is known."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        self._pieces = self._rows = 0
        self._shape: tuple[int, ...] = ()
        self._dtype = np.dtype(bool)

    def append(self, batch: Batch, array: Array) -> None:
        if not _has_sample_axis(batch, array):
            if not batch.whole_call and batch.rows_fed > 1:
                raise _NoSampleAxis(
                    f"The output {self._name!r} has the shape {list(array.shape)} for "
                    f"{batch.rows_fed} samples, so axis 0 does not count them. "
                    f"Pass --batch-size 1. Or: {_FOLDER_HINT}"
                )
            array = array[np.newaxis]
        shape, mask = array.shape[1:], batch.token_mask
        if self._pieces and shape != self._shape:
            if mask is None or shape[:1] != mask.shape[1:] or shape[1:] != self._shape[1:]:
                raise QtoolError(
                    f"The output {self._name!r} is {list(self._shape)} for some samples and "
                    f"{list(shape)} for {batch.names[0]}, so no one array holds it. {_FOLDER_HINT}"
                )
            shape = max(shape, self._shape)  # shorter texts are padded with zeros
        np.lib.format.write_array(self._file, array[: batch.count], allow_pickle=False)
        self._dtype = np.promote_types(self._dtype, array.dtype) if self._pieces else array.dtype
        self._shape, self._pieces, self._rows = shape, self._pieces + 1, self._rows + batch.count

    def write_to(self, archive: zipfile.ZipFile) -> TensorSpec:
        shape, descr = (self._rows, *self._shape), np.lib.format.dtype_to_descr(self._dtype)
        self._file.seek(0)
        with archive.open(f"{self._name}.npy", "w", force_zip64=True) as member:
            header = {"descr": descr, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            for _ in range(self._pieces):
                piece = np.lib.format.read_array(self._file, allow_pickle=False)
                whole = np.zeros((len(piece), *self._shape), self._dtype)
                whole[tuple(map(slice, piece.shape))] = piece
                member.write(whole.tobytes())
        return TensorSpec(self._name, self._dtype, shape)
