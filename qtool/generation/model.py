"""The files of a generative model, taken together as one model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from qtool.data.stated import SideFiles
from qtool.errors import QtoolError
from qtool.files import StrPath
from qtool.generation.cache import ENCODER_STATES, can_feed, is_cache
from qtool.generation.settings import Settings, read_settings
from qtool.graph.load import ModelFile, load_model, spec_of
from qtool.signature import TensorSpec

_ENCODER = "encoder_model.onnx"
_MERGED, _FIRST, _LATER = (
    f"decoder_{x}.onnx" for x in ("model_merged", "model", "with_past_model")
)


@dataclass(frozen=True)
class Roles:
    """The names of the files. A merged decoder is both `first` and `later`."""

    first: str
    """Reads the prompt."""
    later: str
    """Takes each further token, with the cache."""
    encoder: str | None = None
    spare: tuple[str, ...] = ()
    """Separate decoders beside a merged one. Clients use them only when told to."""

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.first, self.later, self.encoder))))


@dataclass(frozen=True, kw_only=True)
class GenerativeModel(ModelFile):
    """`path` and `model` are those of the first decoder, and `files` those of all the parts."""

    roles: Roles
    by_name: Mapping[str, ModelFile]
    settings: Settings

    @property
    def parts(self) -> tuple[ModelFile, ...]:
        return tuple(self.by_name.values())

    @property
    def encoder(self) -> ModelFile | None:
        return self.by_name[self.roles.encoder] if self.roles.encoder else None

    @property
    def generates(self) -> Literal["continuation", "answer"]:
        return "answer" if self.encoder else "continuation"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those that the data fills. qtool fills the cache and the positions."""
        if self.encoder:
            return self.encoder.inputs
        ids = next(spec for spec in super().inputs if spec.name == "input_ids")
        return (replace(ids, shape=(None, None)),)

    @property
    def results(self) -> tuple[ir.Value, ...]:
        return (logits_of(self.model),)

    @cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(op_type for part in self.parts for op_type in part.op_types)

    @property
    def opener(self) -> Callable[[Path], ModelFile]:
        return partial(_open_copy, self.roles, self.settings)


def logits_of(model: ir.Model) -> ir.Value:
    outputs = model.graph.outputs
    return next((value for value in outputs if value.name == "logits"), outputs[0])


def open_model(path: StrPath, *, may_generate: bool = True) -> ModelFile:
    """A `GenerativeModel` if its folder and its inputs show it to be one."""
    is_folder = os.path.isdir(path)
    if is_folder and (found := _roles_in(Path(path))):
        home, roles = found
        model = _assembled(home, roles, read_settings(SideFiles.of_model(home / roles.first)))
        _check_inputs(model)
        return replace(model, folder=Path(path))
    file = load_model(path)
    files, names = SideFiles.of_model(file.path), [spec.name for spec in file.inputs]
    has_cache = "input_ids" in names and any(map(is_cache, names))
    is_whole = (
        has_cache and ENCODER_STATES not in names and not any(".encoder." in x for x in names)
    )
    if not (may_generate and is_whole and files.find("config.json", "genai_config.json")):
        return file
    if not is_folder and not all(map(can_feed, file.inputs)):
        return file
    name = file.path.name
    model = _joined(Roles(name, name), {name: file}, read_settings(files))
    _check_inputs(model)
    return replace(model, folder=file.folder)


def open_like(reference: ModelFile, path: StrPath) -> ModelFile:
    """A quantized version of `reference`, which needs no side files of its own."""
    if not isinstance(reference, GenerativeModel):
        return load_model(path)
    if os.path.isdir(path) and (found := _roles_in(Path(path))):
        return replace(_assembled(*found, reference.settings), folder=Path(path))
    file = load_model(path)
    if not any(is_cache(spec.name) for spec in file.inputs) or reference.encoder:
        raise QtoolError(
            f"{reference.folder or reference.path} generates text with a cache, and {path} is not "
            "laid out like it. Give the folder that `qtool quantize` made from it."
        )
    roles = Roles(file.path.name, file.path.name)
    return replace(_joined(roles, {roles.first: file}, reference.settings), folder=file.folder)


def _roles_in(folder: Path) -> tuple[Path, Roles] | None:
    """For Optimum's names of the parts. A folder with a model.onnx has no parts."""
    for home in (folder, folder / "onnx"):
        decoders = [name for name in (_MERGED, _FIRST, _LATER) if (home / name).is_file()]
        if (home / "model.onnx").is_file() or decoders in ([], [_LATER]):
            continue
        encoder = _ENCODER if (home / _ENCODER).is_file() else None
        if decoders[0] == _MERGED:
            return home, Roles(_MERGED, _MERGED, encoder, tuple(decoders[1:]))
        return home, Roles(_FIRST, decoders[-1], encoder)
    return None


def _open_copy(roles: Roles, settings: Settings, path: Path) -> ModelFile:
    if len(roles.used) == 1 and not roles.spare:
        roles = Roles(path.name, path.name)
    return _assembled(path.parent, roles, settings)


def _assembled(home: Path, roles: Roles, settings: Settings) -> GenerativeModel:
    names = (*roles.used, *roles.spare)
    return _joined(roles, {name: load_model(home / name) for name in names}, settings)


def _joined(roles: Roles, parts: Mapping[str, ModelFile], settings: Settings) -> GenerativeModel:
    first = parts[roles.first]
    files = tuple(dict.fromkeys(file for part in parts.values() for file in part.files))
    return GenerativeModel(
        first.path, first.model, files, roles=roles, by_name=parts, settings=settings
    )


def _check_inputs(model: GenerativeModel) -> None:
    for part in (model.by_name[name] for name in (model.roles.first, model.roles.later)):
        names = [spec.name for spec in part.inputs]
        if ENCODER_STATES in names and not model.encoder:
            raise QtoolError(f"{part.path} needs an encoder, and its folder has no {_ENCODER}.")
        unknown = [str(spec) for spec in part.inputs if not can_feed(spec)]
        if (
            unknown
            or "input_ids" not in names
            or len(spec_of(logits_of(part.model)).shape or "abc") != 3
        ):
            raise QtoolError(
                f"qtool cannot generate with {part.path}: it takes "
                f"{'; '.join(unknown) or 'no token ids, or gives no logits'}. Name that file in "
                "place of its folder, and give whole calls of it with --feeds."
            )
