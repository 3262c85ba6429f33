"""The terminal: results on `out`; progress, warnings and errors on `err`."""

import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from qtool import progress
from qtool.errors import printable

LOG_WIDTH = 120
SECONDS_BETWEEN_LOG_LINES = 10.0

# What CI systems obey: `::error::` at the start of a line, `##[error]` or `##vso[` anywhere.
_COMMAND_START = re.compile(r"^(\s*):(?=:)")
_COMMAND_TAG = re.compile(r"#(?=#\w*\[)")
_log = logging.getLogger("qtool")


@dataclass
class _Inert:
    """Works on finished lines, since wrapping can bring any part of a name to the start of one."""

    content: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        content, is_blank = self.content, True
        if isinstance(content, str):  # one line, perhaps after a blank one
            content = re.sub(r"(?s)[^\n].*", lambda found: printable(found[0]), content)
        for segment in console.render(content, options):
            lines = [] if segment.control else segment.text.split("\n")
            for index, line in enumerate(lines):
                is_blank = is_blank or index > 0
                line = _COMMAND_TAG.sub(r"\\x23", printable(line))
                lines[index] = _COMMAND_START.sub(r"\1\\x3a", line) if is_blank else line
                is_blank = is_blank and not line.strip()
            yield segment if segment.control else segment._replace(text="\n".join(lines))


class _TextConsole(Console):
    """Prints strings as they are: no name can act as markup, a control code or a command."""

    def __init__(self, *, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)
        if not self.is_terminal and "COLUMNS" not in os.environ:
            self.width = LOG_WIDTH

    def print(self, *objects: Any, **options: Any) -> None:
        super().print(*map(_Inert, objects), **options)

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
    handler, level, last_resort = _Messages(), _log.level, logging.lastResort
    logging.lastResort = _Messages(logging.WARNING)  # other libraries log names too
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    try:
        with progress.shown_by(_Bars().task if err.is_interactive else _log_lines):
            yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(level)
        logging.lastResort = last_resort


class _Messages(logging.Handler):
    """Says each message once, although a command may open the same data several times."""

    def __init__(self, level: int = logging.NOTSET) -> None:
        super().__init__(level)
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
