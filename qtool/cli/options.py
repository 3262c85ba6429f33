"""Options that several commands share, and the means to declare more."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

BACKENDS = ("native", "reference", "mkl", "xla")

# The library checks paths, with better messages. This type completes them in a shell, and makes
# those in a config file relative to it.
PATH = click.Path(path_type=Path, readable=False)


def examples(*commands: str) -> str:
    """A command's `epilog`."""
    return "\n  ".join([f"\b\nExample{'s' if len(commands) > 1 else ''}:", *commands])


def grouped(name: str, kind: type[Any], *options: Decorator) -> Decorator:
    """Hand these options to a command as one dataclass, whose fields have their names."""
    fields = [field.name for field in dataclasses.fields(kind)]
    has_default = {f.name for f in dataclasses.fields(kind) if f.default is not dataclasses.MISSING}

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def gathered(*args: Any, **values: Any) -> Any:
            given = {field: values.pop(field) for field in fields if field in values}
            # An option that was left out keeps the field's own default.
            kept = {f: v for f, v in given.items() if v is not None or f not in has_default}
            group = kind(**kept)
            return command(*args, **values, **{name: group})

        decorated: Callback = gathered
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


class SectionOption(click.Option):
    """An option that `--help` lists under a heading of its own."""

    def __init__(self, *args: Any, section: str, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.section = section


def section_of(option: click.Option) -> str:
    return option.section if isinstance(option, SectionOption) else "Options"


threads_option = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Threads to compute on. Default: the cores this process may use.",
)
cluster_option = click.option(
    "--cluster",
    metavar="ADDRESS|local",
    help="Spread the samples over the workers of this Dask scheduler, or over local processes.",
)
backend_option = click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    envvar="QTOOL_BACKEND",
    show_envvar=True,
    help="Kernels for the int8 layers. Default: native.",
)
device_option = click.option(
    "--device",
    type=click.Choice(["cpu", "gpu"]),
    default="cpu",
    show_default=True,
    help="Where the float model and the xla backend run.",
)
op_library_option = click.option(
    "--op-library",
    "op_libraries",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="A shared library of custom ONNX Runtime operators. Repeatable.",
)
batch_size_option = click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    metavar="N",
    help="Samples in each call of the model, unless the model fixes that.",
)


def session_options(command: Callback) -> Callback:
    """The options of a command that runs a model on the engine."""
    shared = (batch_size_option, threads_option, backend_option, device_option, op_library_option)
    for option in reversed(shared):
        command = option(command)
    return command
