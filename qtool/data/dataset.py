"""What every kind of data looks like to the rest of qtool."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from qtool.data.details import Detail, Hints, Shown
from qtool.signature import Array, Feeds


@dataclass(frozen=True)
class Batch:
    """One call of a model: feeds checked against its inputs and converted to their types."""

    feeds: Feeds
    names: tuple[str, ...]
    """One for each real sample: a file name or a row number. For a model with a fixed batch size,
    a last partial batch is filled with repeats, which have no name and no label."""
    labels: Array | list[Array] | None = None
    """Samples on axis 0; for detection, one array of (class, x1, y1, x2, y2) rows in input pixels
    for each sample."""
    token_mask: Array | None = None
    """For text, booleans [samples, tokens] that are false at padding."""
    whole_call: bool = False
    """The feeds are one sample and have no batch axis, so outputs must not be sliced."""
    details: tuple[Detail, ...] = ()
    """One for each real sample, or none."""
    given: Feeds | None = None
    """The sample as the user gave it, where qtool has made other feeds of it."""

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def rows_fed(self) -> int:
        """The size of the batch axis, with the repeats that fill a fixed batch."""
        return next((len(feed) for feed in self.feeds.values() if feed.ndim), self.count)

    def real_samples(self, x: Array) -> Array:
        """A tensor of this call, without those repeats."""
        fed = 1 if self.whole_call else self.rows_fed
        if fed <= self.count or not x.ndim or len(x) % fed:
            return x
        return x[: len(x) // fed * self.count]

    def real_tokens(self, x: Array, channel_axis: int | None) -> Array:
        """Drop padding from a tensor that has one row of channels for each token."""
        mask = self.token_mask
        if mask is None or channel_axis != -1 or mask.all() or not mask.any():
            return x
        if x.shape[:-1] not in (mask.shape, (mask.size,)):
            return x
        rows: Array = x.reshape(mask.size, -1)[mask.ravel()]
        return rows


@dataclass(frozen=True)
class Padding:
    """An input of shape [samples, tokens] that marks padding."""

    input: str
    value: int | None
    """0 or 1: what it holds at padding. With None, every position counts."""


@dataclass(frozen=True)
class Conventions:
    """Choices that must be the same for all the data of one model, so a calibration keeps them."""

    features: tuple[str, ...] = ()
    """The names of a table's feature columns, in the model's order."""
    bit_depth: int | None = None
    padding: Padding | None = None

    def __post_init__(self) -> None:
        if self.bit_depth not in (None, *range(1, 17)):
            raise ValueError("a bit depth is from 1 to 16")
        if self.padding and self.padding.value not in (None, 0, 1):
            raise ValueError("a mask is 0 or 1 at padding")

    def __or__(self, other: "Conventions") -> "Conventions":
        """These, with the other's where these say nothing."""
        return Conventions(**{name: x or getattr(other, name) for name, x in vars(self).items()})

    def __and__(self, other: "Conventions") -> "Conventions":
        """What both say."""
        return Conventions(**{n: x for n, x in vars(self).items() if x == getattr(other, n)})


class Dataset(ABC):
    """Samples in a fixed order, read as they are needed. It may be iterated many times."""

    class_names: tuple[str, ...] | None = None
    files: tuple[Path, ...] = ()
    """What is read, so that no output overwrites it. A folder stands for all that is in it."""
    settings: tuple[Path, ...] = ()
    """Those of `files` that say how to read the data, and are read only when it is opened."""
    conventions: Conventions = Conventions()
    inferred: tuple[str, ...] = ()
    """A sentence for each thing that qtool worked out for itself, such as the label column."""
    groups: Array | None = None
    """A number for each sample, which those that are scored together share: the texts of a pair,
    the documents of a query, or the windows of a question."""
    hints: Hints = Hints()

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def batches(self, size: int) -> Iterator[Batch]:
        """Up to `size` samples at a time; a model's fixed batch size overrides `size`."""

    @abstractmethod
    def subset(self, indices: Sequence[int]) -> "Dataset":
        """The samples at these ascending positions."""

    def show(self, position: int) -> Shown:
        return Shown()

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the samples and their labels, whatever their files are called."""
