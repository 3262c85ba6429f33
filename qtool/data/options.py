"""How to read data. This module stays light, since `--help` imports it."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from qtool.errors import QtoolError, check_choice
from qtool.files import StrPath

Preset = Literal["imagenet", "inception", "clip", "yolo", "caffe"]
ChannelOrder = Literal["rgb", "bgr"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Pairs = Literal["joint", "separate"]
Decimal = Literal["point", "comma"]
Separator = Literal["comma", "semicolon", "tab", "bar", "space"]
Size = int | tuple[int, int]
"""One side, or height and width."""

CHOICES: dict[str, tuple[str, ...]] = {
    "preset": get_args(Preset),
    "channel_order": get_args(ChannelOrder),
    "interpolation": get_args(Interpolation),
    "pairs": get_args(Pairs),
    "decimal": get_args(Decimal),
    "separator": get_args(Separator),
}
MAX_TOKENS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Each field is the command-line option of the same name."""

    samples: int | None = None
    seed: int = 0
    feeds: bool = False
    loader: str | None = None
    padding: str | None = None

    labels: StrPath | None = None
    no_labels: bool = False
    classes: StrPath | Sequence[str] | None = None

    preset: Preset | None = None
    preprocessor: StrPath | None = None
    resize: Size | None = None
    crop: Size | None = None
    letterbox: bool = False
    interpolation: Interpolation | None = None
    bit_depth: int | None = None
    pixel_range: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    channel_order: ChannelOrder | None = None

    tokenizer: StrPath | None = None
    max_length: int | None = None
    pairs: Pairs | None = None

    columns: Sequence[str] | None = None
    label_column: str | None = None
    header: bool | None = None
    separator: Separator | None = None
    decimal: Decimal | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        # From Python, a list may be one bare item or any iterable.
        for field, item in (("mean", float), ("std", float), ("columns", str)):
            if (given := getattr(self, field)) is not None:
                many = isinstance(given, Iterable) and not isinstance(given, str)
                object.__setattr__(self, field, tuple(map(item, given if many else [given])))
        for field in ("resize", "crop"):
            if isinstance(given := getattr(self, field), Sequence):
                if len(given) != 2 or isinstance(given, str):
                    raise QtoolError(f"{_flag(field)} is one side, or (height, width).")
                object.__setattr__(self, field, tuple(given))
        if not all(map(math.isfinite, self.mean or ())):
            raise QtoolError(f"--mean must be finite, not {self.mean}.")
        for field in ("samples", "max_length", "resize", "crop", "pixel_range", "std"):
            value = getattr(self, field)
            values = value if isinstance(value, Sequence) else [] if value is None else [value]
            if not all(0 < number < math.inf for number in values):
                raise QtoolError(f"{_flag(field)} must be above 0, not {value}.")
        for field, choices in CHOICES.items():
            if (value := getattr(self, field)) is not None:
                check_choice(_flag(field), value, choices)
        if self.bit_depth not in (None, *range(1, 17)):
            raise QtoolError(f"--bit-depth must be from 1 to 16, not {self.bit_depth}.")
        if self.padding is not None and not re.fullmatch("none|.+=[01]", self.padding):
            raise QtoolError(f"--padding takes INPUT=0, INPUT=1 or none, not {self.padding!r}.")
        if (self.max_length or 0) > MAX_TOKENS:
            raise QtoolError(f"--max-length must be at most {MAX_TOKENS}.")


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
