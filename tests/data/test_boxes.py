"""COCO files and Ultralytics' data.yaml."""

import numpy as np
import pytest

from qtool.data.options import DataOptions
from qtool.data.sources import open_dataset
from qtool.errors import QtoolError
from tests.data.helpers import labels, names, opened, spec, written
from tests.folders import data_for, image_model, png, ultralytics, write_json

IMAGES, HEAD = [spec("x", 1, 3, 32, 32)], [spec("y", 1, 6, 21)]
ANNOTATION = {"image_id": 9, "category_id": 18, "bbox": [4, 8, 16, 8]}


def coco(folder, annotation=None, image=None):
    written(folder / "val" / "a.png", png(0, 64, 32))
    document = {
        "images": [{"id": 9, "file_name": "a.png", "width": 64, "height": 32, **(image or {})}],
        "categories": [{"id": 18, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [
            ANNOTATION | (annotation or {}),
            ANNOTATION | {"category_id": 3, "iscrowd": 1} | (annotation or {}),
        ],
    }
    return write_json(folder / "instances.json", document)


def test_gapped_ids_count_in_order_and_crowds_are_kept_apart(tmp_path):
    data = opened(tmp_path / "val", IMAGES, HEAD, labels=coco(tmp_path), preset="yolo")
    assert (data.class_names, labels(data)) == (("cat", "dog"), [[[1, 2, 12, 10, 16]]])
    assert next(data.batches(1)).details[0].crowds.tolist() == [[0, 2, 12, 10, 16]]


def test_categories_follow_the_names_that_the_model_holds(tmp_path):
    metadata = ultralytics(["Dog", "fox", "cat"])
    model = image_model(tmp_path / "m.onnx", np.zeros((1, 7, 21)), metadata)
    assert labels(data_for(model, tmp_path / "val", labels=coco(tmp_path))) == [
        [[0, 2, 12, 10, 16]]
    ]


def test_roboflow_keeps_the_file_among_the_images(tmp_path):
    coco(tmp_path).rename(tmp_path / "val" / "_annotations.coco.json")
    assert labels(opened(tmp_path / "val", IMAGES, HEAD, preset="yolo")) == [[[1, 2, 12, 10, 16]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"annotation": {"category_id": 4}}, "annotation 1 has the category 4"),
        ({"annotation": {"bbox": [0.1, 0.1, 0.5, 0.5]}}, "are fractions"),
        ({"annotation": {"bbox": [1, 2, 3]}}, "annotations.0.bbox"),
        ({"image": {"width": 32, "height": 64}}, "turned or cropped"),
        ({"image": {"file_name": "b.png"}}, "lists none of the images"),
    ],
)
def test_coco_files_that_do_not_fit(tmp_path, change, message):
    path = coco(tmp_path, **change)
    with pytest.raises(QtoolError, match=message):
        labels(opened(tmp_path / "val", IMAGES, HEAD, labels=path, preset="yolo"))


@pytest.fixture
def data_yaml(tmp_path):
    root = tmp_path / "pets"
    for split in ("train", "val"):
        written(root / "images" / split / f"{split}.png", png(0))
        written(root / "labels" / split / f"{split}.txt", "1 0.5 0.5 0.5 0.25\n")
    written(root / "val.txt", "./images/val/val.png\n")
    return lambda text: written(root / "data.yaml", text)


@pytest.mark.parametrize(
    "places",
    [
        "train: images/train\nval: images/val",
        "path: ../pets\ntrain: [images/train]\nval: val.txt",
        "path: pets\ntrain: images\\train\nval: images\\val\ntest:",
        "train: ../images/train\nval: ../images/val",
    ],
)
def test_data_yaml_names_the_splits_and_the_classes(data_yaml, places):
    path = data_yaml(places + "\nnames:\n  0: no\n  1: 007\n")
    data = opened(path, IMAGES, HEAD, preset="yolo")
    assert (names(data), data.class_names) == (["val.png"], ("no", "007"))
    assert labels(data) == [[[1, 8, 12, 24, 20]]]
    train = open_dataset(path, IMAGES, DataOptions(preset="yolo"), split="train")
    assert names(train) == ["train.png"]


def test_keypoints_are_no_polygon_and_classes_go_by_name(data_yaml):
    path = data_yaml("val: images/val\nnames: [cat, dog]\nkpt_shape: [2, 2]\n")
    written(path.parent / "labels" / "val" / "val.txt", "1 0.5 0.5 0.5 0.25 0.1 0.1 0.9 0.9\n")
    data = opened(path, IMAGES, HEAD, preset="yolo", classes="dog,cat")
    assert labels(data) == [[[0, 8, 12, 24, 20]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It should hold keys with values"),
        ("val: [", "not valid YAML"),
        ("train: images/train", "val is missing"),
        ("val: elsewhere", "Cannot find the `val` images"),
        ("val: images/val\nnames: {1: cat}", "each index from 0 up"),
        ("val: images/val\nnames: [cat]", "line 1: the class 1 is not an index from 0 to 0"),
    ],
)
def test_faults_in_data_yaml(data_yaml, text, message):
    with pytest.raises(QtoolError, match=message):
        labels(opened(data_yaml(text), IMAGES, HEAD, preset="yolo"))
