"""Telling a fault in the user's model or data from a bug in the engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir

from qtool.errors import QtoolError, brief, raise_if_out_of_memory
from qtool.graph.limits import OverLimit
from qtool.graph.load import load_model
from qtool.resources import ALL_CORES, Resources


class EngineBug(RuntimeError):
    """The engine failed at something that ONNX Runtime does."""


def blame(
    error: Exception,
    model: Path | ir.Model,
    resources: Resources = ALL_CORES,
    feeds: Mapping[str, Any] | None = None,
) -> NoReturn:
    """Let ONNX Runtime load the same model, and run any `feeds`. If it can, the bug is ours."""
    raise_if_out_of_memory(error)
    if isinstance(error, OverLimit | OSError):
        raise error
    from qtool.graph.save import open_in_ort  # most runs never need ONNX Runtime

    try:
        model = load_model(model).model if isinstance(model, Path) else model
        session = open_in_ort(model, resources=resources, optimise=False)
        if feeds is not None:
            session.run(feeds)
    except QtoolError as refusal:
        if isinstance(error, QtoolError):
            raise error from None
        raise refusal from error
    did = "loads this model" if feeds is None else "runs this model on these inputs"
    raise EngineBug(
        f"ONNX Runtime {did}, but qtool's engine fails: {type(error).__name__}: {brief(error)}"
    ) from error
