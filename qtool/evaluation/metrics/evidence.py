"""What is known of a model and its data before the data is run through."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from qtool.data.dataset import Dataset
from qtool.evaluation.samples import Outputs, Sample, split
from qtool.graph.load import ModelFile
from qtool.signature import Array, Feeds

_SCAN_BATCH = 16


@dataclass(frozen=True)
class Evidence:
    model: ModelFile
    sample: Sample
    """The first sample, with the float model's outputs."""
    labels: list[Array]
    """Of a few samples from all over the data, in twos; empty if it has none."""
    dataset: Dataset
    run: Callable[[Feeds], Outputs]
    """The float model."""

    def has_label(self, value: int) -> bool:
        """Reads on through the data only while it has not found one."""
        if any((label == value).any() for label in self.labels):
            return True
        batches = (batch.labels for batch in self.dataset.batches(_SCAN_BATCH))
        return any(np.any(np.asarray(labels) == value) for labels in batches)

    def telling_sample(self, output: str) -> Sample:
        """The first whose output is not empty or all zero, as a detector's is for a bare image."""
        if self.sample.reference[output].any():
            return self.sample
        for batch in self.dataset.batches(1):
            outputs = self.run(batch.feeds)
            for sample in split(batch, count(), outputs, outputs):
                if sample.reference[output].any():
                    return sample
        return self.sample
