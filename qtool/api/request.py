"""What `quantize` was asked to do, and the files that it was given."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from qtool.api.data import open_data_for
from qtool.api.inputs import named_files
from qtool.api.options import ReportOptions
from qtool.calibration.digest import is_held_out, overlap_with_data, overlap_with_record
from qtool.calibration.file import read_calibration
from qtool.calibration.record import Calibration
from qtool.data.dataset import Conventions, Dataset
from qtool.data.options import DataOptions
from qtool.data.sources import DataSource
from qtool.data.stated import SideFiles
from qtool.errors import QtoolError
from qtool.evaluation.gates import check_gates_without_data
from qtool.evaluation.options import EvalOptions, Gates
from qtool.files import StrPath
from qtool.graph.load import ModelFile
from qtool.quantization.options import PlanOptions, QuantizeOptions
from qtool.signature import TensorSpec


@dataclass(frozen=True, kw_only=True)
class QuantizeRequest:
    model: StrPath
    output: Path
    data: DataSource | None
    calibration: StrPath | Calibration | None
    eval_data: DataSource | None
    reporting: ReportOptions
    options: QuantizeOptions
    explicit: Mapping[str, Any]
    """Those of `options` that the user set."""
    plan_options: PlanOptions
    data_options: DataOptions
    eval_options: EvalOptions
    gates: Gates


def open_data(
    request: QuantizeRequest,
    file: ModelFile,
    calibration: Calibration | None,
    inputs: Sequence[TensorSpec] | None = None,
) -> tuple[Dataset | None, Dataset | None, Dataset | None]:
    """--data to calibrate on, --data to score or search on, and --eval-data.

    The first two can differ, since an image without a label cannot be scored.
    """
    source, gates, running = request.data, request.gates, request.eval_options
    if source is None:
        if request.options.effort == "high":
            raise QtoolError("--effort high measures its choices on samples. Add --data.")
        if request.eval_data is None:
            check_gates_without_data(gates)
        if calibration is None and request.options.activations == "static":
            raise QtoolError("--activations static needs ranges. Add --data or --calibration.")
    known = calibration.conventions if calibration else Conventions()
    data = scored = held_out = None
    if source is not None:
        opened = partial(
            open_data_for, file, source, request.data_options, running, split="train", inputs=inputs
        )
        data = scored = opened(with_labels=False, known=known)
        known = data.conventions | known
        if request.eval_data is None:
            if gates.drops or gates.floors or gates.baseline or running.metric:
                scored = opened(known=known)
        elif gates.drops:
            with suppress(QtoolError):  # a budget search can use labels here, but needs none
                scored = opened(known=known)
    if request.eval_data is not None:
        options = replace(request.data_options, samples=running.eval_samples)
        held_out = open_data_for(
            file, request.eval_data, options, running, known=known, inputs=inputs
        )
    return data, scored, held_out


def sample_files(*datasets: Dataset | None) -> list[Path]:
    found = (set(each.files).difference(each.settings) for each in datasets if each)
    return [path for files in found for path in files]


def input_files(request: QuantizeRequest, file: ModelFile, *datasets: Dataset | None) -> list[Path]:
    calibration = request.calibration
    return [
        *file.files,
        *SideFiles.of_model(file.path).files,
        *(path for dataset in datasets if dataset for path in dataset.files),
        *([Path(calibration)] if isinstance(calibration, str | os.PathLike) else []),
        *named_files(
            request.data_options, request.eval_options, request.plan_options, request.gates
        ),
    ]


def read_given(given: StrPath | Calibration) -> Calibration:
    return given if isinstance(given, Calibration) else read_calibration(Path(given))


def check_given(calibration: Calibration, given: object, file: ModelFile) -> Calibration:
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else "The calibration"
    if calibration.model_sha256 != file.sha256:
        raise QtoolError(
            f"{name} was made for another model than {file.path}, or for an earlier export of it. "
            "Run `qtool calibrate` on this one."
        )
    if calibration.generative != bool(file.generates):
        raise QtoolError(
            f"{name} was made from text, and serves only the default formats of a generative "
            "model. Leave out the options that change them, and give any further data as text."
        )
    calibration.warn_of_missing_shards()
    calibration.check_is_varied()
    return calibration


def is_unseen(held_out: Dataset | None, data: Dataset | None, seen: Calibration | None) -> bool:
    """False where --eval-data repeats any of the calibration's samples, by name or by content."""
    if held_out is None:
        return False
    files = [set(map(Path.resolve, sample_files(each))) for each in (held_out, data) if each]
    if data and files[0] and files[0] == files[1]:
        return is_held_out("the same files")
    overlap = overlap_with_data(held_out, data) if data else None
    if overlap is None and seen is not None:
        overlap = overlap_with_record(held_out, seen.sketch, seen.samples, seen.data_digest)
    return is_held_out(overlap)
