"""The files of a folder, in an order that is the same on every system."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from qtool.errors import QtoolError


def files_under(folder: Path) -> list[str]:
    """Relative names with forward slashes, sorted, without hidden files."""
    return sorted(_walk(folder, "", frozenset()), key=natural_order)


def natural_order(name: str) -> tuple[list[str], str]:
    """Sorts `2` before `10`."""
    name = unicodedata.normalize("NFC", name)
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(24), name).split("/"), name


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _walk(folder: Path, prefix: str, parents: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in parents:  # a link that leads back up
        return
    try:
        entries = [(entry.name, entry.is_dir()) for entry in os.scandir(folder)]
    except OSError as error:
        raise QtoolError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    for name, is_folder in entries:
        if name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir"):
            continue
        if is_folder:
            yield from _walk(folder / name, f"{prefix}{name}/", parents | {real})
        else:
            yield prefix + name
