"""What every command gets: --quiet, a config file, and help in sections."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from qtool.cli import console
from qtool.cli.config import defaults_from, find_config
from qtool.cli.options import PATH, section_of
from qtool.files import also_reading

_CONFIG, _HELP_ALL = "qtool.config", "qtool.help_all"


class Command(click.Command):
    def __init__(self, name: str, declared: click.Command, usual: Sequence[str] = ()) -> None:
        """With `usual` options, --help lists only those, and --help-all every one."""
        self._usual = usual
        super().__init__(
            name,
            context_settings=declared.context_settings,
            callback=declared.callback,
            params=[*declared.params, *_common_options(), *([_help_all()] if self._usual else [])],
            help=declared.help,
            epilog=declared.epilog,
            short_help=declared.short_help,
        )

    def invoke(self, ctx: click.Context) -> Any:
        if path := ctx.meta.get(_CONFIG):
            logging.getLogger("qtool").info("Using options from %s", path)
            ctx.with_resource(also_reading(path))
        return super().invoke(ctx)

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        self.format_epilog(ctx, formatter)
        self.format_options(ctx, formatter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        if is_short := bool(self._usual) and _HELP_ALL not in ctx.meta:
            by_name = {option.name: option for option in options}
            options = [by_name[name] for name in (*self._usual, "help_all")]
        sections = defaultdict(list)
        for option in options:
            if record := option.get_help_record(ctx):
                sections["Options" if is_short else section_of(option)].append(record)
        for title in sorted(sections, key=lambda title: title != "Options"):
            with formatter.section(title):
                formatter.write_dl(sections[title])


def _help_all() -> click.Option:
    def show(ctx: click.Context, param: click.Parameter, is_asked: bool) -> None:
        if is_asked and not ctx.resilient_parsing:
            ctx.meta[_HELP_ALL] = True
            click.echo(ctx.get_help(), color=ctx.color)
            ctx.exit()

    return click.Option(
        ["--help-all"],
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=show,
        help="List every option.",
    )


def _common_options() -> list[click.Option]:
    hidden: dict[str, Any] = {"expose_value": False}
    return [
        click.Option(
            ["--no-config"],
            is_flag=True,
            is_eager=True,
            callback=_skip_config,
            help="Look for no config file.",
            **hidden,
        ),
        click.Option(
            ["--config"],
            type=PATH,
            metavar="FILE",
            is_eager=True,
            callback=_load_config,
            help="Read options from this file. Default: qtool.toml or pyproject.toml.",
            **hidden,
        ),
        click.Option(
            ["-q", "--quiet"],
            is_flag=True,
            callback=_be_quiet,
            help="Print no progress: only results, warnings and errors.",
            **hidden,
        ),
    ]


def _skip_config(ctx: click.Context, param: click.Parameter, skip: bool) -> None:
    if skip:
        ctx.meta.setdefault(_CONFIG, None)


def _load_config(ctx: click.Context, param: click.Parameter, path: Path | None) -> None:
    if ctx.resilient_parsing:
        return
    if path is None and _CONFIG not in ctx.meta and (found := find_config(Path.cwd())):
        path = Path(os.path.relpath(found))
    if path is None:
        return
    root = ctx.find_root()
    group = root.command
    assert isinstance(group, click.Group)
    commands = {name: group.get_command(root, name) for name in group.list_commands(root)}
    ctx.default_map = defaults_from(path, ctx, {n: c for n, c in commands.items() if c})
    ctx.meta[_CONFIG] = path


def _be_quiet(ctx: click.Context, param: click.Parameter, quiet: bool) -> None:
    if quiet and not ctx.resilient_parsing:
        console.be_quiet()
