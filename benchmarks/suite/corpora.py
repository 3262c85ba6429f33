"""The suite's public data sets, as model feeds. docs/accuracy.md gives the folder layout."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from transformers import AutoTokenizer

from qtool.signature import Array, Feeds


@dataclass(frozen=True)
class Corpus:
    calibration: Feeds
    evaluation: Feeds
    labels: Array


def imagenet(folder: Path, mean: Sequence[float], std: Sequence[float], every: int = 1) -> Corpus:
    def feeds(files: Sequence[Path]) -> Feeds:
        images = np.empty((len(files), 3, 224, 224), np.float32)
        for image, file in zip(images, files, strict=True):
            square = ImageOps.fit(Image.open(file).convert("RGB"), (256, 256))
            pixels = np.asarray(ImageOps.crop(square, 16), np.float32) / 255
            image[:] = np.moveaxis((pixels - np.float32(mean)) / np.float32(std), 2, 0)
        return {"pixel_values": images}

    rows = _rows(folder / "imagenet/val/labels.csv")[::every]
    return Corpus(
        feeds(sorted(folder.glob("imagenet/calib/*.jpg"))),
        feeds([folder / "imagenet/val" / row["file"] for row in rows]),
        np.array([row["label"] for row in rows], np.int64),
    )


def sst2(folder: Path, repository: str) -> Corpus:
    parts = _rows(folder / "sst2/calib.tsv")[:128], _rows(folder / "sst2/dev.tsv")
    first, second = (_padded(repository, [row["sentence"] for row in rows], 64) for rows in parts)
    return Corpus(first, second, np.array([row["label"] for row in parts[1]], np.int64))


def stsb(folder: Path, repository: str) -> Corpus:
    """The two sentences of a pair are neighbours, and both carry its score."""
    parts = _rows(folder / "stsb/calib.tsv")[::4], _rows(folder / "stsb/test.tsv")[::2]
    texts = [[row[f"sentence{side}"] for row in rows for side in "12"] for rows in parts]
    first, second = (_padded(repository, text, 48, token_types=True) for text in texts)
    return Corpus(first, second, np.array([row["score"] for row in parts[1]], float).repeat(2))


def wikitext2(folder: Path, repository: str) -> Corpus:
    tokenizer = AutoTokenizer.from_pretrained(repository)

    def feeds(name: str, windows: int) -> Feeds:
        tokens = tokenizer.encode((folder / "wikitext2" / name).read_text("utf-8"))
        ids = np.array(tokens[: windows * 128], np.int64).reshape(windows, 128)
        return {"input_ids": ids, "attention_mask": np.ones(ids.shape, np.int64)}

    evaluation = feeds("test.txt", 96)
    return Corpus(feeds("calib.txt", 64), evaluation, evaluation["input_ids"])


def _rows(path: Path) -> list[dict[str, str]]:
    delimiter = "," if path.suffix == ".csv" else "\t"
    lines = path.read_text("utf-8").split("\n")
    return list(csv.DictReader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE))


def _padded(repository: str, texts: list[str], length: int, token_types: bool = False) -> Feeds:
    encoded = AutoTokenizer.from_pretrained(repository)(
        texts,
        max_length=length,
        padding="max_length",
        truncation=True,
        return_token_type_ids=token_types,
    )
    return {name: np.array(values, np.int64) for name, values in encoded.items()}
