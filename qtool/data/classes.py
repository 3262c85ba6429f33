"""Class names, and the model's output index for each."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qtool.data.conform import listing
from qtool.data.options import DataOptions
from qtool.data.request import ReadRequest
from qtool.data.stated import settings_in
from qtool.data.textfiles import folded, numbered_lines, read_json
from qtool.errors import QtoolError, suggestion

_NUMBERED_LINE = re.compile(r"(\d{1,9})[\s:,;]+(\S.*)")
_WORDNET_LINE = re.compile(r"(n\d{8})\s+(.*)")


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    origin: str
    inferred: tuple[str, ...] = ()

    def indices(self, labels: Mapping[str, str]) -> dict[str, int]:
        """The index of each label. `labels` also says where each was first seen."""
        exact: dict[str, set[int]] = defaultdict(set)
        loose: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(self.names):
            exact[name].add(index)
            for alias in _aliases(name):
                loose[folded(alias)].add(index)
        indices = {}
        for label, where in labels.items():
            found = exact.get(label) or loose.get(folded(label), set())
            if len(found) > 1:
                raise QtoolError(
                    f"{where}: {label!r} names the classes {sorted(found)} of {self.origin}. "
                    "Make the names distinct, or use the index."
                )
            if not found:
                raise QtoolError(
                    f"{where}: {label[:60]!r} is not a class of {self.origin}, which has "
                    f"{listing(self.names)}.{suggestion(label, self.names)} "
                    "Fix the label, or name the classes with --classes."
                )
            indices[label] = min(found)
        return indices

    def has_all(self, labels: Collection[str]) -> bool:
        return set(map(str.lower, labels)) <= set(map(str.lower, self.names))

    def matching(self, names: Sequence[str], where: str) -> list[int | None]:
        """For a data set's own list of classes, the model's index of each, or None if it has none.

        Where the lists are equally long and no name says otherwise, their order is the same.
        """
        own = [folded(name) for name in self.names]
        found = [own.index(x) if own.count(x := folded(name)) == 1 else None for name in names]
        in_order: list[int | None] = list(range(len(names)))
        if len(names) == len(own) and all(index in (None, i) for i, index in enumerate(found)):
            return in_order
        if len(set(found) - {None}) < min(len(names), len(own)):
            raise QtoolError(
                f"The {len(names)} classes of {where} ({listing(names, 3)}) do not match the "
                f"{len(own)} of {self.origin} ({listing(self.names, 3)}). Pass --classes with the "
                "data's names in the model's order."
            )
        return found


def known_classes(request: ReadRequest) -> Classes | None:
    """From --classes, or else from the model's metadata or its config.json."""
    options = request.options
    if options.classes is not None:
        classes = _given(options.classes, options.encoding)
        if request.score_widths and not request.fits_classes(len(classes.names)):
            raise QtoolError(
                f"{classes.origin} has {len(classes.names)} classes ({listing(classes.names, 3)}), "
                f"but the model scores {request.score_widths[0]}. List each class once, in the "
                "model's order, with no title."
            )
        return classes
    stated = request.stated
    if names := stated.class_labels or (stated.ultralytics and stated.ultralytics.names):
        return Classes(names, "the model", ("The class names are those that the model holds.",))
    for path in request.side_files.every("config.json"):
        settings = settings_in(path)
        if listed := settings.get("id2label") or settings.get("label_names"):
            inferred = f"The class names are those of {path}."
            classes = Classes(_json_names(listed, path), str(path), (inferred,))
            if request.fits_classes(len(classes.names)):
                return classes
    return None


def class_files(options: DataOptions) -> list[Path]:
    given = [Path(options.classes)] if isinstance(options.classes, str | os.PathLike) else []
    return list(filter(_is_file, given))


def _given(classes: object, encoding: str | None) -> Classes:
    if isinstance(classes, Sequence) and not isinstance(classes, str):
        return Classes(tuple(map(str, classes)), "--classes")
    path = Path(str(classes))
    is_list = "," in str(classes) or not re.search(r"[./\\]", str(classes))
    if is_list and not _is_file(path):
        return Classes(tuple(name.strip() for name in str(classes).split(",")), "--classes")
    if path.suffix.lower() == ".json":
        return Classes(_json_names(read_json(path), path), str(path))
    names = tuple(line for _, line in numbered_lines(path, encoding))
    numbered = [found for name in names if (found := _NUMBERED_LINE.fullmatch(name))]
    if len(numbered) == len(names):
        names = _in_order({found[1]: found[2] for found in numbered}, path)
    return Classes(names, str(path))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a long list of names is too long for a file name
        return False


def _json_names(content: object, path: Path) -> tuple[str, ...]:
    if isinstance(content, list):
        content = dict(enumerate(content))
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if not isinstance(content, dict):
        content = {}
    if all(isinstance(value, int) for value in content.values()):
        content = {index: name for name, index in content.items()}
    names = {
        str(key): " ".join(map(str, name)) if isinstance(name, list) else str(name)
        for key, name in content.items()
    }
    return _in_order(names, path)


def _in_order(names: Mapping[str, str], path: Path) -> tuple[str, ...]:
    if not names or set(names) != set(map(str, range(len(names)))):
        raise QtoolError(
            f"{path} does not give a class name for each index from 0 up. Write one name a line, "
            'a JSON list, or an "id2label" object.'
        )
    return tuple(names[str(index)] for index in range(len(names)))


def _aliases(name: str) -> list[str]:
    """ImageNet's lists read `n01440764 tench, Tinca tinca`, and folders use any part of that."""
    found = _WORDNET_LINE.fullmatch(name)
    words = found[2] if found else name
    return [name, words, words.split(",")[0], *([found[1]] if found else [])]
