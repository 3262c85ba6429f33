"""Warnings. Each goes to the `qtool` logger, and into the report of the job that is running."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_gathered: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


def warn(message: str) -> None:
    gathered = _gathered.get()
    if gathered is not None:
        if message in gathered:
            return
        gathered.append(message)
    logging.getLogger("qtool").warning("%s", message)


@contextmanager
def gathering() -> Iterator[None]:
    """Keeps a job's warnings for `so_far`, however logging is set up."""
    token = _gathered.set([])
    try:
        yield
    finally:
        _gathered.reset(token)


def so_far() -> list[str]:
    return list(_gathered.get() or ())
