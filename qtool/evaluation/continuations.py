"""What both models write after the same prompt, for the report's page."""

from qtool.data.dataset import Dataset
from qtool.evaluation.results import ChangedSample, Scores, Texts
from qtool.generation.runner import Generator

_SHOWN = 3


def with_continuations(
    scores: Scores, dataset: Dataset, reference: Generator, quantized: Generator
) -> Scores:
    """For the samples that are listed first, which are the ones furthest from float."""

    def continued(sample: ChangedSample) -> ChangedSample:
        feeds = next(dataset.subset([sample.position]).batches(1)).feeds
        (prompt, before), (_, after) = (x.continuation(feeds) for x in (reference, quantized))
        return sample.model_copy(update={"texts": Texts(before, after, None, prompt)})

    listed = scores.changes.listed
    changes = scores.changes.model_copy(
        update={"listed": [*map(continued, listed[:_SHOWN]), *listed[_SHOWN:]]}
    )
    return scores.model_copy(update={"changes": changes})
