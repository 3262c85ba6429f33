"""`qtool.calibrate`: what a model's tensors look like on some data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qtool.api.data import open_data_for
from qtool.api.inputs import named_files
from qtool.api.models import open_for
from qtool.api.options import CalibrateOptions
from qtool.calibration.file import write_calibration
from qtool.calibration.record import Calibration
from qtool.cluster import passes
from qtool.data.dataset import Dataset
from qtool.data.options import DataOptions
from qtool.data.shares import shares_of
from qtool.data.sources import DataSource
from qtool.errors import QtoolError
from qtool.files import StrPath, check_output
from qtool.generation.view import calibrated_graph
from qtool.graph.load import ModelFile
from qtool.memory import LARGE_MODEL_BYTES
from qtool.options import gather


def calibrate(
    model: StrPath, data: DataSource, output: StrPath | None = None, **options: Any
) -> Calibration:
    """Gather statistics, as `qtool calibrate` does, and write them to `output` if it is given.

    `options` are the command's, with underscores. `shard=(i, n)` takes the i-th of n parts of the
    data, counted from 1. `qtool.quantize` takes the result as `calibration`.
    """
    running, data_options = gather(options, CalibrateOptions, DataOptions)
    file, shard = open_for(model, data, data_options), running.shard
    dataset = open_data_for(file, data, data_options, running, with_labels=False, split="train")
    if output is not None:
        check_output(
            Path(output), [*file.files, *dataset.files, *named_files(data_options, running)]
        )
    share = None if shard is None else _shard_of(dataset, file, *shard)
    with passes.open_cluster(running) as workers:
        calibration = passes.collect(
            workers,
            file,
            calibrated_graph(file),
            dataset,
            running,
            share,
            with_correlations=running.weights == "int4",
            for_npu=not file.generates and file.size_bytes <= LARGE_MODEL_BYTES,
        )
    if shard not in (None, (1, 1)):
        calibration.parts = [replace(part, shard=shard) for part in calibration.parts]
    else:
        calibration.check_is_varied()
    if output is not None:
        write_calibration(calibration, Path(output))
    return calibration


def _shard_of(dataset: Dataset, file: ModelFile, index: int, count: int) -> range:
    if not 1 <= index <= count:
        raise QtoolError(f"There is no shard {index}/{count}. Count them from 1/N to N/N.")
    shares = shares_of(len(dataset), count, file.inputs)
    if len(shares) < count:
        raise QtoolError(
            f"{len(dataset)} samples cannot make {count} shards. Use at most {len(shares)}."
        )
    return shares[index - 1]
