import numpy as np
import pytest
from sklearn.metrics import jaccard_score

from tests.folders import Pair, save


def maps(folder, before, after):
    text = """(float[n, 1, 16, 16] a, float[n, 1, 16, 16] b) => (float[n, 1, 16, 16] map) {
        map = Sigmoid(%s)
    }"""
    models = (save(folder / f"{name}.onnx", text % name) for name in "ab")
    return Pair(*models, {"a": before, "b": after})


def test_overlap_is_the_jaccard_index_of_what_is_marked(tmp_path):
    rng = np.random.default_rng(0)
    before = rng.normal(-1.5, 1, (6, 1, 16, 16))
    after = before + rng.normal(0, 0.3, before.shape)
    pair = maps(tmp_path, before, after)
    expected = pytest.approx(jaccard_score(before.ravel() > 0, after.ravel() > 0))
    assert pair.values() == {"mask_overlap": (1, expected)}
    assert pair.scores().outputs["map"].agreement == expected
    pair.check_shards_merge()


def test_the_background_earns_no_agreement(tmp_path):
    empty = np.full((4, 1, 16, 16), -4.0)
    marked = empty.copy()
    marked[..., :2, :2] = 4
    assert maps(tmp_path, marked, empty).scores().outputs["map"].agreement == 0
