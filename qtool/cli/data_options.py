"""The options that say how to read `--data`."""

import re
from collections.abc import Callable
from typing import Any

import click

from qtool.cli.options import PATH, Decorator, SectionOption, grouped
from qtool.data.options import CHOICES, DataOptions, Size


class CommaList(click.ParamType):  # type: ignore[type-arg]
    """`a,b,c` on the command line, or a list in a config file."""

    name = "list"

    def __init__(self, item: Callable[[str], Any], example: str) -> None:
        self._item = item
        self._example = example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items = value.split(",") if isinstance(value, str) else value
        try:
            return tuple(self._item(str(item).strip()) for item in items)
        except ValueError:
            self.fail(f"{value!r} is not a list such as {self._example}.", param, ctx)


class ImageSize(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Size:
        text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        found = re.fullmatch(r"(\d{1,6})(?:[x,](\d{1,6}))?", text.strip().lower())
        if not found:
            self.fail(f"{value!r} is not a size such as 224 or 480x640 (height first).", param, ctx)
        return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def _section(title: str, *rows: tuple[str, Any, str]) -> list[Decorator]:
    """Each row is `--flag METAVAR`, a type and the help. No type means a switch or a choice."""
    options: list[Decorator] = []
    for usage, kind, text in rows:
        flag, _, metavar = usage.partition(" ")
        choices = CHOICES.get(flag[2:].replace("-", "_"))
        settings: dict[str, Any] = {"type": kind, "metavar": metavar}
        if kind is None:
            choice = choices and click.Choice(choices, case_sensitive=False)
            settings = {"type": choice} if choice else {"is_flag": True}
            if "/" in flag:  # neither of the two is the default
                settings["default"] = None
        options.append(click.option(flag, cls=SectionOption, section=title, help=text, **settings))
    return options


_NUMBERS = CommaList(float, "0.485,0.456,0.406")

data_options = grouped(
    "data_options",
    DataOptions,
    *_section(
        "Data",
        ("--samples N", int, "Use a seeded subset of N of the samples of --data."),
        ("--seed N", int, "Another subset for --samples. Default: 0."),
        ("--feeds", None, "Each file is one whole call of the model, and is never sliced."),
        ("--loader MODULE:FUNCTION", str, "Read the data with your own function."),
        ("--padding INPUT=0|1", str, "A mask's value at padding, or none. Default: by the model."),
        ("--labels PATH", PATH, "Images' labels: a table, or a folder of YOLO files."),
        ("--no-labels", None, "Ignore the data's labels."),
        ("--classes FILE|A,B", str, "Class names in the model's order: a list, or a file."),
    ),
    *_section(
        "Images",
        ("--preset", None, "A usual preprocessing. The options below override it."),
        ("--preprocessor PATH", PATH, "A Hugging Face preprocessor_config.json, or its folder."),
        ("--resize N|HxW", ImageSize(), "Resize the shorter side to N, or the image to HxW."),
        ("--crop N|HxW", ImageSize(), "Then keep the centre."),
        ("--letterbox", None, "Fit the whole image in the input, and pad with grey."),
        ("--interpolation", None, "The filter of a resize. Default: bilinear."),
        ("--bit-depth N", int, "How many bits of a 16-bit image are in use, such as 12."),
        ("--pixel-range MAX", float, "Scale pixels to go from 0 to MAX. Default: 1."),
        ("--mean A,B,C", _NUMBERS, "Then subtract this from each of the model's channels."),
        ("--std A,B,C", _NUMBERS, "Then divide by this."),
        ("--channel-order", None, "The model's order of colours. Default: rgb."),
    ),
    *_section(
        "Text and tables",
        ("--tokenizer PATH", PATH, "A Hugging Face tokenizer.json, or its folder."),
        ("--max-length N", int, "Cut and pad texts to N tokens. Default: the longest text."),
        ("--pairs", None, "Encode a pair's texts as one sample or two. Default: by the model."),
        ("--columns A,B", CommaList(str, "a,b"), "The text or feature columns, by name or from 1."),
        ("--label-column NAME", str, "The column of labels or scores."),
        (
            "--header/--no-header",
            None,
            "Whether a table has a header. Default: told from its rows.",
        ),
        ("--separator", None, "What separates a table's columns. Default: told from its rows."),
        ("--decimal", None, "The table's decimal mark. Default: told from its numbers."),
        ("--encoding NAME", str, "The encoding of text files. Default: utf-8."),
    ),
)
