"""The files that `quantize` writes. They are made in a scratch folder, and moved once all exist."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from qtool.api.folder_layout import check_replaceable, side_files
from qtool.errors import QtoolError
from qtool.files import (
    check_folder_can_move,
    check_not_read,
    check_outputs,
    copy_permissions,
    folder_lock,
    move_together,
    place_of,
    replace_folder,
    scratch_folder,
)
from qtool.graph.load import ModelFile, load_model
from qtool.graph.save import is_data_file, save_model
from qtool.report.build import with_quantized_path
from qtool.report.gallery import Card
from qtool.report.schema import Report
from qtool.report.write import check_report_paths, write_report


@dataclass(frozen=True)
class Destinations:
    output: Path
    reports: Sequence[Path]
    plan: Path | None
    inputs: Sequence[Path]
    """No output may replace one of these."""
    samples: Sequence[Path]
    """Those of the inputs that are the user's data."""


def open_outputs(model: ModelFile, paths: Destinations) -> "Outputs":
    """Refuses, before any work, paths that cannot be written or that are inputs."""
    if any("\ud800" <= character <= "\udfff" for character in str(paths.output)):
        raise QtoolError(
            f"The name {paths.output} is not UTF-8, so ONNX Runtime could not open the model. "
            "Choose another name, or use a UTF-8 locale."
        )
    if model.folder and paths.output.suffix.lower() != ".onnx":
        return _FolderOutputs(model, model.folder, paths)
    if len(model.parts) > 1:
        raise QtoolError(
            f"The model in {model.folder} has {len(model.parts)} files, so the output must be a "
            f"folder. Write -o {paths.output.with_suffix('')}."
        )
    return _FileOutputs(model, paths)


class Outputs(ABC):
    def __init__(self, paths: Destinations, stem: str, rejected: str) -> None:
        self._paths, self._model = paths, paths.output
        self._rejected = self._model.with_name(rejected)
        own = [self._model.with_name(f"{stem}.report.{kind}") for kind in ("json", "html")]
        # A report that is asked for twice is one output.
        self._reports = list({place_of(path): path for path in (*own, *paths.reports)}.values())
        self._beside = [*self._reports, *filter(None, [paths.plan])]

    @abstractmethod
    def staged(self, parts: Iterator[ir.Model]) -> AbstractContextManager[ModelFile]:
        """Gives a model its files for a while. The parts come in the float model's order."""

    @abstractmethod
    def _move(self, staged: ModelFile, target: Path, others: dict[Path, Path]) -> None:
        """Put the model at `target`, and each of the other finished files at its key."""

    def publish(
        self,
        staged: ModelFile,
        report: Report,
        gallery: Sequence[Card],
        write_plan: Callable[[Path], None],
    ) -> Report:
        target = self._model if report.passed else self._rejected
        report, moves = with_quantized_path(report, target), {}
        with ExitStack() as scratch:

            def stand_in(path: Path) -> Path:
                moves[path] = scratch.enter_context(scratch_folder(path)) / path.name
                return moves[path]

            for path in self._reports:
                write_report(report, stand_in(path), gallery)
            if self._paths.plan is not None and report.passed:
                write_plan(stand_in(self._paths.plan))
            self._move(staged, target, moves)
        return report


class _FileOutputs(Outputs):
    def __init__(self, original: ModelFile, paths: Destinations) -> None:
        model, self._open = paths.output, original.opener
        check_outputs([model])
        stem = model.stem if model.suffix.lower() == ".onnx" else model.name
        super().__init__(paths, stem, f"{stem}.rejected.onnx")
        check_outputs([model, self._rejected, *self._beside], paths.inputs)
        check_report_paths(paths.reports, ())

    @contextmanager
    def staged(self, parts: Iterator[ir.Model]) -> Iterator[ModelFile]:
        with scratch_folder(self._model) as folder:
            save_model(next(parts), folder / self._model.name)
            yield self._open(folder / self._model.name)

    def _move(self, staged: ModelFile, target: Path, others: dict[Path, Path]) -> None:
        # A data file is named after its content and goes first, so no model is beside a wrong one.
        moves = {target.with_name(data.name): data for data in staged.files[1:]}
        for data in moves.values():
            copy_permissions(target, data)
        with folder_lock(target.parent):
            outdated = self._data_files(target)
            move_together(moves | {target: staged.path} | others)
            self._remove_unused(outdated)

    def _remove_unused(self, files: set[Path]) -> None:
        if files:
            in_use = self._data_files(self._model) | self._data_files(self._rejected)
            inputs = {path.resolve() for path in self._paths.inputs}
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


class _FolderOutputs(Outputs):
    """Reports lie beside the folder and not in it, since they may show samples."""

    def __init__(self, model: ModelFile, source: Path, paths: Destinations) -> None:
        folder = paths.output
        check_folder_can_move(folder)
        if place_of(source).is_relative_to(place_of(folder)):
            raise QtoolError(f"The output {folder} holds the float model. Name a new folder.")
        super().__init__(paths, folder.name, f"{folder.name}.rejected")
        self._source, self._open = source, model.opener
        self._data_names = {
            part.path.relative_to(source).as_posix(): _data_name(part, model)
            for part in model.parts
        }
        folders = [folder, self._rejected]
        self._copied = side_files(source, [model], [*paths.samples, *folders, *self._beside])
        for path in self._beside:
            if any(place_of(path).is_relative_to(place_of(each)) for each in folders):
                raise QtoolError(
                    f"{path} would lie in the output folder, which holds only the model. "
                    "Write it beside that folder."
                )
        for each in folders:
            check_not_read(self._check(each), paths.inputs)
        check_outputs(self._beside, [*paths.inputs, *(source / name for name in self._copied)])
        check_report_paths(paths.reports, ())

    @contextmanager
    def staged(self, parts: Iterator[ir.Model]) -> Iterator[ModelFile]:
        with scratch_folder(self._model) as scratch:
            folder = scratch / "new"
            for name, data_name in self._data_names.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                save_model(next(parts), folder / name, data_name)
            yield replace(self._open(folder / next(iter(self._data_names))), folder=folder)

    def _move(self, staged: ModelFile, target: Path, others: dict[Path, Path]) -> None:
        assert staged.folder is not None
        for name in self._copied:
            (staged.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._source / name, staged.folder / name)
            shutil.copymode(self._source / name, staged.folder / name)
        replace_folder(target, staged.folder, self._check, others)

    def _check(self, folder: Path) -> list[Path]:
        return check_replaceable(folder, self._data_names, self._copied)


def _data_name(part: ModelFile, model: ModelFile) -> str:
    """The name that the part's data file had, if it had one to itself."""
    data = part.files[1:]
    is_own = len(data) == 1 and sum(data[0] in other.files for other in model.parts) == 1
    return data[0].name if is_own else f"{part.path.name}_data"
