"""Finding the model in a folder that Hugging Face's tools wrote."""

import re
from pathlib import Path

from qtool.errors import QtoolError, some_of

# The suffixes of the other precisions that hubs keep beside a float model.
_VARIANT = re.compile(r"_(quantized|q?u?int8.*|q4|q4f16|bnb4|fp16|O[1-4])$")


def model_in(folder: Path) -> Path:
    """`model.onnx` in the folder or in its `onnx/`, or else the only model there."""
    for path in (folder / "model.onnx", folder / "onnx" / "model.onnx"):
        if path.is_file():
            return path
    found = sorted(path for pattern in ("*.onnx", "onnx/*.onnx") for path in folder.glob(pattern))
    found = [path for path in found if not path.name.startswith(".")]
    found = [path for path in found if not _VARIANT.search(path.stem)] or found
    if len(found) > 1:
        names = some_of([path.relative_to(folder).as_posix() for path in found])
        raise QtoolError(f"The folder {folder} holds several models: {names}. Name one file.")
    if not found:
        raise QtoolError(
            f"The folder {folder} holds no .onnx file. Export the model first, as with "
            f"`optimum-cli export onnx -m {folder} EXPORTED`, and give that folder."
        )
    return found[0]
