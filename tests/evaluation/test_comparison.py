import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

from qtool.data.options import DataOptions
from qtool.data.sources import open_dataset
from qtool.data.subsets import spread
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.options import EvalOptions
from qtool.graph.load import load_model
from tests.evaluation import kit
from tests.evaluation.kit import Echo, noisy, score


def embedder(folder, samples=60):
    vectors = np.random.default_rng(0).standard_normal((samples, 16))
    scores = np.repeat(np.linspace(0.1, 4.9, samples // 2), 2)
    return Echo(folder, vectors, noisy(vectors, 0.3), scores, output="embedding")


def language_model(folder, samples=12):
    feeds = kit.text_feeds([5, 8] * (samples // 2), 8)
    logits = np.random.default_rng(0).standard_normal((samples, 8, 50))
    return Echo(folder, logits, noisy(logits, 0.2), feeds["input_ids"], feeds=feeds)


def labelled_detector(folder, samples=20):
    objects = [[(i % 3, 2, 2, 12 + i % 5, 14, 0.3 + i % 7 / 10)] for i in range(samples)]
    head = kit.yolo_head(objects)
    after = head * np.random.default_rng(0).uniform(0.7, 1.1, head.shape)
    return kit.detector(folder, head, after, np.array(objects)[:, :, :5])


def segmenter(folder, samples=10):
    logits = np.random.default_rng(0).standard_normal((samples, 3, 4, 4))
    return Echo(folder, logits, noisy(logits, 0.3), noisy(logits, 1, seed=5).argmax(1))


TASKS = [kit.classifier, embedder, language_model, labelled_detector, segmenter]


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    return round(value, 7) if isinstance(value, float) else value


@pytest.mark.parametrize("make", TASKS)
def test_shards_sent_between_processes_merge_into_the_whole(tmp_path, make):
    echo = make(tmp_path)
    comparison = echo.comparison()
    shards = [range(first, len(comparison.dataset), 3) for first in (2, 0, 1)]
    merged, *others = (
        pickle.loads(pickle.dumps(comparison.tally({"echo": echo.run}, shard=s))) for s in shards
    )
    for other in others:
        merged.merge(other)
    whole = score(comparison, echo.run)
    assert whole.metrics
    assert rounded(merged.scores(0.95)["echo"].model_dump()) == rounded(whole.model_dump())


@pytest.mark.parametrize("make", TASKS)
def test_the_batch_size_changes_nothing(tmp_path, make):
    echo = make(tmp_path)
    assert echo.scores(batch_size=1) == echo.scores(batch_size=7)


@pytest.mark.parametrize("make", [kit.classifier, language_model, labelled_detector, segmenter])
def test_the_state_does_not_grow_with_the_samples(tmp_path, make):
    def state_size(samples):
        echo = make(tmp_path, samples)
        return len(pickle.dumps(echo.comparison().tally({"echo": echo.run})))

    assert state_size(300) < 1.03 * state_size(30)


def test_kept_float_outputs_are_computed_once(tmp_path):
    echo = kit.classifier(tmp_path, 40)
    comparison = echo.comparison(keep=True)
    first = score(comparison, echo.run)
    comparison.run_float = None
    assert score(comparison, echo.run) == first


def test_a_range_that_spans_the_call_is_judged_in_large_batches_unless_told(tmp_path):
    echo = kit.classifier(tmp_path, 128)

    def sizes(**options):
        seen = set()

        def run(feeds):
            seen.add(len(feeds["after"]))
            return echo.run(feeds)

        score(echo.comparison(**options), run, dynamic=True)
        return seen

    assert (sizes(), sizes(batch_size=4)) == ({64}, {4})


@pytest.mark.parametrize("shape", [[1, 6], [2, -1]], ids=["only one sample", "no batch axis"])
def test_a_model_that_does_not_batch_runs_one_sample_at_a_time(tmp_path, shape):
    x = np.random.default_rng(0).standard_normal((5, 6)).astype(np.float32)
    nodes = [helper.make_node("Reshape", ["x", "shape"], ["y"])]
    path = kit.save_model(tmp_path / "m.onnx", nodes, {"x": x}, {"y": x}, {"shape": shape})
    model = load_model(path)
    comparison = Comparison(model, open_dataset({"x": x}, model.inputs))
    assert comparison.batch_size(dynamic=False) == 1
    assert comparison.tally({"float": comparison.run_float}).by_runtime["float"].samples == 5


def test_the_repeats_that_fill_a_fixed_batch_are_not_counted(tmp_path):
    echo = kit.with_flips(tmp_path, 10, broke=1)
    open_batch = echo.scores()
    model = onnx.load(echo.float_path)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 4
    onnx.save(model, echo.float_path)
    assert echo.scores() == open_batch


def test_a_whole_call_beside_a_cache_is_one_sample(tmp_path):
    logits = np.random.default_rng(0).standard_normal((2, 3, 50)).astype(np.float32)
    feeds = kit.text_feeds([7, 6], 7)
    feeds["input_ids"] = feeds["input_ids"][:, 4:]
    after = 1.1 * logits
    after[1, 2] = 1000
    echo = Echo(tmp_path, logits, after, feeds=feeds)
    (tmp_path / "calls").mkdir()
    for index in range(3):
        np.savez(tmp_path / "calls" / f"{index}.npz", **echo.data)
    model = load_model(echo.float_path)
    dataset = open_dataset(tmp_path / "calls", model.inputs, DataOptions(feeds=True))
    comparison = Comparison(model, dataset, EvalOptions(metric="perplexity"))
    tally = comparison.tally({"echo": echo.run}).by_runtime["echo"]
    scores = tally.scores(0.95)
    assert (tally.samples, scores.outputs["out"].sqnr_db) == pytest.approx((3, 20), abs=1e-3)
    assert 1 < scores.metrics["perplexity"].quantized < 1000


def test_changed_samples_are_counted_and_the_broken_come_first(tmp_path):
    changes = kit.with_flips(tmp_path, 400, broke=3, fixed=30).scores().changes
    assert (changes.total, changes.broke, changes.fixed, len(changes.listed)) == (33, 3, 30, 20)
    first = changes.listed[0]
    assert (first.position, first.effect) == (397, "broke")
    assert (first.label, first.float, first.quantized) == ("1", "1", "0")


def test_a_spread_subset_keeps_pairs_and_reaches_the_end(tmp_path):
    subset = spread(embedder(tmp_path).comparison().dataset, 10)
    labels = next(subset.batches(10)).labels
    assert len(subset) == 10
    assert (labels[::2] == labels[1::2]).all()
    assert labels[-1] > 3.5
