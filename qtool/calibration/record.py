"""A calibration: the statistics of one model's tensors, and where they came from."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from qtool.calibration.correlations import Correlations
from qtool.calibration.digest import DIGEST_MODULUS, Sketch
from qtool.calibration.sensitivity import Sensitivities
from qtool.calibration.statistics import TensorStatistics
from qtool.data.dataset import Conventions
from qtool.errors import QtoolError
from qtool.notices import warn


@dataclass(frozen=True)
class Part:
    """One run over some data."""

    samples: int
    digest: int
    """The sum of the calls' hashes, so that shards add up to the digest of the whole."""
    shard: tuple[int, int] | None = None


@dataclass
class Calibration:
    model_sha256: str
    parts: list[Part] = field(default_factory=list)
    tensors: dict[str, TensorStatistics] = field(default_factory=dict)
    sketch: Sketch = field(default_factory=Sketch)
    fill: str | None = None
    """Such as "x = 0.0", where each input held one and the same value throughout."""
    conventions: Conventions = field(default_factory=Conventions)
    """How the data was read."""
    sensitivities: Sensitivities = field(default_factory=Sensitivities)
    correlations: Correlations = field(default_factory=Correlations)
    generative: bool = False
    """It is of a generative model as a whole, and serves only weights in blocks."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The largest sizes of each input. Empty, if the tensors between layers were not observed."""

    @property
    def samples(self) -> int:
        return sum(part.samples for part in self.parts)

    @property
    def data_digest(self) -> str:
        return f"{_total(self.parts).digest:064x}"

    def put_aside(self) -> None:
        """Move the histograms and sums to a temporary file, to be read from there as needed."""
        held = [(x, name) for x in self.tensors.values() for name in ("counts", "sums")]
        # With no room on the disk, they stay in memory.
        with suppress(OSError, ValueError), tempfile.TemporaryFile(prefix="qtool-") as file:
            file.writelines(getattr(x, name).tobytes() for x, name in held)
            file.flush()
            rest = np.asarray(np.memmap(file, np.int64, "c"))
            for statistics, name in held:
                array = getattr(statistics, name)
                setattr(statistics, name, rest[: array.size].reshape(array.shape))
                rest = rest[array.size :]

    def merge(self, other: "Calibration", source: str) -> None:
        """Take in `other`, which is used up; `source` names it in errors."""
        if (other.model_sha256, other.generative) != (self.model_sha256, self.generative):
            raise QtoolError(
                f"{source} was calibrated on another model than the files before it. "
                "Merge the calibrations of one model only."
            )
        own, others = self.conventions.features, other.conventions.features
        if own != others and set(own) == set(others):
            raise QtoolError(
                f"{source} read the table's columns in another order than the files before it. "
                "Calibrate each with the same --columns."
            )
        for part in other.parts:
            self._check_is_new(part, source)
        self.parts = _joined([*self.parts, *other.parts])
        self._add_samples(other)

    def extend(self, other: "Calibration") -> None:
        """Take in more samples of the same run. `other` is used up."""
        self.parts = [_total([*self.parts, *other.parts])]
        self._add_samples(other)

    def admit_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            pairs = zip_longest(shape, self.shapes.get(name, ()), fillvalue=0)
            self.shapes[name] = tuple(map(max, pairs))

    def warn_of_missing_shards(self) -> None:
        shards = [part.shard for part in self.parts if part.shard]
        if shards:
            warn(
                f"The calibration holds {len(shards)} of {shards[0][1]} shards. `qtool merge` "
                "joins it with the rest."
            )

    def check_is_varied(self) -> None:
        """Ranges found on one constant fit nothing else, and a check on it proves nothing."""
        if self.fill or (self.samples > 1 and len(self.sketch.hashes) == 1):
            how = f"{self.fill} throughout" if self.fill else f"{self.samples} equal samples"
            raise QtoolError(
                f"The calibration data is one constant ({how}). Calibrate on real samples, "
                "and check how they are read and prepared."
            )

    def _add_samples(self, other: "Calibration") -> None:
        if self.shapes and other.shapes:
            self.admit_shapes(other.shapes)
        else:
            self.shapes = {}
        self.sketch |= other.sketch
        self.sensitivities |= other.sensitivities
        self.correlations |= other.correlations
        self.conventions &= other.conventions
        self.fill = self.fill if self.fill == other.fill else None
        for name, statistics in other.tensors.items():
            if name in self.tensors:
                self.tensors[name].merge(statistics)
            else:
                self.tensors[name] = statistics

    def _check_is_new(self, part: Part, source: str) -> None:
        for own in self.parts:
            if bool(own.shard) != bool(part.shard):
                raise QtoolError(
                    f"{source} may repeat samples of the files before it: a shard cannot be merged "
                    "with a whole run or a complete set. Merge each set of shards by itself first."
                )
            if own.shard and part.shard and own.shard[1] != part.shard[1]:
                raise QtoolError(
                    f"{source} is one of {part.shard[1]} shards and an earlier file one of "
                    f"{own.shard[1]}, so their samples may overlap. Use one --shard count."
                )
            if own.shard == part.shard and (part.shard or own.digest == part.digest):
                what = f"shard {part.shard[0]}/{part.shard[1]}" if part.shard else "the samples"
                raise QtoolError(f"{source} repeats {what} of an earlier file. Leave it out.")


def _total(parts: Sequence[Part]) -> Part:
    return Part(sum(p.samples for p in parts), sum(p.digest for p in parts) % DIGEST_MODULUS)


def _joined(parts: list[Part]) -> list[Part]:
    """A complete set of shards becomes the part that a single run would have made."""
    if parts[0].shard and len(parts) == parts[0].shard[1]:
        return [_total(parts)]
    return sorted(parts, key=lambda part: (part.shard or (0, 0), part.digest))
