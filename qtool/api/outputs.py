"""The files that `quantize` writes. They are made in a scratch folder, and moved once all exist."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.files import check_output, move_into_place, scratch_folder
from qtool.graph.load import ModelFile, load_model
from qtool.graph.save import is_data_file, save_model
from qtool.report.build import with_quantized_path
from qtool.report.schema import Report
from qtool.report.write import check_report_paths, write_report


class Outputs:
    def __init__(
        self, model: Path, reports: Sequence[Path], inputs: Sequence[Path], plan: Path | None = None
    ) -> None:
        """Refuses, before any work, paths that cannot be written or that are inputs."""
        check_output(model, inputs)
        stem = model.stem if model.suffix.lower() == ".onnx" else model.name
        self._model, self._rejected = model, model.with_name(f"{stem}.rejected.onnx")
        self._own_reports = [model.with_name(f"{stem}.report.{kind}") for kind in ("json", "html")]
        self._other_reports, self._inputs = reports, inputs
        check_output(self._rejected, inputs)
        check_report_paths([*self._own_reports, *reports], inputs)
        if any(os.path.abspath(report) == os.path.abspath(model) for report in reports):
            raise QtoolError(f"{model} is named as both the model and a report. Rename one.")
        if plan is not None:
            check_output(plan, inputs)
            others = (model, self._rejected, *self._own_reports, *reports)
            if os.path.abspath(plan) in map(os.path.abspath, others):
                raise QtoolError(
                    f"{plan} is named as both the plan and another output. Rename one."
                )

    @contextmanager
    def staged(self, model: ir.Model) -> Iterator[ModelFile]:
        with scratch_folder(self._model) as folder:
            save_model(model, folder / self._model.name)
            del model
            yield load_model(folder / self._model.name)

    def publish(self, staged: ModelFile, report: Report) -> Report:
        target, folder = self._model if report.passed else self._rejected, staged.path.parent
        report = with_quantized_path(report, target)
        for path in self._own_reports:
            write_report(report, folder / path.name)
        for path in self._other_reports:
            write_report(report, path)
        outdated = self._data_files(target)
        # A data file is named after its content, so no model is ever beside the wrong one.
        for data in staged.files[1:]:
            move_into_place(data, target.with_name(data.name))
        move_into_place(staged.path, target)
        for path in self._own_reports:
            move_into_place(folder / path.name, path)
        if outdated:
            in_use = self._data_files(self._model) | self._data_files(self._rejected)
            for path in outdated - in_use - set(self._inputs):
                with suppress(OSError):
                    path.unlink()
        return report

    def _data_files(self, model: Path) -> set[Path]:
        """The data files that an earlier run wrote for this model."""
        ours = {path for path in model.parent.iterdir() if is_data_file(path, self._model)}
        try:
            return ours.intersection(load_model(model).files) if ours else ours
        except QtoolError:
            return set()
