"""Users' text files as lines, and the forms in which their words are compared."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qtool.errors import QtoolError, brief


def lines_of(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Lines ending in a newline alone, without a byte-order mark and with accents composed."""
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            for line in file:
                yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
    except UnicodeError as error:
        raise QtoolError(
            f"{path} is not {encoding or 'UTF-8'} text ({brief(error, 100)}). Save it as UTF-8, "
            "or name a data file's encoding, such as --encoding utf-16 or --encoding cp1252."
        ) from error
    except LookupError as error:
        raise QtoolError(f"--encoding {encoding} is not a known text encoding.") from error
    except OSError as error:
        raise QtoolError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def numbered_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped."""
    for number, line in enumerate(lines_of(path, encoding), 1):
        if line := line.strip():
            yield number, line


def read_json(path: Path, encoding: str | None = None) -> Any:
    return parse_json("".join(lines_of(path, encoding)), str(path))


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        # In JSON Lines, `where` has the line and the parser would always say line 1.
        fault = brief(error) if "\n" in text else brief(error).replace("line 1 ", "")
        raise QtoolError(f"{where} is not valid JSON: {fault}. Fix it there.") from error


def folded(name: str) -> str:
    """A column or class name without its case, its spacing or its kind of separator."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
