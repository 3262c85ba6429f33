"""ONNX Runtime sessions, set up one way for the whole tool."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from qtool.errors import QtoolError, brief
from qtool.signature import Array


class OrtSession:
    """A model in ONNX Runtime, whose failures are `QtoolError`s that name `what` failed."""

    def __init__(
        self,
        model: Path | bytes,
        *,
        what: str = "the model",
        threads: int | None = None,
        op_libraries: Sequence[Path] = (),
        config: Mapping[str, str] | None = None,
        weights: Mapping[str, Array] | None = None,
        options: Any = None,
    ) -> None:
        """`weights` supplies, from memory, initializers that the model marks as external."""
        self._what = what
        options = options or ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or 0
        # Workers that spin between runs take cores from qtool's own kernels.
        for key, value in {"session.force_spinning_stop": "1", **(config or {})}.items():
            options.add_session_config_entry(key, value)
        try:
            for library in op_libraries:
                options.register_custom_ops_library(str(library))
            self._weights = [ort.OrtValue.ortvalue_from_numpy(w) for w in (weights or {}).values()]
            if weights:
                options.add_external_initializers(list(weights), self._weights)
            source = str(model) if isinstance(model, Path) else model
            self._session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no base class
            unknown_operator = "is not a registered function/op" in str(error)
            fix = " Load custom operators with --op-library." if unknown_operator else ""
            raise QtoolError(f"ONNX Runtime cannot load {what}: {brief(error)}{fix}") from error
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            outputs = self._session.run(None, dict(feeds))
        except Exception as error:
            raise QtoolError(
                f"ONNX Runtime cannot run {self._what}: {brief(error)} "
                "Check that the data suits the model."
            ) from error
        return dict(zip(self.output_names, outputs, strict=True))
