"""How the commands open data for a float model."""

from qtool.data.dataset import Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource, open_dataset
from qtool.evaluation.options import EvalOptions
from qtool.graph.load import ModelFile


def open_data_for(
    file: ModelFile,
    source: DataSource,
    data_options: DataOptions,
    running: EvalOptions,
    *,
    with_labels: bool = True,
    like: Dataset | None = None,
) -> Dataset:
    """`like` is the calibration's data, when `source` is the same command's evaluation data.

    The two are then read the same way, with their columns in the same order.
    """
    return open_dataset(
        source, file.inputs, data_options, outputs=file.outputs, with_labels=with_labels
    )
