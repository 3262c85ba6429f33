"""The `qtool` group: it finds the commands and turns failures into exit statuses."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import click

from qtool import __version__
from qtool.cli import console
from qtool.cli.command import Command
from qtool.cli.options import examples
from qtool.errors import QtoolError, brief, suggestion

COMMANDS = ("quantize", "eval", "calibrate", "merge", "run", "inspect", "bench", "info")

BAD_INPUT = 2
BUG = 3
INTERRUPTED = 130


class _Commands(click.Group):
    """Takes each command from the `command` of the module with its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and cmd_name in self.list_commands(ctx):
            self.add_command(Command(cmd_name, import_module(f"qtool.cli.{cmd_name}").command))
        return self.commands.get(cmd_name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        names = self.list_commands(ctx)
        if args[0] not in names and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}.{suggestion(args[0], names)}")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_statuses():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_statuses(), _termination_as_interrupt(), console.attached():
            return super().invoke(ctx)


@click.group(
    "qtool",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples("qtool quantize model.onnx --data calib.npz -o model.int8.onnx"),
)
@click.version_option(__version__, message="qtool %(version)s")
def main() -> None:
    """Turn a float ONNX model into an int8 one, and prove what that cost.

    Exit status: 0 done, 1 a gate failed, 2 bad usage, input or environment, 3 a bug in qtool,
    130 interrupted.
    """


@contextmanager
def _exit_statuses() -> Iterator[None]:
    """Left alone, click and Python end most failures with 1, which is kept for a failed gate."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
        raise
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "qtool"
        _stop(BAD_INPUT, f"Error: {error.format_message()}\nSee `{command} --help`.")
    except (KeyboardInterrupt, click.Abort):
        _stop(INTERRUPTED, "Interrupted.")
    except (QtoolError, click.ClickException) as error:
        _stop(BAD_INPUT, f"Error: {error}")
    except OSError as error:
        _drop_unwritable_stdout()
        where = f": {error.filename}" if error.filename else ""
        _stop(BAD_INPUT, f"Error: {error.strerror or brief(error)}{where}.")
    except MemoryError:
        _stop(BAD_INPUT, "Error: Out of memory. Use smaller batches or inputs, or free some.")
    except Exception as error:
        _stop(
            BUG,
            f"Internal error: {type(error).__name__}: {brief(error)}\n"
            "This is a bug in qtool. Run again with QTOOL_DEBUG=1 and report the traceback.",
        )


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A cancelled CI job gets SIGTERM, which would leave scratch files behind."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _stop(status: int, message: str) -> None:
    with suppress(OSError):
        if os.environ.get("QTOOL_DEBUG", "0") not in ("", "0"):
            console.say(traceback.format_exc().rstrip())
        console.say(message, "red")
    raise click.exceptions.Exit(status)


def _drop_unwritable_stdout() -> None:
    """Python flushes once more at exit, and replaces our status with 120 if that fails."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
