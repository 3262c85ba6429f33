"""Hugging Face's description of how images or clips are prepared."""

from pathlib import Path
from typing import TypeVar

import pydantic

from qtool.data.request import ReadRequest
from qtool.data.stated import SideFiles, settings_in
from qtool.data.textfiles import read_json
from qtool.errors import QtoolError

_Settings = TypeVar("_Settings", bound=pydantic.BaseModel)

# A processor's file holds one section for each of its parts.
_SECTIONS = ("image_processor", "feature_extractor", "audio_processor")


def given_preprocessor(request: ReadRequest) -> Path | None:
    given = request.options.preprocessor
    if given and given.is_dir():
        return preprocessor_among(SideFiles((given,))) or given / "preprocessor_config.json"
    return given


def preprocessor_among(files: SideFiles) -> Path | None:
    for path in files.every("processor_config.json", "preprocessor_config.json"):
        if path.name.startswith("pre") or settings_in(path).keys() & _SECTIONS:
            return path
    return None


def read_preprocessor(path: Path, kind: type[_Settings]) -> _Settings:
    content = read_json(path)
    if isinstance(content, dict):
        content = next((content[name] for name in _SECTIONS if name in content), content)
    return validated(content, kind, path)


def validated(content: object, kind: type[_Settings], path: Path) -> _Settings:
    try:
        return kind.model_validate(content)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"][:3])) or "the file"
        found = "missing" if fault["type"] == "missing" else f"{fault['input']!r:.60}"
        # pydantic would name the class that was to hold the object.
        why = "It should hold keys with values" if fault["type"] == "model_type" else fault["msg"]
        raise QtoolError(f"{path}: {key} is {found}. {why}.") from error
