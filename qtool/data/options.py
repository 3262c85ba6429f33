"""How to read data."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from qtool.errors import QtoolError
from qtool.options import Options, option

Preset = Literal["imagenet", "inception", "clip", "yolo", "caffe"]
ChannelOrder = Literal["rgb", "bgr"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Pairs = Literal["joint", "separate"]
Decimal = Literal["point", "comma"]
Separator = Literal["comma", "semicolon", "tab", "bar", "space"]
Size = int | tuple[int, int]
"""One side, or height and width."""

MAX_TOKENS = 1 << 20

_SIZE = {"separators": "xX,", "above": 0, "below": 1_000_000}
_data, _images, _audio, _text = (
    partial(option, section=title) for title in ("Data", "Images", "Audio", "Text and tables")
)


def _as_names(given: Any) -> Any:
    """A number may name a column or a class."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(map(str, given))
    return str(given) if isinstance(given, int) else given


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    samples: int | None = _data(None, "Use a seeded subset of N of the samples of --data.", above=0)
    seed: int = _data(0, "Another subset for --samples.")
    feeds: bool = _data(False, "Each file is one whole call of the model, and is never sliced.")
    loader: str | None = _data(None, "Read the data with your own function.", "MODULE:FUNCTION")
    padding: str | None = _data(
        None, "A mask's value at padding, or none. Default: by the model.", "INPUT=0|1"
    )
    labels: Path | None = _data(
        None, "The labels of images or clips: a table, a COCO file, or a folder of YOLO files."
    )
    no_labels: bool = _data(False, "Ignore the data's labels.")
    classes: str | Path | tuple[str, ...] | None = _data(
        None,
        "Class names in the model's order: a list, or a file.",
        "FILE|A,B",
        separators=",",
        prepare=_as_names,
    )

    preprocessor: Path | None = _data(
        None, "A Hugging Face preprocessor_config.json, or its folder. Default: the model's."
    )

    preset: Preset | None = _images(
        None, "How images are prepared, if the model does not say. Single options override it."
    )
    resize: Size | None = _images(
        None,
        "Resize the shorter side to N, or the image to HxW.",
        "N|HxW",
        **_SIZE,
    )
    crop: Size | None = _images(None, "Then keep the centre.", "N|HxW", **_SIZE)
    letterbox: bool = _images(False, "Fit the whole image in the input, and pad with grey.")
    interpolation: Interpolation | None = _images(
        None, "The filter of a resize. Default: bilinear."
    )
    bit_depth: int | None = _images(
        None, "How many bits of a 16-bit image are in use, such as 12.", at_least=1, at_most=16
    )
    pixel_range: float | None = _images(
        None, "Scale pixels to go from 0 to MAX. Default: 1.", "MAX", above=0
    )
    mean: tuple[float, ...] | None = _images(
        None, "Then subtract this from each of the model's channels.", "A,B,C", separators=","
    )
    std: tuple[float, ...] | None = _images(
        None, "Then divide by this.", "A,B,C", separators=",", above=0
    )
    channel_order: ChannelOrder | None = _images(
        None, "The model's order of colours. Default: rgb."
    )

    sample_rate: int | None = _audio(
        None,
        "Feed the plain waveform at this rate, for a model that has no preprocessor.",
        "HZ",
        at_least=1000,
        at_most=384_000,
    )

    tokenizer: Path | None = _text(
        None, "A Hugging Face tokenizer.json, or its folder. Default: the model's."
    )
    max_length: int | None = _text(
        None,
        "Cut and pad texts to N tokens. Default: the longest text.",
        above=0,
        at_most=MAX_TOKENS,
    )
    pairs: Pairs | None = _text(
        None, "Encode a pair's texts as one sample or two. Default: by the model."
    )
    columns: tuple[str, ...] | None = _text(
        None,
        "The text or feature columns, by name or from 1.",
        "A,B",
        separators=",",
        prepare=_as_names,
    )
    label_column: str | None = _text(None, "The column of labels or scores.", "NAME")
    header: bool | None = _text(
        None,
        "Whether a table has a header. Default: told from its rows.",
        flag="--header/--no-header",
    )
    separator: Separator | None = _text(
        None, "What separates a table's columns. Default: told from its rows."
    )
    decimal: Decimal | None = _text(
        None, "The table's decimal mark. Default: told from its numbers."
    )
    encoding: str | None = _text(None, "The encoding of text files. Default: utf-8.", "NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding is not None and not re.fullmatch("none|.+=[01]", self.padding):
            raise QtoolError(f"--padding takes INPUT=0, INPUT=1 or none, not {self.padding!r}.")
