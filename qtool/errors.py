"""The one error that users are meant to see, and helpers for wording it."""

import difflib
import re
from collections.abc import Iterable, Sequence


class QtoolError(Exception):
    """Bad usage, bad input or a failing environment. The message names the cause and the fix."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known word is near."""
    near = difflib.get_close_matches(word, list(dict.fromkeys(known)), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def check_choice(option: str, value: object, known: Sequence[str]) -> None:
    if value not in known:
        raise QtoolError(
            f"{option} is one of {', '.join(known)}, not {value!r}.{suggestion(str(value), known)}"
        )


def some_of(names: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def brief(error: BaseException, limit: int = 400) -> str:
    """Another library's error as one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def raise_if_out_of_memory(error: BaseException) -> None:
    """Native libraries report a lack of memory in words, under their own types of error."""
    if isinstance(error, MemoryError):
        raise error
    words = r"bad_alloc|bad allocation|Failed to allocate|Arena alloc failed|RESOURCE_EXHAUSTED"
    if re.search(words, str(error)):
        raise MemoryError(brief(error)) from error


def install_command(extra: str) -> str:
    """Double quotes, because Windows' shell keeps single ones."""
    return f'pip install "qtool[{extra}]"'
