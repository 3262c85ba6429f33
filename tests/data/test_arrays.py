import pickle
import random
import threading
import tracemalloc

import numpy as np
import onnx
import pytest

from qtool.data import limits
from qtool.errors import QtoolError
from tests.data.helpers import column, labels, names, opened, spec, written

X = np.arange(40, dtype=np.float32).reshape(10, 4)
INPUTS = [spec("x", "n", 4)]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [X, X.astype(">f8"), np.asfortranarray(X)])
def test_reads_rows_and_labels_in_the_models_types(tmp_path, save, stored):
    extra = np.array([{}], object)
    save(tmp_path / "d.npz", x=stored, labels=np.arange(10, dtype=np.int32), extra=extra)
    data = opened(tmp_path / "d.npz", INPUTS)
    np.testing.assert_array_equal(column(data, "x"), X, strict=True)
    assert [batch.count for batch in data.batches(4)] == [4, 4, 2]
    part = pickle.loads(pickle.dumps(data.subset([1, 2, 7, 9]).subset([0, 1, 3])))
    np.testing.assert_array_equal(column(part, "x"), X[[1, 2, 9]])
    assert (labels(part), names(part)) == ([1, 2, 9], ["1", "2", "9"])


def test_every_container_gives_one_fingerprint(tmp_path):
    np.save(tmp_path / "d.npy", X)
    np.savez(tmp_path / "d.npz", X.astype(np.float64))
    sources = [tmp_path / "d.npy", tmp_path / "d.npz", X, {"x": X}, [{"x": row} for row in X]]
    prints = {opened(source, INPUTS).fingerprint() for source in sources}
    assert len(prints) == 1
    assert opened(X + 1, INPUTS).fingerprint() not in prints
    assert opened({"x": X, "labels": np.arange(10)}, INPUTS).fingerprint() not in prints


def test_a_fixed_batch_is_filled_with_unnamed_repeats():
    inputs = [spec("ids", 4, 2, dtype="int64"), spec("attention_mask", 4, 2, dtype="int64")]
    arrays = {
        "ids": np.arange(12).reshape(6, 2),
        "attention_mask": [[1, 0]] * 6,
        "labels": range(6),
    }
    last = list(opened(arrays, inputs).batches(100))[-1]
    assert last.feeds["ids"][:, 0].tolist() == [8, 10, 8, 10]
    assert (last.names, last.labels.tolist()) == (("4", "5"), [4, 5])
    assert last.token_mask.tolist() == [[True, False]] * 2


def test_samples_is_seeded_and_keeps_pairs_together():
    first, again, other = (names(opened(X, INPUTS, samples=4, seed=s)) for s in (0, 0, 1))
    assert first == again == sorted(first) != other
    paired = opened({"x": X, "labels": np.arange(5.0).repeat(2)}, INPUTS, samples=4)
    a, b, c, d = labels(paired)
    assert a == b != c == d


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"xx": X}, "no array for the model's input 'x'.*Did you mean 'xx'"),
        ({"x": X[:, :3]}, r"shape \[10, 3\].*float32\[n, 4\]"),
        ({"x": X[0]}, r"shape \[4\]"),
        ({"x": np.float32(1)}, "--feeds"),
        ({"x": X.astype(np.uint8)}, "uint8.*float32"),
        ({"x": X.astype(object)}, "never unpickles"),
        ({"x": X[:0]}, "no samples"),
        ({"x": np.where(X == 21, np.nan, X)}, "NaN.*sample 5"),
        ({"x": np.full((2, 4), 1e300)}, "too large for float32"),
        ({"x": X, "labels": np.arange(9)}, "'x' has 10, 'labels' has 9"),
        ({"x": X, "labels": np.full(10, np.nan)}, "labels.*NaN"),
    ],
)
def test_bad_arrays_name_their_fault(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(QtoolError, match=message):
        column(opened(tmp_path / "d.npz", INPUTS), "x")


def test_image_options_do_not_go_unused_in_silence(tmp_path, caplog):
    np.save(tmp_path / "d.npy", X)
    opened(tmp_path / "d.npy", INPUTS, preset="imagenet")
    assert "no preprocessing is applied" in caplog.text
    with pytest.raises(QtoolError, match="--labels is for folders"):
        opened(tmp_path / "d.npy", INPUTS, labels="labels.csv")


def test_integers_are_narrowed_only_when_they_fit():
    inputs = [spec("x", "n", dtype="int32")]
    assert column(opened(np.array([7]), inputs), "x").dtype == np.int32
    with pytest.raises(QtoolError, match="int32 cannot hold"):
        column(opened(np.array([1 << 40]), inputs), "x")


def test_an_additive_mask_may_hold_minus_infinity():
    assert column(opened(np.array([[0, -np.inf]]), [spec("mask", "n", 2)]), "mask")[0, 1] == -np.inf


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_or_read_right(tmp_path, save):
    save(tmp_path / "d.npz", x=X)
    content, rng, refused = (tmp_path / "d.npz").read_bytes(), random.Random(0), 0
    for _ in range(200):
        at = rng.randrange(len(content))
        rest = bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
        path = written(tmp_path / "bad.npz", content[:at] + rng.choice([b"", rest, rest]))
        try:
            np.testing.assert_array_equal(column(opened(path, INPUTS), "x"), X)
        except QtoolError:
            refused += 1
    assert refused > 100


def test_archive_expansion_is_limited(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "d.npz", x=np.zeros((100_000, 4), np.float32))
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    with pytest.raises(QtoolError, match="200 times its size"):
        opened(tmp_path / "d.npz", INPUTS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_never_held_whole(tmp_path, save):
    save(tmp_path / "d.npz", x=np.ones((256, 1 << 14), np.float32))
    data = opened(tmp_path / "d.npz", [spec("x", "n", 1 << 14)])
    tracemalloc.start()
    count = sum(batch.count for part in (data, data.subset([250])) for batch in part.batches(2))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 257
    assert peak < 4 << 20


def test_the_next_batch_is_read_while_the_caller_works():
    second_asked = threading.Event()

    class Items:
        def __iter__(self):
            yield X[:2]
            second_asked.set()
            yield X[2:4]

    data = opened(Items(), INPUTS)
    second_asked.clear()
    batches = data.batches(2)
    next(batches)
    assert second_asked.wait(10)


def test_a_folder_joins_equal_shapes_in_natural_order(tmp_path):
    np.savez(tmp_path / "1.npz", x=X[:2], labels=[0, 1])
    np.savez(tmp_path / "2.npz", x=X[2], labels=2)
    np.savez(tmp_path / "3.npz", x=X[3:6], labels=[3, 4, 5])
    np.savez(tmp_path / "10.npz", x=X[6:8, :2], labels=[6, 7])
    written(tmp_path / "._1.npz", "stray")
    data = opened(tmp_path, [spec("x", "n", "width")])
    assert [batch.feeds["x"].shape for batch in data.batches(4)] == [(4, 4), (2, 4), (2, 2)]
    assert labels(data, 4) == list(range(8))
    assert names(data.subset([1, 2, 7])) == ["1.npz:1", "2.npz", "10.npz:1"]


def test_a_folder_may_hold_one_file_for_each_input(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "labels.npy", np.arange(10))
    assert labels(opened(tmp_path, INPUTS)) == list(range(10))


STATEFUL = [spec("step", dtype="int64"), spec("cache", 2, "past")]


def test_feeds_are_never_sliced(tmp_path):
    for step in range(3):
        np.savez(tmp_path / f"{step}.npz", step=np.int32(step), cache=np.ones((2, step)))
    calls = list(opened(tmp_path, STATEFUL, feeds=True).batches(8))
    assert [(c.names, c.whole_call, c.feeds["cache"].shape) for c in calls] == [
        ((f"{step}.npz",), True, (2, step)) for step in range(3)
    ]
    np.testing.assert_array_equal(calls[2].feeds["step"], np.int64(2), strict=True)
    with pytest.raises(QtoolError, match="--feeds"):
        opened(tmp_path, STATEFUL)


@pytest.mark.parametrize("named", [True, False])
def test_onnx_test_data_sets(tmp_path, named):
    tensors = [("step", np.array(5)), ("cache", X[:2])]
    for number in (10, 2):
        for position, (name, array) in enumerate(tensors[::-1] if named else tensors):
            proto = onnx.numpy_helper.from_array(array, name if named else None)
            path = tmp_path / f"test_data_set_{number}" / f"input_{position}.pb"
            written(path, proto.SerializeToString())
    data = opened(tmp_path, STATEFUL)
    assert names(data) == ["test_data_set_2", "test_data_set_10"]
    assert next(data.batches(4)).feeds["step"] == 5
    path.write_bytes(b"\xff\xff")
    with pytest.raises(QtoolError, match="not a valid ONNX tensor"):
        names(data)


LOADERS = """
import sys
import numpy as np

def samples(path):
    for i in range(int(path.read_text())):
        yield {"x": np.full(4, i, float), "labels": i}

def batches(path):
    return [(np.repeat([[i], [i + 1.0]], 4, 1), [i, i + 1]) for i in (0, 2, 4)]

def exits(path):
    yield np.zeros(4)
    sys.exit(1)
"""


@pytest.mark.parametrize("function", ["samples", "batches"])
def test_a_loader_gives_samples_or_batches(tmp_path, function):
    loader = f"{written(tmp_path / 'mine.py', LOADERS)}:{function}"
    data = opened(written(tmp_path / "count", "6"), INPUTS, loader=loader)
    assert column(data, "x")[:, 0].tolist() == labels(data) == [0, 1, 2, 3, 4, 5]
    assert labels(pickle.loads(pickle.dumps(data.subset([1, 4])))) == [1, 4]


@pytest.mark.parametrize(
    ("function", "message"), [("exits", "failed with SystemExit"), ("sample", "mean 'samples'")]
)
def test_a_loaders_fault_is_bad_input(tmp_path, function, message):
    with pytest.raises(QtoolError, match=message):
        opened(tmp_path, INPUTS, loader=f"{written(tmp_path / 'mine.py', LOADERS)}:{function}")


def test_a_loaders_files_are_its_source_and_its_folder(tmp_path):
    source = written(tmp_path / "mine.py", LOADERS)
    assert opened(tmp_path, INPUTS, loader=f"{source}:batches").files == (tmp_path, source)


def test_a_bug_of_ours_is_not_blamed_on_the_archive(tmp_path, monkeypatch):
    np.savez(tmp_path / "d.npz", x=X)
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", None)
    with pytest.raises(TypeError):
        column(opened(tmp_path / "d.npz", INPUTS), "x")
