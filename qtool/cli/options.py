"""Click options made from the declared ones, and what else commands share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from qtool.options import Option, Options, alternatives, options_of

Callback = Callable[..., Any]

# The library checks paths, with better messages. This type completes them in a shell, and makes
# those in a config file relative to it.
PATH = click.Path(path_type=Path, readable=False)

_TYPES: dict[Any, Any] = {int: click.INT, float: click.FLOAT, Path: PATH}


def examples(*commands: str) -> str:
    """A command's `epilog`, which its help shows before the options."""
    return "\n  ".join([f"\b\nExample{'s' if len(commands) > 1 else ''}:", *commands])


def options_from(*groups: type[Options], only: str = "") -> Callable[[Callback], Callback]:
    """Give a command these groups' options. It gets those that the user set, as keywords."""
    declared = [x for group in groups for x in options_of(group).values() if only in ("", x.name)]

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def with_given(**values: Any) -> Any:
            source = click.get_current_context().get_parameter_source
            unset = {x.name for x in declared if source(x.name) is ParameterSource.DEFAULT}
            return command(**{name: value for name, value in values.items() if name not in unset})

        decorated: Callback = with_given
        for x in reversed(declared):
            decorated = click.option(x.flag, x.name, cls=DeclaredOption, declared=x)(decorated)
        return decorated

    return decorate


class DeclaredOption(click.Option):
    def __init__(self, names: list[str], declared: Option) -> None:
        self.section, kinds = declared.section, alternatives(declared.type)
        kind = kinds[0]
        if get_origin(kind) is tuple:
            kind = alternatives(get_args(kind)[0])[0]
        parser = _TYPES.get(kind, click.STRING)
        if get_origin(kind) is Literal:
            parser = click.Choice(get_args(kind), case_sensitive=False)
        elif declared.separators and str not in kinds:
            parser = Separated(parser, declared.separators)
        super().__init__(
            names,
            type=click.BOOL if kind is bool else parser,
            is_flag=kind is bool,
            multiple=declared.is_repeatable,
            default=declared.default,
            show_default=kind is not bool and declared.default not in (None, ()),
            envvar=declared.envvar,
            show_envvar=bool(declared.envvar),
            metavar=declared.metavar or ("N" if kind is int else None),
            help=declared.help,
        )


class Separated(click.ParamType):  # type: ignore[type-arg]
    """Such as `a,b,c` or `480x640` on the command line, or a list in a config file."""

    name = "list"

    def __init__(self, item: Any, separators: str) -> None:
        self._item, self._pattern = item, f"[{separators}]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        texts = value if isinstance(value, list | tuple) else re.split(self._pattern, str(value))
        items = tuple(self._item.convert(str(text).strip(), param, ctx) for text in texts)
        return items[0] if len(items) == 1 else items


def section_of(option: click.Option) -> str:
    """The heading that `--help` lists it under."""
    return option.section if isinstance(option, DeclaredOption) else "Options"
