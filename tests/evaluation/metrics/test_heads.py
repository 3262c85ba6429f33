"""Detectors with their metadata, on images with their label files."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from qtool.evaluation.metrics.boxes import from_centres, iou
from tests.data.helpers import written
from tests.folders import Pair, image_model, png, ultralytics, write_json

NAMES = ["cat", "dog"]
CENTRE, CORNERS, FRACTIONS = [20, 12, 16, 8], [12, 8, 28, 16], [0.625, 0.375, 0.5, 0.25]
BOX = "1 0.625 0.375 0.5 0.25"
TURNED = "1 " + " ".join(map(str, np.array([24, 4, 24, 20, 16, 20, 16, 4]) / 32))
MASKS, KEYPOINTS = [-1.5, 0.5, 2], [14, 9, 0.9, 25, 15, 0.1]
NMS = {"args": "{'nms': True}"}


def detector(folder, row, label, metadata, *, rows=21, columns=False):
    """The first image is empty, and the second holds one dog."""
    outputs = np.zeros((2, rows, len(row)))
    outputs[1, 3] = row
    model = image_model(folder / "m.onnx", outputs.swapaxes(1, 2) if columns else outputs, metadata)
    for index in range(2):
        written(folder / "images" / f"{index}.png", png(index))
    written(folder / "labels" / "1.txt", label)
    return Pair(model, model, folder / "images", {} if metadata else {"preset": "yolo"})


HEADS = {
    "v8": ([*CENTRE, 0, 0.9], BOX, {}, {"columns": True}),
    "v5": ([*CENTRE, 0.9, 0, 0.9], BOX, {}, {"rows": 63}),
    "end to end": ([*CORNERS, 0.9, 1], BOX, {"end2end": "True"}, {"rows": 30}),
    "nms": ([*CORNERS, 0.9, 1], BOX, NMS, {"rows": 30}),
    "detr": ([*FRACTIONS, 0.1, 0.9], BOX, {"description": "RT-DETR-l"}, {"rows": 30}),
    "detr with a class": ([*FRACTIONS, 0.9, 1], BOX, {"head": "RTDETRDecoder"}, {"rows": 30}),
    "segment": (
        [*CENTRE, 0, 0.9, *MASKS],
        "1 0.375 0.25 0.875 0.3 0.5 0.5",
        {"task": "segment"},
        {"columns": True},
    ),
    "segment with nms": ([*CORNERS, 0.9, 1, *MASKS], BOX, {"task": "segment", **NMS}, {"rows": 30}),
    "pose": (
        [*CENTRE, 0, 0.9, *KEYPOINTS],
        f"{BOX} 0.1 0.1 1 0.9 0.9 1",
        {"task": "pose"},
        {"columns": True},
    ),
    "oriented": ([*CENTRE, 0, 0.9, np.pi / 2], TURNED, {"task": "obb"}, {"columns": True}),
    "oriented with nms": (
        [*CENTRE, 0.9, 1, np.pi / 2],
        TURNED,
        {"task": "obb", **NMS},
        {"rows": 30},
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_each_head_finds_its_box_after_an_empty_image(tmp_path, head):
    row, label, metadata, layout = HEADS[head]
    scores = detector(tmp_path, row, label, ultralytics(NAMES, **metadata), **layout).scores()
    assert (scores.task, scores.metrics["map"].float) == ("detection", 1)
    assert [(x.name, x.objects, x.float) for x in scores.classes] == [("dog", 1, 1)]


@pytest.mark.parametrize("head", ["v8", "v5", "nms", "detr", "segment", "oriented"])
def test_without_metadata_the_values_tell_the_head(tmp_path, head):
    row, label, _, layout = HEADS[head]
    assert detector(tmp_path, row, label, None, **layout).values()["map"] == (1, 1)


def test_a_box_counts_for_its_second_class_too(tmp_path):
    pair = detector(tmp_path, [*CENTRE, 0.9, 0.4], BOX, ultralytics(NAMES), columns=True)
    assert pair.values()["map"] == (1, 1)


def test_the_angle_of_a_turned_box_matters(tmp_path):
    pair = detector(tmp_path, [*CENTRE, 0, 0.9, 0], TURNED, ultralytics(NAMES, "obb"), columns=True)
    assert pair.values()["map"][0] < 0.25


def test_turned_boxes_overlap_as_their_gaussians_do():
    boxes = from_centres(np.array([[0.0, 0, 12, 6], [0, 3, 12, 6]]), np.full(2, np.pi / 2))
    # They lie 3 apart along a side whose variance is 12.
    expected = 1 - np.sqrt(1 - np.exp(-(3**2) / 12 / 8))
    np.testing.assert_allclose(iou(boxes[:1], boxes), [[1, expected]], atol=1e-4)


def test_map_matches_pycocotools_with_crowds_and_gapped_ids(tmp_path):
    rng, ids, count = np.random.default_rng(0), [3, 17], 12
    # These are far enough apart for qtool's bins to keep their order.
    scores = iter(rng.permutation(np.linspace(0.05, 0.95, count * 12)))
    outputs, annotations, results = np.zeros((count, 30, 6)), [], []
    for image in range(count):
        written(tmp_path / "val" / f"{image}.png", png(image, 128, 96))
        for number in range(4):
            kind, is_crowd = int(rng.integers(2)), number == 0 and image % 2 == 0
            box = np.array([*rng.uniform(8, 40, 2), *rng.uniform(20, 44, 2)])
            where = {"image_id": image + 100, "category_id": ids[kind]}
            more = {"id": len(annotations) + 1, "iscrowd": int(is_crowd), "area": box[2] * box[3]}
            annotations.append({**where, **more, "bbox": box.tolist()})
            for guess in range(3):
                x, y, w, h = box * (1, 1, *[0.5 if is_crowd else 1] * 2) + rng.uniform(-4, 4, 4)
                results.append({**where, "bbox": [x, y, w, h], "score": (score := next(scores))})
                # The letterbox halves the image, and puts 8 rows above it.
                corners = np.array([x, y + 16, x + w, y + h + 16]) / 2
                outputs[image, 3 * number + guess] = *corners, score, kind
    images = [
        {"id": n + 100, "file_name": f"{n}.png", "width": 128, "height": 96} for n in range(count)
    ]
    categories = [{"id": i, "name": name} for i, name in zip(ids, NAMES, strict=True)]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    labels = write_json(tmp_path / "instances.json", document)

    truth = COCO(labels)
    official = COCOeval(truth, truth.loadRes(results), "bbox")
    official.evaluate()
    official.accumulate()
    official.summarize()
    model = image_model(tmp_path / "m.onnx", outputs, ultralytics(NAMES, **NMS), size=64)
    pair = Pair(model, model, tmp_path / "val", {"labels": labels})
    found = pair.scores()
    assert [found.metrics[x].float for x in ("map", "map50")] == pytest.approx(official.stats[:2])
    by_class = official.eval["precision"][..., 0, -1].mean((0, 1))
    assert [x.float for x in found.classes] == pytest.approx(by_class)
    pair.check_shards_merge()
