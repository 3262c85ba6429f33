"""What a failure means: an exit status and a message."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from qtool.cli import console
from qtool.errors import OUT_OF_MEMORY, QtoolError, Status, brief, causes, is_out_of_memory

# Python holds each byte of a name that is not UTF-8 as a surrogate, which compiled code refuses.
_SURROGATE = re.compile(r"\\udc[89a-f][0-9a-f]")


@contextmanager
def exit_statuses() -> Iterator[None]:
    """Left alone, click and Python end most failures with 1, which is kept for a failed gate."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit:
        raise
    except (Exception, KeyboardInterrupt) as error:
        status, *lines = _explained(error)
        with suppress(OSError, MemoryError):
            if isinstance(error, click.exceptions.NoArgsIsHelpError):
                error.show()
            elif os.environ.get("QTOOL_DEBUG", "0") not in ("", "0"):
                _show_traceback(error)
            for line in lines:
                console.say(line, "red")
        _drop_unwritable_streams()
        raise click.exceptions.Exit(status) from None


def _explained(error: BaseException) -> tuple[int, *tuple[str, ...]]:
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return (Status.BAD_INPUT,)
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "qtool"
        return Status.BAD_INPUT, f"Error: {error.format_message()}", f"See `{command} --help`."
    if isinstance(error, KeyboardInterrupt | click.Abort):
        return Status.INTERRUPTED, "Interrupted."
    # These two are often wrapped in an error that blames the model or the data.
    if is_out_of_memory(error):
        return Status.BAD_INPUT, f"Error: {OUT_OF_MEMORY}"
    if any(map(_is_refused_name, causes(error))):
        return (
            Status.BAD_INPUT,
            "Error: The name of a file or of a folder above it is not UTF-8, and a library that "
            "qtool uses cannot take such names. Rename it, or use a UTF-8 locale.",
        )
    if isinstance(error, QtoolError | click.ClickException):
        return Status.BAD_INPUT, f"Error: {error}"
    if isinstance(error, OSError):
        where = f": {error.filename}" if error.filename else ""
        return Status.BAD_INPUT, f"Error: {error.strerror or brief(error)}{where}."
    return (
        Status.BUG,
        f"Internal error: {type(error).__name__}: {brief(error)}",
        "This is a bug in qtool. Run again with QTOOL_DEBUG=1 and report the traceback.",
    )


def _is_refused_name(error: BaseException) -> bool:
    if isinstance(error, UnicodeEncodeError):
        return bool(_SURROGATE.search(ascii(error.object)))
    # A binding's error lists the arguments that it could not convert.
    return isinstance(error, TypeError) and bool(_SURROGATE.search(str(error)))


def _show_traceback(error: BaseException) -> None:
    for part in traceback.format_exception(error):
        is_frame = part.startswith("  File ")
        for line in part.splitlines() if is_frame else [part.strip("\n")]:
            console.say(line)


def _drop_unwritable_streams() -> None:
    """Python flushes once more at exit, and replaces our status with 120 if that fails."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
