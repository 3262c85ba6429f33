"""Weights in files beside a model: kept inside its folder, and in memory only while in use."""

import mmap
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.signature import Array


class MappedTensor(ir.ExternalTensor):
    """Each array maps its own bytes and unmaps them when dropped; onnx-ir's stay for good."""

    _least_mapped: float = 1 << 20  # a mapping holds a file descriptor, so small ones are copied

    def numpy(self) -> Array:
        content, shape = self._content(), self.shape.numpy()
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(content, self.dtype, shape=self.shape).numpy()
        return content.view(self.dtype.numpy()).reshape(shape)

    def __array__(self, dtype: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return self._content().tobytes()

    def _content(self) -> Array:
        offset, size = self.offset or 0, self.nbytes
        with open(self.path, "rb") as file:
            if os.fstat(file.fileno()).st_size < offset + size:
                raise QtoolError(f"{self.path} changed while it was read. Run again.")
            if size < self._least_mapped:
                file.seek(offset)
                return np.frombuffer(file.read(size), np.uint8)
            lead = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                file.fileno(), lead + size, access=mmap.ACCESS_READ, offset=offset - lead
            )
        content = np.frombuffer(pages, np.uint8, size, lead)
        return content.copy() if lead % max(self.dtype.itemsize, 1) else content


class _CopiedTensor(MappedTensor):
    _least_mapped = np.inf


def mapped(tensor: ir.ExternalTensor, model: Path) -> MappedTensor:
    """Refuses a tensor that lies outside the model's folder, or outside its file."""
    location, folder = os.fspath(tensor.location), model.absolute().parent
    file, offset = folder / location, tensor.offset or 0
    try:
        if not _is_inside(location, model):
            raise QtoolError(
                f"{model} keeps weights in {location!r}, outside its own folder, which qtool "
                "refuses. Save the model again with its data file beside it."
            )
        size = file.stat().st_size if file.is_file() else -1
    except (OSError, ValueError, RuntimeError):  # the last is a loop of links
        size = -1
    if not 0 <= offset <= size - tensor.nbytes or tensor.length not in (None, 0, tensor.nbytes):
        raise QtoolError(
            f"{model} keeps weights in {location!r}, which is missing, truncated or another file. "
            "Copy the right one beside the model."
        )
    name, dtype, shape = str(tensor.name), tensor.dtype, tensor.shape
    return MappedTensor(
        location, offset, tensor.nbytes, dtype, shape=shape, name=name, base_dir=folder
    )


def in_model_file(tensor: ir.ExternalTensor, model: Path) -> ir.TensorProtocol:
    """For an outline. Each use copies it, since the file may be replaced once it is loaded."""
    name, dtype, shape = str(tensor.name), tensor.dtype, ir.Shape(tensor.shape.numpy())
    if tensor.length != tensor.nbytes or not 0 <= (tensor.offset or 0) < model.stat().st_size:
        raise QtoolError(
            f"qtool cannot read {model} (the data of the tensor {name!r} do not fit "
            f"{dtype}{list(shape)}). Export the model again."
        )
    place = model.name, tensor.offset, tensor.length
    folder = model.absolute().parent
    return by_value(_CopiedTensor(*place, dtype, shape=shape, name=name, base_dir=folder))


def by_value(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same tensor, in a form that is written into a model and not as a path."""
    return ir.LazyTensor(
        lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name
    )


def _is_inside(location: str, model: Path) -> bool:
    # ONNX Runtime reads a location that starts with "*" as an address in memory.
    written = PureWindowsPath(location)
    if written.anchor or ".." in written.parts or location.startswith("*"):
        return False
    folder, real_model = model.absolute().parent.resolve(), model.resolve()
    real = (folder / location).resolve()
    # Model caches link a folder's files into one store, so the model's real folder counts too.
    if real.is_relative_to(folder) or real.is_relative_to(real_model.parent):
        return True
    # Hugging Face keeps a file in its repository's `blobs`, or in those of the whole cache.
    repositories = (above.parent for above in folder.parents if above.name == "snapshots")
    stores = {home / "blobs" for found in repositories for home in (found, found.parent)}
    return (store := _blob_store(real)) is not None and store in {*stores, _blob_store(real_model)}


def _blob_store(file: Path) -> Path | None:
    """The folder of a file in `blobs/` or in `blobs/<two hex digits>/`."""
    folder = file.parents[1] if re.fullmatch("[0-9a-f]{2}", file.parent.name) else file.parent
    return folder if folder.name == "blobs" else None
