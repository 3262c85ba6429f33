"""The files that `quantize` writes. They are made in a scratch folder, and moved once all exist."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.files import (
    check_outputs,
    copy_permissions,
    folder_lock,
    move_together,
    place_of,
    scratch_folder,
)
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
        if any("\ud800" <= character <= "\udfff" for character in str(model)):
            raise QtoolError(
                f"The name {model} is not UTF-8, so ONNX Runtime could not open the model. "
                "Choose another name, or use a UTF-8 locale."
            )
        check_outputs([model])
        stem = model.stem if model.suffix.lower() == ".onnx" else model.name
        self._model, self._rejected = model, model.with_name(f"{stem}.rejected.onnx")
        own = [model.with_name(f"{stem}.report.{kind}") for kind in ("json", "html")]
        # A report that is asked for twice is one output.
        self._reports = list({place_of(path): path for path in (*own, *reports)}.values())
        self._inputs, self._plan = inputs, plan
        check_outputs([model, self._rejected, *self._reports, *filter(None, [plan])], inputs)
        check_report_paths(reports, ())

    @contextmanager
    def staged(self, model: ir.Model) -> Iterator[ModelFile]:
        with scratch_folder(self._model) as folder:
            save_model(model, folder / self._model.name)
            del model
            yield load_model(folder / self._model.name)

    def publish(
        self, staged: ModelFile, report: Report, write_plan: Callable[[Path], None]
    ) -> Report:
        target = self._model if report.passed else self._rejected
        report = with_quantized_path(report, target)
        # A data file is named after its content and goes first, so no model is beside a wrong one.
        moves = {target.with_name(data.name): data for data in staged.files[1:]}
        for data in moves.values():
            copy_permissions(target, data)
        moves[target] = staged.path
        with ExitStack() as scratch:

            def stand_in(path: Path) -> Path:
                moves[path] = scratch.enter_context(scratch_folder(path)) / path.name
                return moves[path]

            for path in self._reports:
                write_report(report, stand_in(path))
            if self._plan is not None and report.passed:
                write_plan(stand_in(self._plan))
            with folder_lock(target.parent):
                outdated = self._data_files(target)
                move_together(moves)
                self._remove_unused(outdated)
        return report

    def _remove_unused(self, files: set[Path]) -> None:
        if files:
            in_use = self._data_files(self._model) | self._data_files(self._rejected)
            inputs = {path.resolve() for path in self._inputs}
            for path in files - in_use:
                with suppress(OSError):
                    if path.resolve() not in inputs:
                        path.unlink()

    def _data_files(self, model: Path) -> set[Path]:
        """The data files that an earlier run wrote for this model."""
        ours = {path for path in model.parent.iterdir() if is_data_file(path, self._model)}
        try:
            return ours.intersection(load_model(model).files) if ours else ours
        except QtoolError:
            return set()
