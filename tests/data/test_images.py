import json
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from qtool.data import limits
from qtool.data.sources import open_dataset
from qtool.errors import QtoolError
from tests.data.helpers import column, labels, names, opened, scores, spec, written

INPUTS = [spec("x", "n", 3, 8, 8)]
BYTES = [spec("x", "n", 8, 8, 3, dtype="uint8")]
DETECTOR = [spec("output", "n", 7, 100)]
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def saved(path, image=None, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS)).save(path, **settings)
    return path


def test_crop_order_mean_and_std(tmp_path):
    saved(tmp_path / "a.png")
    data = opened(tmp_path, INPUTS, crop=8, channel_order="bgr", mean=[0.1, 0.2, 0.3], std=0.5)
    expected = (PIXELS[2:10, 6:14, ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(column(data, "x")[0], expected.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("config", "resized", "box"),
    [
        ({"size": 8}, (8, 8), (0, 0, 8, 8)),
        ({"size": {"height": 8, "width": 8}}, (8, 8), (0, 0, 8, 8)),
        ({"size": 8, "crop_pct": 0.8}, (16, 10), (4, 1, 12, 9)),
        ({"size": 9, "do_center_crop": True, "crop_size": 8}, (15, 9), (3, 0, 11, 8)),
        ({"size": {"shortest_edge": 8}}, (13, 8), (2, 0, 10, 8)),
    ],
)
def test_preprocessor_files(tmp_path, config, resized, box):
    saved(tmp_path / "a.png")
    config = config | {"resample": 3, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    written(tmp_path / "preprocessor_config.json", "\ufeff" + json.dumps(config))
    image = Image.fromarray(PIXELS).resize(resized, Image.Resampling.BICUBIC).crop(box)
    expected = (np.asarray(image).transpose(2, 0, 1) / 255 - 0.5) / 0.25
    actual = column(opened(tmp_path, INPUTS, preprocessor=tmp_path), "x")[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_the_imagenet_preset_crops_224_of_256(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    saved(tmp_path / "a.png", Image.fromarray(pixels))
    data = opened(tmp_path, [spec("x", "n", "channels", "h", "w")], preset="imagenet")
    expected = (pixels[16:240, 16:240, 0] / 255 - 0.485) / 0.229
    np.testing.assert_allclose(column(data, "x")[0, 0], expected, atol=1e-6)


def test_every_mode_is_ordinary(tmp_path):
    grey = Image.new("RGB", (8, 8), (102, 102, 102))
    for name, mode in {"a.PNG": "L", "b.png": "RGBA", "c.JPG": "CMYK", "d.gif": "P"}.items():
        saved(tmp_path / name, grey.convert(mode))
    saved(tmp_path / "e.png", Image.fromarray(np.full((8, 8), 102 * 257, np.uint16)))
    for stray in (".DS_Store", "._a.PNG", "Thumbs.db", "__MACOSX/a.png"):
        written(tmp_path / stray, "stray")
    np.testing.assert_array_equal(column(opened(tmp_path, BYTES), "x"), np.full((5, 8, 8, 3), 102))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    saved(tmp_path / "a.png", Image.fromarray(np.rot90(PIXELS[:8, :8])), exif=exif)
    np.testing.assert_array_equal(column(opened(tmp_path, BYTES), "x")[0], PIXELS[:8, :8])


def test_unstated_scaling_is_warned_of(tmp_path, caplog):
    saved(tmp_path / "a.png", Image.new("L", (3, 3), 51))
    grey = [spec("x", "n", 1, 2, 2)]
    opened(tmp_path, grey, pixel_range=1)
    assert not caplog.text
    np.testing.assert_allclose(column(opened(tmp_path, grey), "x"), np.full((1, 1, 2, 2), 0.2))
    assert "no mean or std" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (INPUTS, {"crop": 6}, "gives 6x6 images"),
        (INPUTS, {"resize": 6}, "Add a --resize of at least 8"),
        (INPUTS, {"mean": [124, 116, 104]}, "--pixel-range 255"),
        (INPUTS, {"mean": [0.5, 0.5]}, "2 values"),
        (INPUTS, {"std": [0]}, "above 0"),
        (INPUTS, {"letterbox": True, "crop": 8}, "cannot go with --crop"),
        (BYTES, {"preset": "imagenet"}, "integers"),
        ([spec("x", "n", 16)], {}, "not a batch of grey or colour images"),
    ],
)
def test_impossible_preprocessing_is_refused(tmp_path, inputs, options, message):
    saved(tmp_path / "a.png")
    with pytest.raises(QtoolError, match=message):
        names(opened(tmp_path, inputs, **options))


def test_damaged_and_huge_images_are_named(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(QtoolError, match=r"Cannot read the image .*a\.png"):
        names(opened(tmp_path, INPUTS))
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 200)
    with pytest.raises(QtoolError, match="12x20 pixels; the limit is 200"):
        names(opened(tmp_path, INPUTS))


@pytest.mark.parametrize(
    ("folders", "width", "classes", "expected"),
    [
        (["cat", "dog"], 2, None, [0, 1]),
        (["cat", "dog"], 3, "dog,bird,cat", [2, 0]),
        (["2", "10"], 11, None, [2, 10]),
        (["1", "2"], 2, "1,2", [0, 1]),
        (["cat", "dog"], 3, None, "2 sub-folders and the model scores 3"),
        (["ant", "Bee"], 2, None, "capitals or numbers"),
        (["c2", "c10"], 2, None, "capitals or numbers"),
        (["1", "2"], 2, None, "no class 2"),
        (["cat", "dog", "."], 2, None, "lie in none"),
    ],
)
def test_class_folders(tmp_path, folders, width, classes, expected):
    for folder in folders:
        saved(tmp_path / folder / "a.png")
    if isinstance(expected, list):
        assert labels(opened(tmp_path, INPUTS, scores(width), classes=classes)) == expected
    else:
        with pytest.raises(QtoolError, match=expected):
            opened(tmp_path, INPUTS, scores(width))
    assert len(opened(tmp_path, INPUTS, scores(width), no_labels=True)) == len(folders)


@pytest.fixture
def photos(tmp_path):
    for name in ("a.png", "sub/\u00e9.png"):
        saved(tmp_path / "photos" / name)
    return tmp_path / "photos"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", "file,label\nsub/\u00e9.png,3\na.png,7\n"),
        ("l.csv", "My photos\r\n\r\nLabel;Note;File\r\n7;x;A.PNG\r\n3;;sub\\e\u0301.png\r\n"),
        ("l.csv", "a.png,7\n\u00e9.png,3\n"),
        ("l.csv", "id,breed\na,7\n\u00e9,3\n"),
        ("l.txt", "photos/a.png 7\nphotos/sub/\u00e9.png 3\n"),
        ("l.jsonl", '{"file_name": "a.png", "label": 7}\n{"file_name": "\\u00e9.png", "label": 3}'),
    ],
)
def test_label_tables(photos, name, text):
    data = opened(photos, INPUTS, scores(10), labels=written(photos.parent / name, text))
    assert labels(pickle.loads(pickle.dumps(data))) == [7, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\ngone.png,1\na.png,2\n", "line 2.*'gone.png' matches 0 files"),
        ("id,label\ngone,1\na,2\n", "line 2.*'gone' matches 0 files"),
        ("file,label\na.png,1\na.png,2\n", "line 3.*listed twice"),
        ("file\na.png\n", "one of labels"),
    ],
)
def test_bad_label_tables(photos, text, message):
    written(photos / "labels.csv", text)
    with pytest.raises(QtoolError, match=message):
        opened(photos, INPUTS, scores(10))


def test_unlisted_images_are_left_out_with_a_warning(photos, caplog):
    written(photos / "Labels.CSV", "file,label\na.png,1\n")
    before = opened(photos, INPUTS, scores(10))
    assert names(before) == ["a.png"]
    assert "sub/\u00e9.png" in caplog.text
    fingerprint = before.fingerprint()
    written(photos / "Labels.CSV", "file,label\na.png,2\n")
    assert opened(photos, INPUTS, scores(10)).fingerprint() != fingerprint


@pytest.mark.parametrize(
    ("images", "texts", "given"),
    [("images/val", "labels/val", "images/val"), ("images", "labels", "."), (".", ".", ".")],
)
def test_yolo_boxes_follow_the_letterbox(tmp_path, images, texts, given):
    for name in ("a.png", "background.png"):
        saved(tmp_path / images / name, Image.new("RGB", (32, 16)))
    written(tmp_path / texts / "a.txt", "2 0,5 0,5 0,5 0,5\r\n\r\n1 0 0 1 0 0.5 1\r\n")
    data = opened(tmp_path / given, BYTES, DETECTOR, letterbox=True, classes="person")
    assert data.class_names == ("person",)
    assert labels(data) == [[[2, 2, 3, 6, 5], [1, 0, 2, 8, 6]], []]
    assert column(data, "x")[0, :, 0, 0].tolist() == [114, 114, 0, 0, 0, 0, 114, 114]


@pytest.mark.parametrize(
    ("line", "message"),
    [("0 4 4 2 2", "not in pixels"), ("0 .5 .5 .1", "4 values"), ("cat .5 .5 .1 .1", "'cat'")],
)
def test_bad_yolo_lines(tmp_path, line, message):
    saved(tmp_path / "a.png")
    written(tmp_path / "a.txt", line)
    with pytest.raises(QtoolError, match=rf"a\.txt, line 1.*{message}"):
        labels(opened(tmp_path, INPUTS, DETECTOR))


def deep_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = values.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, kind, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    return written(path, b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_images_keep_every_level(tmp_path, bits, channels):
    values = np.random.default_rng(0).integers(0, 1 << bits, (8, 8, channels))
    deep_png(tmp_path / "a.png", values)
    if bits < 16:
        with pytest.raises(QtoolError, match=f"--bit-depth {bits} or --bit-depth 16"):
            opened(tmp_path, INPUTS)
    data = opened(tmp_path, INPUTS, bit_depth=bits if bits < 16 else None)
    expected = values[..., [0, 1, 2] if channels > 2 else [0, 0, 0]] / ((1 << bits) - 1)
    np.testing.assert_allclose(column(data, "x")[0], expected.transpose(2, 0, 1), atol=1e-6)


def test_16_bit_images_are_resized_at_full_precision(tmp_path):
    saved(tmp_path / "a.tif", Image.fromarray(np.full((4, 16), 1001, np.uint16)))
    data = opened(tmp_path, [spec("x", "n", 1, 4, 4)], bit_depth=12, letterbox=True)
    expected = [114 / 255, 1001 / 4095, 114 / 255, 114 / 255]
    np.testing.assert_allclose(column(data, "x")[0, 0, :, 0], expected, 1e-6)
    with pytest.raises(QtoolError, match="1001, which 8 bits cannot hold"):
        names(opened(tmp_path, INPUTS, bit_depth=8))


def test_one_depth_serves_every_image_and_the_evaluation_data(tmp_path):
    for name, value in {"calib/1.png": 200, "calib/2.png": 60000, "eval/1.png": 200}.items():
        deep_png(tmp_path / name, np.full((8, 8, 1), value))
    first = opened(tmp_path / "calib", INPUTS)
    second = open_dataset(tmp_path / "eval", INPUTS, known=first.conventions)
    for data in (first.subset([0]), second):
        np.testing.assert_allclose(column(data, "x"), 200 / 65535, 1e-6)
    assert "use all 16 bits" in first.inferred[0]


def test_true_and_false_label_images(tmp_path):
    for folder in ("TRUE", "false"):
        saved(tmp_path / folder / "a.png")
    assert labels(opened(tmp_path, INPUTS, scores(1))) == [1, 0]
    written(tmp_path / "labels.csv", "TRUE/a.png,False\nfalse/a.png,true\n")
    assert labels(opened(tmp_path, INPUTS, scores(1))) == [0, 1]


def test_a_full_set_of_numbered_folders_has_two_orders(tmp_path):
    for number in range(11):
        saved(tmp_path / str(number) / "a.png")
    with pytest.raises(QtoolError, match=r"1, 2, 10 or as 1, 10, 2.*--classes"):
        opened(tmp_path, INPUTS, scores(11))
    as_text = sorted(map(str, range(11)))
    assert labels(opened(tmp_path, INPUTS, scores(11), classes=as_text))[-1] == 2


@pytest.mark.parametrize("no_labels", [False, True])
def test_files_lists_every_input(photos, no_labels):
    table = written(photos / "labels.csv", "file,label\na.png,cat\n")
    classes = written(photos.parent / "classes.txt", "cat\ndog\n")
    config = written(photos.parent / "preprocessor_config.json", '{"size": 8}')
    options = {"classes": classes, "preprocessor": photos.parent, "no_labels": no_labels}
    files = opened(photos, INPUTS, scores(2), **options).files
    assert set(files) == {*photos.rglob("*.png"), table, classes, config}


def test_a_bug_of_ours_is_not_blamed_on_the_image(tmp_path, monkeypatch):
    saved(tmp_path / "a.jpg")
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(TypeError):
        names(opened(tmp_path, INPUTS))
