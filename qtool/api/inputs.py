"""The files that a command's options name, so that no output replaces one."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qtool import hooks

_FILES = ("baseline", "classes", "labels", "op_libraries", "plan", "preprocessor", "tokenizer")
_HOOKS = ("loader", "metric")


def named_files(*groups: Any) -> list[Path]:
    """`groups` are dataclasses of options."""
    return [path for group in groups for path in _named_in(group)]


def _named_in(group: Any) -> Iterator[Path]:
    for name in (field.name for field in dataclasses.fields(group)):
        given = getattr(group, name)
        if name == "classes" and isinstance(given, list | tuple):
            continue  # the classes' own names
        for value in given if isinstance(given, list | tuple) else [given]:
            if name in _FILES and isinstance(value, str | os.PathLike):
                yield Path(value)
            elif name in _HOOKS and isinstance(value, str) and ":" in value:
                yield from hooks.source_files(value, f"--{name}")
