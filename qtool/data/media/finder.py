"""Matching the names in a file of labels with the files of a folder."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence


class Finder:
    """Finds files by path, by the end of a longer path, or by name with or without extension."""

    def __init__(self, names: Sequence[str]) -> None:
        self._paths: dict[str, list[int]] = defaultdict(list)
        self._names: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(map(comparable, names)):
            name = posixpath.basename(path)
            self._paths[path].append(index)
            for key in {name, posixpath.splitext(name)[0], posixpath.splitext(path)[0]}:
                self._names[key].append(index)

    def find(self, cell: str) -> list[int]:
        parts = comparable(cell).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        by_path = next(filter(None, map(self._paths.get, endings)), None)
        return by_path or self._names.get("/".join(parts), [])


def comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()
