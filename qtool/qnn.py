"""Qualcomm's NPU behind ONNX Runtime: the device where there is one, and else its simulator."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnxruntime as ort

from qtool.errors import QtoolError, brief

# The Snapdragon X Elite's. The simulator's own default is an older NPU, which has no float16.
_SIMULATED = {"soc_model": "60", "htp_arch": "73"}


def is_usable() -> bool:
    try:
        return bool(_devices())
    except QtoolError:
        return False


def is_simulated() -> bool:
    """Raises if neither the device nor the simulator can run here."""
    return all(found.device.type != ort.OrtHardwareDeviceType.NPU for found in _devices())


def use_npu(options: Any) -> None:
    """Sessions with these options run on the NPU all that it takes, and record what that is."""
    devices = _devices()
    import onnxruntime_qnn

    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    settings |= {"offload_graph_io_quantization": "0"} | (_SIMULATED if is_simulated() else {})
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(devices, settings)


@contextmanager
def without_chatter() -> Iterator[None]:
    """Qualcomm's library prints to the standard output, where `--json` must be alone."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@cache
def _devices() -> list[Any]:
    try:
        import onnxruntime_qnn
    except ImportError:
        raise QtoolError(
            'Qualcomm\'s NPU and its simulator need onnxruntime-qnn: pip install ".[qnn]"'
        ) from None
    name = onnxruntime_qnn.get_ep_name()
    try:
        if all(found.ep_name != name for found in ort.get_ep_devices()):
            ort.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise QtoolError(f"ONNX Runtime cannot load onnxruntime-qnn: {brief(error)}") from error
    devices = [found for found in ort.get_ep_devices() if found.ep_name == name]
    npus = [found for found in devices if found.device.type == ort.OrtHardwareDeviceType.NPU]
    if not npus and not (devices and platform.system() == "Linux"):
        raise QtoolError("This machine has no Qualcomm NPU, and its simulator needs x86-64 Linux.")
    return npus or devices
