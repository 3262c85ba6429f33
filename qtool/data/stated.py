"""What a model says about itself, in its metadata and in the files of its folder."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from qtool.data.textfiles import read_json

_TELLING_FILES = (
    "genai_config.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_SIDE_FILES = (
    *_TELLING_FILES,
    "chat_template.jinja",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
    "vocab.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class SideFiles:
    """The files that Hugging Face keeps beside a model. The first folder that has one wins."""

    folders: tuple[Path, ...] = ()

    @classmethod
    def of_model(cls, model: Path) -> "SideFiles":
        """A model in `onnx/` may have its files there or in the folder above."""
        above = [model.parent.parent] if model.parent.name == "onnx" else []
        return cls(tuple(filter(_is_model_folder, [model.parent, *above])))

    def after(self, *given: Path | None) -> "SideFiles":
        """With the folders of these files, or these folders, searched first."""
        folders = (path if path.is_dir() else path.parent for path in given if path)
        return SideFiles(tuple(dict.fromkeys((*folders, *self.folders))))

    def every(self, *names: str) -> list[Path]:
        paths = (folder / name for folder in self.folders for name in names)
        return [path for path in paths if path.is_file()]

    def find(self, *names: str) -> Path | None:
        return next(iter(self.every(*names)), None)

    def settings(self, name: str) -> dict[str, Any]:
        return settings_in(self.find(name))

    def modules(self) -> list[tuple[str, str]]:
        """The folder and the kind of each step of a sentence-transformers model."""
        path = self.find("modules.json")
        listed = read_json(path) if path else []
        steps = [x for x in listed if isinstance(x, dict)] if isinstance(listed, list) else []
        return [(str(x.get("path")), str(x.get("type")).rpartition(".")[2]) for x in steps]

    @property
    def files(self) -> list[Path]:
        """All that qtool may read."""
        return self.every(*_SIDE_FILES)


def settings_in(path: Path | None) -> dict[str, Any]:
    """The JSON object in a file that need not exist."""
    content = read_json(path) if path and path.is_file() else None
    return content if isinstance(content, dict) else {}


def _is_model_folder(folder: Path) -> bool:
    """Many programs have a config.json of their own."""
    if any((folder / name).is_file() for name in _TELLING_FILES):
        return True
    with suppress(OSError):
        config = (folder / "config.json").read_bytes()
        return any(key in config for key in (b'"model_type"', b'"pretrained_cfg"'))
    return False


@dataclass(frozen=True)
class Ultralytics:
    """The metadata of a model that Ultralytics exported."""

    task: str
    """detect, segment, pose, obb or classify."""
    names: tuple[str, ...]
    size: tuple[int, int] | None
    is_detr: bool
    is_filtered: bool
    """The model has removed duplicate boxes itself."""

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> "Ultralytics | None":
        names, size, arguments = (_literal(metadata.get(key)) for key in ("names", "imgsz", "args"))
        if isinstance(names, list):
            names = dict(enumerate(names))
        if not isinstance(names, dict) or not names or set(names) != set(range(len(names))):
            return None
        if "stride" not in metadata and "task" not in metadata:
            return None
        is_size = isinstance(size, list | tuple) and len(size) == 2
        is_size = is_size and all(isinstance(side, int) and side > 0 for side in size)
        head = metadata.get("head") or metadata.get("description", "")
        has_nms = isinstance(arguments, dict) and bool(arguments.get("nms"))
        return cls(
            task=metadata.get("task", "detect"),
            names=tuple(str(names[index]) for index in range(len(names))),
            size=(size[0], size[1]) if is_size else None,
            is_detr="rtdetr" in head.lower().replace("-", ""),
            is_filtered=has_nms or metadata.get("end2end") == "True",
        )


def _literal(text: str | None) -> Any:
    try:
        return ast.literal_eval(text or "None")
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return None


@dataclass(frozen=True)
class Stated:
    side_files: SideFiles = SideFiles()
    class_labels: tuple[str, ...] = ()
    """The labels that a scikit-learn classifier gives, in the order of its scores."""
    ultralytics: Ultralytics | None = None
    generates: Literal["continuation", "answer"] | None = None
    """As `ModelFile.generates`."""
