"""Options from `qtool.toml`, or from `[tool.qtool]` in `pyproject.toml`."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from qtool.cli.options import Separated
from qtool.errors import QtoolError, brief, suggestion

VERSION = 1
_NOT_KEYS = ("config", "no-config", "help", "help-all")


def find_config(start: Path) -> Path | None:
    """In this folder, or above it inside the same git repository."""
    folders = [start, *start.parents]
    root = next((i for i, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    for folder in folders[: root + 1]:
        if (path := folder / "qtool.toml").is_file():
            return path
        path = folder / "pyproject.toml"
        # Another tool's broken pyproject.toml is not ours to refuse.
        if path.is_file() and b"qtool" in path.read_bytes() and _our_table(path) is not None:
            return path
    return None


def defaults_from(
    path: Path, ctx: click.Context, commands: Mapping[str, click.Command]
) -> dict[str, Any]:
    """The running command's defaults. Every key is checked, also those of other commands."""
    table = _our_table(path)
    if table is None:
        raise QtoolError(f"{path} has no [tool.qtool] table.")
    version = table.pop("version", VERSION)
    if str(version) != str(VERSION):
        raise QtoolError(
            f"{path} has version = {version!r}, and this qtool reads version = {VERSION}. "
            "Correct it, or upgrade qtool."
        )
    known = {name: dict(_keys(command)) for name, command in commands.items()}
    sections = {name: value for name, value in table.items() if isinstance(value, dict)}
    shared = {key: value for key, value in table.items() if key not in sections}
    _check_keys(shared, [key for keys in known.values() for key in keys], str(path))
    for name, section in sections.items():
        if name not in known:
            raise QtoolError(
                f"{path} has a table [{name}], which is not a command.{suggestion(name, known)}"
            )
        _check_keys(section, list(known[name]), f"{path}, under [{name}],")
    options = known[str(ctx.command.name)]
    defaults: dict[str, Any] = {}
    for key, value in (*shared.items(), *sections.get(str(ctx.command.name), {}).items()):
        if option := options.get(_dashed(key)):
            try:
                defaults |= _default(option, _dashed(key), value, path.parent, ctx)
            except click.BadParameter as error:
                raise QtoolError(f"{path}: {key}: {error.message}") from error
            except ValueError as error:
                raise QtoolError(
                    f"{path}: {key}: {value!r} cannot be a path here ({brief(error)}). "
                    "Rename it, or use a UTF-8 locale."
                ) from error
    return defaults


def _our_table(path: Path) -> dict[str, Any] | None:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise QtoolError(f"Cannot read the config {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise QtoolError(
            f"{path} is not valid TOML in UTF-8: {brief(error)}. "
            "Text needs quotes, and a Windows path needs single quotes or forward slashes."
        ) from error
    tools = document.get("tool")
    table = tools.get("qtool") if isinstance(tools, dict) else None
    if path.name == "pyproject.toml" or document.keys() == {"tool"}:
        return table if isinstance(table, dict) else None
    return document


def _keys(command: click.Command) -> Iterator[tuple[str, click.Option]]:
    for option in command.params:
        if isinstance(option, click.Option):
            for flag in (*option.opts, *option.secondary_opts):
                if flag.startswith("--") and flag[2:] not in _NOT_KEYS:
                    yield flag[2:], option


def _dashed(key: str) -> str:
    return key.replace("_", "-")


def _check_keys(table: Mapping[str, Any], known: list[str], where: str) -> None:
    for key in table:
        if _dashed(key) not in known:
            near = suggestion(key.lower(), known) or " Keys are the long options of `--help`."
            raise QtoolError(f"{where} has the unknown key {key!r}.{near}")


def _default(
    option: click.Option, key: str, value: Any, folder: Path, ctx: click.Context
) -> dict[str, Any]:
    name = str(option.name)
    if option.is_flag:
        if not isinstance(value, bool):
            raise click.BadParameter(f"write true or false without quotes, not {value!r}.")
        return {name: not value if f"--{key}" in option.secondary_opts else value}
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool | dict | list) or item == "" for item in items):
        raise click.BadParameter(f"write text or a number, not {value!r}.")
    # As text, so that a value means what it means on the command line: 2.5 is no integer.
    texts = [_anchored(option, str(item), folder) for item in items]
    result: Any
    if option.multiple:
        result = texts
    elif not isinstance(value, list):
        result = texts[0]
    elif isinstance(option.type, Separated):
        result = texts
    elif name == "classes":
        result = ",".join(map(str, items))
    else:
        raise click.BadParameter("write one value, not a list.")
    option.type_cast_value(ctx, result)
    return {name: result}


def _anchored(option: click.Option, text: str, folder: Path) -> str:
    """Paths count from the config file's folder."""
    if isinstance(option.type, click.Path) or (option.name == "classes" and "," not in text):
        return str(folder / os.path.expanduser(text))
    file, _, function = text.rpartition(":")
    return f"{folder / file}:{function}" if file.endswith(".py") else text
