"""The terminal: results on `out`; progress, warnings and errors on `err`."""

import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from qtool import progress

LOG_WIDTH = 120
SECONDS_BETWEEN_LOG_LINES = 10.0

# Control codes but tab and newline, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_log = logging.getLogger("qtool")


class _TextConsole(Console):
    """Prints strings as they are: no name in a user's file can act as markup or a control code."""

    def __init__(self, *, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)
        if not self.is_terminal and "COLUMNS" not in os.environ:
            self.width = LOG_WIDTH

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            text = segment.text if segment.control else _UNPRINTABLE.sub("", segment.text)
            yield segment._replace(text=text)

    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, the status of a failed gate."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


out: Console = _TextConsole(stderr=False)
err: Console = _TextConsole(stderr=True)


def print_json(document: Any) -> None:
    """Strict JSON in ASCII, which every console encoding carries."""
    sys.stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")


def say(message: str, style: str | None = None) -> None:
    """One message on stderr, unwrapped so that logs can be searched."""
    err.print(message, style=style, soft_wrap=True)


def be_quiet() -> None:
    _log.setLevel(logging.WARNING)


def is_quiet() -> bool:
    return not _log.isEnabledFor(logging.INFO)


@contextmanager
def attached() -> Iterator[None]:
    """Show the library's progress and log while a command runs."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    handler, level = _Messages(), _log.level
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    try:
        with progress.shown_by(_Bars().task if err.is_interactive else _log_lines):
            yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)


class _Messages(logging.Handler):
    """Says each message once, although a command may open the same data several times."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message in self._said:
            return
        self._said.add(message)
        if record.levelno >= logging.WARNING:
            say(f"Warning: {message}", "yellow")
        else:
            say(message)


class _Bars:
    """One bar for each running task, gone when it ends."""

    def __init__(self) -> None:
        from rich import progress as bars

        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            bars.TimeRemainingColumn(),
            console=err,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )

    @contextmanager
    def task(self, description: str, total: int | None) -> Iterator[progress.Advance]:
        task = self._bars.add_task(description, total=total)
        try:
            if not is_quiet():
                self._bars.start()
            yield lambda steps: self._bars.advance(task, steps)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self._bars.stop()


@contextmanager
def _log_lines(description: str, total: int | None) -> Iterator[progress.Advance]:
    done, last_line = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, last_line
        done += steps
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            _log.info("%s: %d%s", description, done, f" of {total}" if total else "")

    _log.info("%s...", description)
    yield advance
