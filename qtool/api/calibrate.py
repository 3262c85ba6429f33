"""`qtool.calibrate`: what a model's tensors look like on some data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qtool.api.keywords import gather
from qtool.calibration.collect import Collector
from qtool.calibration.file import write_calibration
from qtool.calibration.record import Calibration
from qtool.data.dataset import Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource, open_dataset
from qtool.errors import QtoolError
from qtool.files import StrPath, check_output
from qtool.graph.load import load_model
from qtool.graph.normalise import normalise


def calibrate(
    model: StrPath,
    data: DataSource,
    output: StrPath | None = None,
    *,
    shard: tuple[int, int] | None = None,
    threads: int | None = None,
    op_libraries: Sequence[StrPath] = (),
    **options: Any,
) -> Calibration:
    """Gather statistics, as `qtool calibrate` does, and write them to `output` if it is given.

    `shard=(i, n)` takes the i-th of n parts of the data, counted from 1. `options` are the
    command's data options, with underscores. `qtool.quantize` takes the result as `calibration`.
    """
    (data_options,) = gather(options, DataOptions)
    file = load_model(model)
    dataset = open_dataset(data, file.inputs, data_options, outputs=file.outputs, with_labels=False)
    if output is not None:
        check_output(Path(output), [*file.files, *dataset.files])
    if shard is not None:
        dataset = _shard_of(dataset, *shard)
    libraries = [Path(library) for library in op_libraries]
    collector = Collector(normalise(file), file.sha256, threads=threads, op_libraries=libraries)
    calibration = collector.collect(dataset, shard if shard != (1, 1) else None)
    if output is not None:
        write_calibration(calibration, Path(output))
    return calibration


def _shard_of(dataset: Dataset, index: int, count: int) -> Dataset:
    if not 1 <= index <= count:
        raise QtoolError(f"There is no shard {index}/{count}. Count them from 1/N to N/N.")
    if count > len(dataset):
        raise QtoolError(f"{len(dataset)} samples cannot make {count} shards. Use fewer shards.")
    size = len(dataset)
    return dataset.subset(range((index - 1) * size // count, index * size // count))
