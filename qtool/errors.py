"""The one error that users are meant to see, the exit statuses, and helpers for wording."""

import difflib
import errno
import mmap
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum

OUT_OF_MEMORY = "Out of memory. Use smaller batches or inputs or fewer --threads, or free some."

# Control codes, the marks that reorder a line, and what XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# How C++, ONNX Runtime, protobuf, XLA, threads and the loaders of shared libraries say it.
_NO_MEMORY = re.compile(
    "bad.alloc|Failed to allocate|Cannot allocate memory|Arena alloc failed|RESOURCE_EXHAUSTED"
    "|out of memory|can't start new thread|pthread_create failed|failed to map segment"
    "|cannot map zero-fill|paging file is too small",
    re.IGNORECASE,
)
_SPARE_BYTES = 1 << 25


class Status(IntEnum):
    BAD_INPUT = 2
    BUG = 3
    INTERRUPTED = 130


class QtoolError(Exception):
    """Bad usage, bad input or a failing environment. The message names the cause and the fix."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known word is near."""
    near = difflib.get_close_matches(word, list(dict.fromkeys(known)), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def some_of(names: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def brief(error: BaseException, limit: int = 400) -> str:
    """Another library's error as one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """One line that a terminal shows as it is."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then the one that it was raised from, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def is_out_of_memory(error: BaseException) -> bool:
    """Native libraries report a lack of memory in words, under their own types of error."""
    foreign = [cause for cause in causes(error) if not isinstance(cause, QtoolError)]
    if not foreign:
        return False
    if any(
        isinstance(cause, MemoryError)
        or getattr(cause, "errno", None) == errno.ENOMEM
        or _NO_MEMORY.search(str(cause))
        for cause in foreign
    ):
        return True
    try:  # with none left, they fail with any error at all
        mmap.mmap(-1, _SPARE_BYTES, access=mmap.ACCESS_COPY).close()
    except (OSError, MemoryError):
        return True
    return False


def raise_if_out_of_memory(error: BaseException) -> None:
    if isinstance(error, MemoryError):
        raise error
    if is_out_of_memory(error):
        raise MemoryError(brief(error)) from error


def install_command(extra: str) -> str:
    """Double quotes, because Windows' shell keeps single ones."""
    return f'pip install "qtool[{extra}]"'
