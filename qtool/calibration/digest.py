"""Hashes by which the samples of a calibration are known again. Shards add up to the whole."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from qtool.data.dataset import Batch, Dataset
from qtool.notices import warn
from qtool.signature import Feeds

DIGEST_MODULUS = 1 << 256
SKETCH_SIZE = 256
# Enough that a million other samples hit a full sketch by chance once in 4,000 times.
SHORT_HASH_BYTES = 5


@dataclass(frozen=True)
class Sketch:
    """The lowest short hashes of some samples: a random choice of them, in any order of reading."""

    hashes: tuple[int, ...] = ()

    @classmethod
    def of(cls, short_hashes: Iterable[int]) -> "Sketch":
        return cls(tuple(sorted(set(short_hashes))[:SKETCH_SIZE]))

    @classmethod
    def from_text(cls, text: str) -> "Sketch":
        packed = base64.b64decode(text, validate=True)
        starts = range(0, len(packed), SHORT_HASH_BYTES)
        return cls.of(int.from_bytes(packed[i : i + SHORT_HASH_BYTES]) for i in starts)

    def as_text(self, most: int = SKETCH_SIZE) -> str:
        packed = b"".join(short.to_bytes(SHORT_HASH_BYTES) for short in self.hashes[:most])
        return base64.b64encode(packed).decode()

    def __or__(self, other: "Sketch") -> "Sketch":
        return Sketch.of(self.hashes + other.hashes)


def feeds_hash(feeds: Feeds) -> int:
    digest = hashlib.sha256()
    for name in sorted(feeds):
        feed = np.ascontiguousarray(feeds[name])
        digest.update(repr(feed.tolist()).encode() if feed.dtype.hasobject else feed.tobytes())
    return int.from_bytes(digest.digest())


def sample_hashes(batch: Batch) -> Iterator[int]:
    for row in range(batch.count):
        rows = slice(None) if batch.whole_call else slice(row, row + 1)
        yield feeds_hash({name: x[rows] if x.ndim else x for name, x in batch.feeds.items()})


def shortened(sample_hash: int) -> int:
    return sample_hash >> (256 - 8 * SHORT_HASH_BYTES)


def overlap_with_data(dataset: Dataset, seen: Dataset) -> str | None:
    """In words, how `dataset` repeats the samples of `seen`. None if it repeats none."""
    known = {sample for batch in seen.batches(1) for sample in sample_hashes(batch)}
    shared = sum(x in known for batch in dataset.batches(1) for x in sample_hashes(batch))
    return f"{shared} of its {len(dataset)} samples" if shared else None


def overlap_with_record(dataset: Dataset, sketch: Sketch, samples: int, digest: str) -> str | None:
    """The same from what a calibration recorded. Samples outside its sketch can go unnoticed."""
    if not sketch.hashes and len(dataset) != samples:
        return None
    known, shared, total = set(sketch.hashes), 0, 0
    for batch in dataset.batches(1):
        shared += sum(shortened(sample) in known for sample in sample_hashes(batch))
        total += feeds_hash(batch.feeds)
    if f"{total % DIGEST_MODULUS:064x}" == digest:
        return f"all of its {len(dataset)} samples"
    bound = "at least " if len(known) < samples else ""
    return f"{bound}{shared} of its {len(dataset)} samples" if shared else None


def is_held_out(overlap: str | None) -> bool:
    """Whether there is no overlap. If there is one, the user is told."""
    if overlap:
        warn(
            f"The evaluation data is not held out: the calibration saw {overlap}. Evaluate on "
            "samples that it did not see."
        )
    return overlap is None
