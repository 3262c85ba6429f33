"""What a quantized model's folder takes over from the float model's, and what it may replace."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from qtool.data.folders import files_under, suffix_of
from qtool.data.stated import SideFiles
from qtool.errors import QtoolError, some_of
from qtool.files import FILE_BROWSERS_OWN, place_of
from qtool.graph.load import ModelFile, load_model

_WEIGHT_SUFFIXES = (
    *(".onnx", ".onnx_data", ".data", ".ort", ".safetensors", ".bin", ".pt", ".pth", ".ckpt"),
    *(".h5", ".keras", ".msgpack", ".ot", ".gguf", ".tflite", ".mlmodel", ".engine"),
)
_DATA_SUFFIXES = (".parquet", ".arrow")
_REPORT_ENDINGS = (".report.json", ".report.html")


def side_files(folder: Path, models: Sequence[ModelFile], others: Iterable[Path]) -> list[str]:
    """The relative names of what to copy: all but weights, hidden files and `others`.

    `others` are the files and folders that this run takes as data, or writes.
    """
    names = files_under(folder)
    own = [path for model in models for path in model.files]
    # A data folder that holds the model's folder says nothing about the files in that.
    skipped = set(map(_place, (*others, *own))) - {place_of(folder), *place_of(folder).parents}
    # These parts are loaded beside the ONNX file, so their own weights are needed.
    parts = {"language_model", *(path for path, _ in SideFiles((folder,)).modules() if path)}
    homes = {model.path.relative_to(folder).parts[0] for model in models}
    other_models = {_top(name) for name in names if _is_weights(name)} - parts - homes - {""}

    def is_copied(name: str) -> bool:
        if not skipped.isdisjoint((place := _place(folder / name), *place.parents)):
            return False
        if _top(name) in parts | other_models:
            return _top(name) in parts
        return not (_is_weights(name) or name.endswith((*_DATA_SUFFIXES, *_REPORT_ENDINGS)))

    return [name for name in names if is_copied(name) and (folder / name).is_file()]


def check_replaceable(folder: Path, models: Collection[str], copied: Collection[str]) -> list[Path]:
    """All that an output folder holds. Refuses one with anything that is not written again."""
    if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
        raise QtoolError(f"The output {folder} is a file or a link. Name a new folder.")
    held = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    ours = [folder / name for name in models if (folder / name).is_file()]
    try:
        earlier = [
            file for file in map(load_model, ours) if "qtool.plan" in file.model.metadata_props
        ]
    except QtoolError:
        earlier = []
    known = {path for file in earlier for path in file.files}
    known |= {folder / name for name in copied} if earlier else set()
    foreign = [path for path in held if path not in known and path.name not in FILE_BROWSERS_OWN]
    if foreign:
        names = some_of(sorted(path.relative_to(folder).as_posix() for path in foreign))
        raise QtoolError(
            f"The output folder {folder} is replaced as a whole, and it holds {names}, which "
            "qtool did not write for this model. Name a new or empty folder."
        )
    return held


def _place(path: Path) -> Path:
    """A file's own link is not followed: a cache links all equal files to one."""
    return place_of(path) if path.is_dir() else place_of(path.parent) / path.name


def _top(name: str) -> str:
    return PurePosixPath(name).parts[0] if "/" in name else ""


def _is_weights(name: str) -> bool:
    name = name.removesuffix(".index.json")
    return suffix_of(name) in _WEIGHT_SUFFIXES or ".onnx_data" in name
