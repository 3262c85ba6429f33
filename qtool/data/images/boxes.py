"""Finding the box labels of an image folder: a COCO file, or YOLO's text files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qtool.data.classes import Classes, known_classes
from qtool.data.images.coco import CocoLabels, coco_document
from qtool.data.images.data_yaml import Split
from qtool.data.images.objects import ObjectLabels
from qtool.data.images.yolo import YoloFiles, find_yolo_files, yolo_files_in
from qtool.data.media.items import FileItems
from qtool.data.media.labelling import label_tables
from qtool.data.request import ReadRequest
from qtool.errors import QtoolError

COCO_FILE = "_annotations.coco.json"
"""As Roboflow names it, among the images."""


@dataclass(frozen=True)
class Boxes:
    items: FileItems
    objects: ObjectLabels
    classes: Classes | None
    files: tuple[Path, ...]
    inferred: tuple[str, ...]


def find_boxes(
    items: FileItems, others: Sequence[str], request: ReadRequest, split: Split | None
) -> Boxes | None:
    given = request.options.labels
    if given and given.is_dir():
        if not (files := yolo_files_in(given, items.names)):
            raise QtoolError(f"{given} has no .txt file named like an image of {items.folder}.")
        return _from_yolo(items, files, request, split)
    if not given and (label_tables(others) or not request.may_detect):
        return None
    path = given or (items.folder / COCO_FILE if COCO_FILE in others else None)
    if path is None:
        files = find_yolo_files(items.folder, items.names)
        return _from_yolo(items, files, request, split) if files else None
    if (content := coco_document(path, request.options.encoding)) is None:
        return None
    coco = CocoLabels(path, content, items.names, request)
    return Boxes(replace(items, names=coco.names), coco, coco.classes, (path,), (*coco.inferred,))


def _from_yolo(
    items: FileItems, files: YoloFiles, request: ReadRequest, split: Split | None
) -> Boxes:
    present = tuple(filter(None, files.files))
    inferred = [f"The labels are the YOLO files in {files.folder}."]
    if absent := len(files.files) - len(present):
        inferred[0] += f" {absent} of the images have no file, and so no objects."
    model, classes = request.stated.ultralytics, known_classes(request)
    is_pose = bool(model and model.task == "pose") or bool(split and split.has_keypoints)
    files = replace(files, encoding=request.options.encoding, has_keypoints=is_pose)
    if split and split.names:
        classes = classes or Classes(split.names, str(split.path))
        files = replace(files, classes=classes.matching(split.names, str(split.path)))
        if files.classes != list(range(len(split.names))):
            inferred.append(f"The classes of {split.path} are matched to the model's by name.")
    return Boxes(
        items, files, classes, present, (*inferred, *(classes.inferred if classes else ()))
    )
