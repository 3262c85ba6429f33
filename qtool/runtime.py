"""ONNX Runtime sessions, set up one way for the whole tool."""

import ctypes
import math
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort

from qtool import qnn
from qtool.errors import QtoolError, brief, raise_if_out_of_memory
from qtool.resources import ALL_CORES, Device, Resources
from qtool.signature import Array

_CUDA = "CUDAExecutionProvider"
_BFLOAT16, _BFLOAT16_CODE = "tensor(bfloat16)", 16
_GPU_FIX = 'pip uninstall onnxruntime && pip install "onnxruntime-gpu[cuda,cudnn]"'


def gpu_problem() -> str | None:
    """Why float models cannot run on a GPU, or None if ONNX Runtime was built for one."""
    if _CUDA in ort.get_available_providers():
        return None
    return f"This ONNX Runtime is built without CUDA. For an NVIDIA GPU, run: {_GPU_FIX}"


def _providers(device: Device) -> list[Any]:
    if device == "cpu":
        return ["CPUExecutionProvider"]
    if problem := gpu_problem():
        raise QtoolError(problem)
    ort.preload_dlls()
    # TF32 keeps 10 bits of each factor, too few for a reference; timed choices vary between runs.
    exact = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    return [(_CUDA, exact), "CPUExecutionProvider"]


class OrtSession:
    """A model in ONNX Runtime, whose failures are `QtoolError`s that name `what` failed.

    NumPy has no bfloat16, so such inputs and outputs are float32 arrays.
    """

    def __init__(
        self,
        model: Path | bytes,
        *,
        what: str = "the model",
        resources: Resources = ALL_CORES,
        config: Mapping[str, str] | None = None,
        weights: Mapping[str, Array] | None = None,
        options: Any = None,
        optimise: bool = True,
        keep_memory: bool = True,
        on_npu: bool = False,
    ) -> None:
        """`weights` supplies, from memory, initializers that the model marks as external."""
        self._what = what
        providers = None if on_npu else _providers(resources.device)
        options = options or ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = resources.threads or 0
        if not keep_memory:  # between runs
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Workers that spin between runs take cores from qtool's own kernels.
        for key, value in {"session.force_spinning_stop": "1", **(config or {})}.items():
            options.add_session_config_entry(key, value)
        if on_npu:
            qnn.use_npu(options)
        try:
            for library in resources.op_libraries:
                options.register_custom_ops_library(str(library))
            self._weights = [ort.OrtValue.ortvalue_from_numpy(w) for w in (weights or {}).values()]
            if weights:
                options.add_external_initializers(list(weights), self._weights)
            source = str(model) if isinstance(model, Path) else model
            with qnn.without_chatter() if on_npu else nullcontext():
                self._session = ort.InferenceSession(
                    source, options, providers=providers, enable_fallback=False
                )
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise_if_out_of_memory(error)
            unknown_operator = "is not a registered function/op" in str(error)
            fix = " Load custom operators with --op-library." if unknown_operator else ""
            raise QtoolError(f"ONNX Runtime cannot load {what}: {brief(error)}{fix}") from error
        # ONNX Runtime only logs that CUDA did not start, and goes on without it.
        if resources.device == "gpu" and _CUDA not in self._session.get_providers():
            raise QtoolError(
                f"ONNX Runtime cannot start CUDA. Check the driver, then run: {_GPU_FIX}"
            )
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]
        ports = (*self._session.get_inputs(), *self._session.get_outputs())
        self._bfloat16 = {port.name for port in ports if port.type == _BFLOAT16}

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            outputs = (
                self._run_with_bfloat16(feeds)
                if self._bfloat16
                else self._session.run(None, dict(feeds))
            )
        except Exception as error:
            raise_if_out_of_memory(error)
            raise QtoolError(
                f"ONNX Runtime cannot run {self._what}: {brief(error)} "
                "Check that the data suits the model."
            ) from error
        return dict(zip(self.output_names, outputs, strict=True))

    def nodes_on_cpu(self) -> set[str]:
        """Of a session `on_npu`."""
        parts = self._session.get_provider_graph_assignment_info()
        return {node.name for x in parts if x.ep_name.startswith("CPU") for node in x.get_nodes()}

    def _run_with_bfloat16(self, feeds: Mapping[str, Array]) -> list[Array]:
        values = {
            name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(_narrowed(x), _BFLOAT16_CODE)
            if name in self._bfloat16
            else ort.OrtValue.ortvalue_from_numpy(np.asarray(x, order="C"))
            for name, x in feeds.items()
        }
        outputs = self._session.run_with_ort_values(None, values)
        return [_widened(y) if y.data_type() == _BFLOAT16 else y.numpy().copy() for y in outputs]


def _narrowed(values: Array) -> Array:
    """The bits of the nearest bfloat16 numbers."""
    return np.asarray(values, ml_dtypes.bfloat16, order="C").view(np.uint16)


def _widened(value: Any) -> Array:
    content = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
    return np.frombuffer(content, ml_dtypes.bfloat16).astype(np.float32).reshape(value.shape())
