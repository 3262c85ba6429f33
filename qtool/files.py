"""Writing files so that a failure at any point loses nothing."""

import gc
import hashlib
import os
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qtool.errors import QtoolError

StrPath = str | os.PathLike[str]

_LOCKS_OPEN_FILES = os.name == "nt"
_SECONDS_BETWEEN_TRIES = (0.0, 0.05, 0.2, 0.75, 2.0)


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
        move_together({path: scratch})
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


def move_together(moves: Mapping[Path, Path]) -> None:
    """Rename each finished file to its key, in order, once all of them are safely on disk."""
    for finished in moves.values():
        with finished.open("r+b") as file:
            os.fsync(file.fileno())
    with _uninterrupted():
        for path, finished in moves.items():
            _replace(finished, path)


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """One run at a time, where the system can lock a folder. A killed run holds no lock."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _replace(finished: Path, path: Path) -> None:
    try:
        os.replace(finished, path)
    except PermissionError:
        if not _LOCKS_OPEN_FILES:
            raise
        _replace_locked(finished, path)


def _replace_locked(finished: Path, path: Path) -> None:
    """Windows will not replace, or move, a file that is open or mapped."""
    gc.collect()  # closes the maps of models that this process has dropped
    for seconds in _SECONDS_BETWEEN_TRIES:  # scanners and indexers let go soon
        time.sleep(seconds)
        with suppress(PermissionError):
            return os.replace(finished, path)
    # A reader that allows deletion lets the old file be renamed, and keeps reading that.
    old = _scratch_name(path)
    try:
        os.rename(path, old)
    except OSError as error:
        raise QtoolError(
            f"Cannot replace {path}: it is open in a program, or protected. "
            "Close it there, or choose another name."
        ) from error
    try:
        os.rename(finished, path)
    except BaseException:
        os.rename(old, path)
        raise
    with suppress(OSError):
        old.unlink()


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


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C and a polite kill take effect after the block."""
    arrived: list[int] = []
    try:
        with ExitStack() as restore:
            is_main = threading.current_thread() is threading.main_thread()
            for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
                if (handler := signal.getsignal(number)) is not None:
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, frame: arrived.append(number))
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{secrets.token_hex(6)}.tmp")


def _cannot_write(path: Path, error: OSError) -> QtoolError:
    return QtoolError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Check the folder, its permissions and the free space."
    )
