"""Making room between the steps of a job on a large model."""

import ctypes
import gc
import platform

LARGE_MODEL_BYTES = 1 << 30
_WORTH_RELEASING_BYTES = 1 << 28


def release_memory(model_bytes: int) -> None:
    """glibc keeps what is freed in the middle of its heap, which after a step can be a gigabyte."""
    if model_bytes < _WORTH_RELEASING_BYTES:
        return
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
