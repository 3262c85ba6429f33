"""The files that a command's options name, so that no output replaces one."""

from collections.abc import Iterator
from pathlib import Path

from qtool import hooks
from qtool.options import Options, options_of


def named_files(*groups: Options) -> Iterator[Path]:
    for group in groups:
        for name, declared in options_of(type(group)).items():
            given = getattr(group, name)
            for value in given if declared.is_repeatable else [given]:
                if isinstance(value, Path) and name != "save_plan":
                    yield value
                elif isinstance(value, str) and name == "classes":
                    yield Path(value)
                elif isinstance(value, str) and name in ("loader", "metric") and ":" in value:
                    yield from hooks.source_files(value, declared.flag)
