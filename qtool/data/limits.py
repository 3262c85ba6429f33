"""Sizes past which a data file is refused. They are far above real use."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from qtool.errors import QtoolError

MAX_SAMPLES = 10**9
MAX_ARRAY_BYTES = 4 << 30
"""Of what must be read whole: one sample, one --feeds array, or an array in Fortran order."""
MAX_EXPANSION = 200
"""How many times its own size an archive may unpack to, once that passes FREE_EXPANSION_BYTES."""
FREE_EXPANSION_BYTES = 1 << 30
MAX_IMAGE_PIXELS = 1 << 27
MAX_AUDIO_SECONDS = 3600
MAX_AUDIO_VALUES = 1 << 29


def check_expansion(path: Path, members: Sequence[zipfile.ZipInfo], fix: str) -> None:
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise QtoolError(f"{path} uses a compression that NumPy does not write. {fix}")
    check_unpacked(path, sum(member.file_size for member in members), fix)


def check_unpacked(path: Path, unpacked: int, fix: str) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * path.stat().st_size):
        raise QtoolError(
            f"{path} unpacks to {unpacked >> 30} GiB, over the limit of {MAX_EXPANSION} "
            f"times its size. {fix}"
        )


def check_pixels(where: str, size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise QtoolError(
            f"{where} needs {size[0]}x{size[1]} pixels; the limit is {MAX_IMAGE_PIXELS:,}. "
            "Shrink or remove it."
        )
