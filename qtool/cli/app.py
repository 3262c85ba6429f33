"""The `qtool` group, which finds the commands and runs them."""

from importlib import import_module
from typing import Any

import click

from qtool import __version__
from qtool.cli import console
from qtool.cli.command import Command
from qtool.cli.failures import exit_statuses
from qtool.cli.interrupts import interruptible
from qtool.cli.options import examples
from qtool.errors import suggestion

COMMANDS = ("quantize", "eval", "calibrate", "merge", "run", "inspect", "bench", "info")


class _Commands(click.Group):
    """Takes each command from the module with its name, where `USUAL` lists its main options."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and cmd_name in self.list_commands(ctx):
            module = import_module(f"qtool.cli.{cmd_name}")
            self.add_command(Command(cmd_name, module.command, getattr(module, "USUAL", ())))
        return self.commands.get(cmd_name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        names = self.list_commands(ctx)
        if args[0] not in names and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}.{suggestion(args[0], names)}")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with exit_statuses(), interruptible():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with exit_statuses(), interruptible(), console.attached():
            return super().invoke(ctx)


@click.group(
    "qtool",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        "qtool inspect model.onnx", "qtool quantize model.onnx --data calib.npz -o model.int8.onnx"
    ),
)
@click.version_option(__version__, message="qtool %(version)s")
def main() -> None:
    """Turn a float ONNX model into an int8 one, and prove what that cost.

    Exit status: 0 done, 1 a gate failed, 2 bad usage, input or environment, 3 a bug in qtool,
    130 interrupted.
    """
