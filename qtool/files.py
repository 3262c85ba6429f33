"""Writing files so that a failure at any point loses nothing."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtool.errors import QtoolError

StrPath = str | os.PathLike[str]


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an output that is an input or cannot be written."""
    try:
        if path.is_dir():
            raise QtoolError(f"The output {path} is a folder. Name a file.")
        if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
            raise QtoolError(f"The output {path} is also an input. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = _scratch_name(path)
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch file's name; it becomes `path` only if the block ends without an error."""
    scratch = _scratch_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        move_into_place(scratch, path)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A private folder on the same disk as an output, removed at the end."""
    folder = _scratch_name(beside)
    try:
        folder.mkdir()
        yield folder
    except OSError as error:
        raise _cannot_write(beside, error) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move_into_place(finished: Path, path: Path) -> None:
    with finished.open("r+b") as file:
        os.fsync(file.fileno())
    os.replace(finished, path)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def sha256_of(paths: Iterable[Path]) -> str:
    """The hash of the files' bytes, one file after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{secrets.token_hex(6)}.tmp")


def _cannot_write(path: Path, error: OSError) -> QtoolError:
    return QtoolError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Check the folder, its permissions and the free space."
    )
