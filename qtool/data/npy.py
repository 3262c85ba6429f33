"""Arrays in .npy and .npz files, read a few rows at a time.

`numpy.load` reads an archive's member whole, and a mapped file's pages count as the process's
memory once touched. Plain reads keep memory flat.
"""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from qtool.data import limits
from qtool.errors import QtoolError, brief
from qtool.signature import Array

_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class StoredArray:
    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    header_bytes: int

    def as_one_row(self) -> "StoredArray":
        return replace(self, shape=(1, *self.shape))

    def whole(self) -> Array:
        with self._open(skipping=False) as stream:
            values = self._read(stream, math.prod(self.shape))
        return values.reshape(self.shape, order="F" if self.fortran_order else "C")

    def rows(self, indices: Sequence[int], size: int) -> Iterator[Array]:
        """The rows at these ascending positions, `size` at a time."""
        chunks = (indices[i : i + size] for i in range(0, len(indices), size))
        if self.fortran_order:
            array = self.whole()
            yield from (array[list(chunk)] for chunk in chunks)
            return
        row_items = math.prod(self.shape[1:])
        with self._open(skipping=len(indices) < self.shape[0]) as stream:
            start = stream.tell()
            for chunk in chunks:
                adjacent = chunk[-1] - chunk[0] + 1 == len(chunk)
                parts = []
                for first, count in (
                    [(chunk[0], len(chunk))] if adjacent else [(i, 1) for i in chunk]
                ):
                    self._skip_to(stream, start + first * row_items * self.dtype.itemsize)
                    parts.append(self._read(stream, count * row_items))
                values = parts[0] if adjacent else np.concatenate(parts)
                yield values.reshape(len(chunk), *self.shape[1:])

    @contextmanager
    def _open(self, *, skipping: bool) -> Iterator[IO[bytes]]:
        """A stream at the first value."""
        if self.dtype.hasobject:
            raise QtoolError(
                f"{self.path} holds Python objects{f' in {self.member}' if self.member else ''}, "
                "which qtool never unpickles. Save arrays of numbers; "
                "put samples of different shapes in a folder, one file each."
            )
        with ExitStack() as stack:
            with _readable(self.path):
                stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            start = self.header_bytes
            if self.member is not None:
                with _readable(self.path):
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    info = archive.getinfo(self.member)
                if skipping and info.compress_type == zipfile.ZIP_STORED:
                    # zipfile reads all that it skips, for a checksum. Go straight to the bytes.
                    self._skip_to(stream, info.header_offset + 26)
                    lengths = struct.unpack("<HH", self._bytes(stream, 4))
                    start += stream.tell() + sum(lengths)
                else:
                    with _readable(self.path):
                        stream = stack.enter_context(archive.open(info))
            self._skip_to(stream, start)
            yield stream

    def _skip_to(self, stream: IO[bytes], position: int) -> None:
        # zipfile unpacks what it skips, in far larger blocks than these.
        while isinstance(stream, zipfile.ZipExtFile) and stream.tell() + _READ_BYTES < position:
            self._bytes(stream, _READ_BYTES)
        with _readable(self.path):
            stream.seek(position)

    def _bytes(self, stream: IO[bytes], count: int) -> bytes:
        with _readable(self.path):
            content = stream.read(count)
        if len(content) < count:
            raise _damaged(self.path, "it ends early")
        return content

    def _read(self, stream: IO[bytes], items: int) -> Array:
        size = items * self.dtype.itemsize
        if size > limits.MAX_ARRAY_BYTES:
            raise QtoolError(
                f"{self.path} needs {size >> 30} GiB read at once; the limit is "
                f"{limits.MAX_ARRAY_BYTES >> 30} GiB. Use smaller batches, and save large arrays "
                "in C order (numpy.ascontiguousarray)."
            )
        content = np.empty(size, np.uint8)
        for at in range(0, size, _READ_BYTES):
            wanted = min(_READ_BYTES, size - at)
            content[at : at + wanted] = np.frombuffer(self._bytes(stream, wanted), np.uint8)
        return content.view(self.dtype)


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of an .npz by name, or an .npy's as `arr_0`. Only their headers are read."""
    with ExitStack() as stack:
        with _readable(path):
            file = stack.enter_context(path.open("rb"))
            start = file.read(24)
            file.seek(0)
        if start.startswith(npy_format.MAGIC_PREFIX):
            return {"arr_0": _header(path, None, file, path.stat().st_size)}
        if start.startswith(b"version https://git-lfs"):
            raise QtoolError(f"{path} is a Git LFS pointer, not data. Run `git lfs pull`.")
        with _readable(path):
            archive = stack.enter_context(zipfile.ZipFile(file))
        members = [m for m in archive.infolist() if m.filename.endswith(".npy")]
        limits.check_expansion(
            path, members, "If it is real data, save it with numpy.savez, uncompressed."
        )
        arrays = {}
        for member in members:
            with _readable(path):
                stream = archive.open(member)
            with stream:
                name = member.filename
                arrays[name[:-4]] = _header(path, name, stream, member.file_size)
        return arrays


def _header(path: Path, member: str | None, stream: IO[bytes], size: int) -> StoredArray:
    with _readable(path):
        old = npy_format.read_magic(stream) == (1, 0)
        read = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (not dtype.hasobject and needed > size - stream.tell()):
        raise _damaged(path, f"it holds fewer values than its shape {list(shape)} needs")
    if dtype.subdtype or not dtype.itemsize:
        raise _damaged(path, f"NumPy writes no array of the type {dtype}")
    return StoredArray(path, member, shape, dtype, fortran_order, stream.tell())


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    """For calls of zipfile and NumPy alone, which raise many kinds for a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise QtoolError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except Exception as error:
        raise _damaged(path, brief(error, 200)) from error


def _damaged(path: Path, why: str) -> QtoolError:
    return QtoolError(
        f"{path} is not a valid .npy or .npz file ({why}). "
        "It may be truncated: save or copy it again."
    )
