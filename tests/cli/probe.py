"""A command of our own inside the real frame."""

import click
from click.testing import CliRunner

from qtool.cli import main
from qtool.cli.command import Command


def run_probe(declared, *args):
    class WithProbe(type(main)):
        def list_commands(self, ctx):
            return [*super().list_commands(ctx), "probe"]

    group = WithProbe("qtool", commands=[Command("probe", declared)])
    return CliRunner().invoke(group, ["probe", *map(str, args)])


def run_function(function, *args):
    return run_probe(click.command()(function), "--no-config", *args)
