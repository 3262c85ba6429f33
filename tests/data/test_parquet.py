import pickle
import sys

import numpy as np
import pytest

from qtool.errors import QtoolError
from tests.data.helpers import column, labels, opened, scores, spec, written
from tests.folders import clip, png, write_parquet

ROWS = [spec("x", "n", 1)]
PETS = {"label": {"_type": "ClassLabel", "names": ["cat", "dog", "fox"]}}


def test_numbers_keep_their_types(tmp_path):
    columns = {"id": [2**60 + 1, 7], "on": [True, False], "v": [[1.234, 0.1], [3.0, 1e-30]]}
    inputs = [spec("id", "n", 1, dtype="int64"), spec("on", "n", 1), spec("v", "n", 2, dtype="f8")]
    data = opened(write_parquet(tmp_path / "d.parquet", columns), inputs)
    assert column(data, "id").ravel().tolist() == columns["id"]
    assert column(data, "on").ravel().tolist() == [1, 0]
    assert column(data, "v").tolist() == columns["v"]


def test_class_labels_are_matched_to_the_model_by_name(tmp_path):
    path = write_parquet(tmp_path / "d.parquet", {"x": [1, 2, 3, 4], "label": [0, 1, 2, -1]}, PETS)
    own = opened(path, ROWS, scores(3))
    assert (own.class_names, labels(own)) == (("cat", "dog", "fox"), [0, 1, 2, -1])
    assert labels(opened(path, ROWS, scores(3), classes="Fox,Cat,Dog")) == [1, 2, 0, -1]


def test_a_subset_of_shards_and_row_groups(tmp_path):
    for shard in range(11):
        values = np.arange(5) + 5 * shard
        path = tmp_path / f"test-{shard}.parquet"
        write_parquet(path, {"x": values, "label": values % 2}, row_group_size=2)
    data = pickle.loads(pickle.dumps(opened(tmp_path, ROWS, scores(2))))
    chosen = [0, 3, 4, 5, 12, 54]
    assert column(data.subset(chosen), "x").ravel().tolist() == chosen
    assert labels(data) == [index % 2 for index in range(55)]


@pytest.mark.parametrize(
    ("name", "columns", "features", "message"),
    [
        ("train-1", {"x": [1], "label": [0]}, PETS, "several splits"),
        ("test-1", {"z": [1], "label": [0]}, PETS, "has the columns 'z'"),
        ("test-1", {"x": [1], "label": [0]}, {"label": {"names": ["dog"]}}, "different classes"),
    ],
)
def test_shards_that_are_not_one_table(tmp_path, name, columns, features, message):
    write_parquet(tmp_path / "test-0.parquet", {"x": [1], "label": [0]}, PETS)
    write_parquet(tmp_path / f"{name}.parquet", columns, features)
    with pytest.raises(QtoolError, match=message):
        opened(tmp_path, ROWS)


def test_embedded_images(tmp_path):
    images = [{"bytes": png(level), "path": "gone.png"} for level in (10, 20)]
    path = write_parquet(tmp_path / "d.parquet", {"image": images, "label": [2, 0]}, PETS)
    data = opened(path, [spec("x", "n", 3, 8, 8)], scores(3), pixel_range=255)
    assert (column(data, "x").mean((1, 2, 3)).tolist(), labels(data)) == ([10, 20], [2, 0])


@pytest.mark.parametrize(
    "cell",
    [
        {"bytes": clip(np.full(80, 0.25), kind="FLAC"), "path": None},
        {"array": [0.25] * 80, "sampling_rate": 16000},
        {"array": [[0.5] * 80, [0.0] * 80], "sampling_rate": 16000},
    ],
)
def test_embedded_audio(tmp_path, cell):
    path = write_parquet(tmp_path / "d.parquet", {"audio": [cell], "text": ["NA"]})
    data = opened(path, [spec("x", "n", "s")], sample_rate=16000)
    assert (column(data, "x").tolist(), labels(data)) == ([[0.25] * 80], ["NA"])


def test_audio_with_its_channels_last_is_not_averaged_over_time(tmp_path):
    cell = {"array": [[0.5, 0.0]] * 80, "sampling_rate": 16000}
    path = write_parquet(tmp_path / "d.parquet", {"audio": [cell]})
    with pytest.raises(QtoolError, match="one list for each channel"):
        column(opened(path, [spec("x", "n", "s")], sample_rate=16000), "x")


def test_a_pointer_in_place_of_the_file(tmp_path):
    with pytest.raises(QtoolError, match="git lfs pull"):
        opened(written(tmp_path / "d.parquet", "version 1\noid sha256:00\n"), ROWS)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "d.parquet", {"x": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for inputs in (ROWS, [spec("x", "n", 3, 8, 8)]):
        with pytest.raises(QtoolError, match=r"needs pyarrow.*\[parquet\]"):
            opened(path, inputs)
