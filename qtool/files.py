"""Writing files so that a failure at any point loses nothing."""

import gc
import hashlib
import os
import secrets
import shutil
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import permutations
from pathlib import Path

from qtool.errors import QtoolError

StrPath = str | os.PathLike[str]

FILE_BROWSERS_OWN = (".DS_Store", "Thumbs.db")

_LOCKS_OPEN_FILES = os.name == "nt"
_SECONDS_BETWEEN_TRIES = (0.0, 0.05, 0.2, 0.75, 2.0)
_IGNORES_CASE = sys.platform in ("win32", "darwin")
# On Windows, a file made in a private folder would stay private after it is moved out.
_SCRATCH_MODE = 0o777 if os.name == "nt" else 0o700
_ACCESS_LIST = "system.posix_acl_access"

_also_read: ContextVar[tuple[Path, ...]] = ContextVar("also_read", default=())


@contextmanager
def also_reading(path: Path) -> Iterator[None]:
    """Count a file as an input of everything in the block."""
    token = _also_read.set((*_also_read.get(), path))
    try:
        yield
    finally:
        _also_read.reset(token)


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    check_outputs([path], inputs)


def check_outputs(paths: Sequence[Path], inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, outputs that would destroy something or cannot be written.

    A folder among the `inputs` stands for every file beneath it.
    """
    for one, other in permutations(paths, 2):
        if place_of(one).is_relative_to(place_of(other)):
            raise QtoolError(f"The output {one} clashes with another output, {other}. Rename one.")
    for path in paths:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _check_replaceable(path)
    check_not_read([path for path in paths if path.exists()], inputs)
    for path in paths:
        with scratch_folder(path):
            pass


def place_of(path: Path) -> Path:
    """The same for all spellings of a path, whether or not its file exists."""
    real = os.path.realpath(path)
    return Path(real.casefold() if _IGNORES_CASE else real)


def check_not_read(files: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Refuse to replace any of these existing files if it is an input, or lies beneath one."""
    if not files:
        return
    same = {_identity(file): file for file in files}
    above = {_identity(folder): file for file in files for folder in file.resolve().parents}
    for given in (*inputs, *_also_read.get()):
        for read in _with_links_beneath(given, set()):
            if (identity := _identity(read)) is None:
                continue
            if identity in same:
                raise QtoolError(
                    f"The output {same[identity]} is also an input. Choose another name."
                )
            if identity in above:
                raise QtoolError(
                    f"The output {above[identity]} exists in the folder {given}, which is an "
                    "input, so it may be read. Write outside that folder."
                )


def _with_links_beneath(path: Path, seen: set[object]) -> Iterator[Path]:
    """A link is the only way from a folder to a file that lies elsewhere."""
    yield path
    if os.path.isdir(path) and _identity(path) not in seen:
        seen.add(_identity(path))
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_symlink() or entry.is_dir():
                    yield from _with_links_beneath(Path(entry), seen)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino


def _check_replaceable(path: Path) -> None:
    # Writing through a link would damage a cache that it points into, and replacing it loses it.
    if path.is_symlink():
        raise QtoolError(
            f"The output {path} is a link to {os.readlink(path)}. "
            "Name that file, or remove the link."
        )
    if path.is_dir():
        raise QtoolError(f"The output {path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise QtoolError(f"The output {path} is a pipe, a device or a socket. Name a regular file.")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch file's name; it becomes `path` only if the block ends without an error."""
    with scratch_folder(path) as folder:
        yield folder / path.name
        move_together({path: folder / path.name})


@contextmanager
def atomic_folder(path: Path, check: Callable[[Path], object]) -> Iterator[Path]:
    """Yield an empty folder; it replaces `path` as a whole if the block ends without an error.

    `check` is called at the last moment, and raises if what `path` holds by then must be kept.
    """
    with scratch_folder(path) as scratch:
        (scratch / "new").mkdir()
        yield scratch / "new"
        replace_folder(path, scratch / "new", check, {})


def replace_folder(
    path: Path, new: Path, check: Callable[[Path], object], others: Mapping[Path, Path]
) -> None:
    """Put `new`, which lies in a scratch folder, at `path`. `others` are moved with it."""
    old = new.with_name("old")
    for file in filter(Path.is_file, new.rglob("*")):
        _make_ready(file, path / file.relative_to(new))
    _prepare(others)
    with folder_lock(path.parent), uninterrupted():
        check(path)
        copy_permissions(path, new)
        with suppress(FileNotFoundError):
            os.rename(path, old)
        try:
            os.rename(new, path)
        except BaseException:
            with suppress(FileNotFoundError):
                os.rename(old, path)
            raise
        for other, finished in others.items():
            _replace(finished, other)


def check_folder_can_move(folder: Path) -> None:
    real = Path(os.path.realpath(folder))
    if real.is_dir() and (
        os.path.ismount(real) or real.samefile(os.curdir) or not os.access(real.parent, os.W_OK)
    ):
        raise QtoolError(
            f"The output folder is replaced as a whole, and {real} cannot be. "
            f"Name a folder inside it, such as {folder / 'outputs'}."
        )


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A private folder on the same disk as an output, removed at the end."""
    folder = _scratch_name(beside)
    try:
        with _writing(beside):
            folder.mkdir(_SCRATCH_MODE, parents=True)
            yield folder
    finally:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)


def move_together(moves: Mapping[Path, Path]) -> None:
    """Rename each finished file to its key, in order, once all of them are safely on disk."""
    _prepare(moves)
    with uninterrupted():
        for path, finished in moves.items():
            _replace(finished, path)


def _prepare(moves: Mapping[Path, Path]) -> None:
    for path, finished in moves.items():
        _check_replaceable(path)
        _make_ready(finished, path)


def _make_ready(finished: Path, path: Path) -> None:
    # Windows flushes only what is open for writing; elsewhere the file may be read-only by now.
    with finished.open("r+b" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())
    copy_permissions(path, finished)


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, owner, group and access list of `old`, if that exists."""
    if sys.platform != "win32" and old.exists():
        before = old.stat()
        mode = stat.S_IMODE(before.st_mode) & (0o7777 if old.is_dir() else 0o777)
        if sys.platform == "linux":
            with suppress(OSError):
                os.removexattr(new, _ACCESS_LIST)  # inherited from the folder
            with suppress(OSError):
                os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
        with suppress(OSError):
            os.chown(new, -1, before.st_gid)
        if new.stat().st_gid != before.st_gid:  # another group gets only what everybody had
            mode &= ~0o070 | (mode & 0o007) << 3
        with suppress(OSError):  # some disks have no modes
            new.chmod(mode)
        with suppress(OSError):  # only root may give a file away
            os.chown(new, before.st_uid, -1)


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
def uninterrupted() -> Iterator[None]:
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
    return path.with_name(f".{path.name[:48]}.{secrets.token_hex(6)}.tmp")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QtoolError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the folder, its permissions and the free space."
        ) from error
