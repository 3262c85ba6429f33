import numpy as np
import pytest
from onnx import helper

from qtool import QtoolError
from qtool.data.sources import open_dataset
from qtool.evaluation.comparison import Comparison
from qtool.evaluation.options import EvalOptions
from qtool.graph.load import load_model
from tests.evaluation.kit import Echo, classifier, noisy, save_model, score, text_feeds

RNG = np.random.default_rng(0)


def test_perplexity_predicts_the_next_real_token(tmp_path):
    feeds = text_feeds([5, 8, 2], 8)
    before = 3 * RNG.standard_normal((3, 8, 50))
    after = noisy(before, 1)
    scores = Echo(tmp_path, before, after, feeds["input_ids"], feeds=feeds).scores()

    real, targets = feeds["attention_mask"][:, 1:] == 1, feeds["input_ids"][:, 1:]
    for logits, side in ((before, "float"), (after, "quantized")):
        chances = np.exp(logits[:, :-1][real])
        chances /= chances.sum(1, keepdims=True)
        expected = np.exp(-np.log(chances[np.arange(12), targets[real]]).mean())
        assert getattr(scores.metrics["perplexity"], side) == pytest.approx(expected, rel=1e-5)
        accuracy = np.mean(chances.argmax(1) == targets[real])
        assert getattr(scores.metrics["token_accuracy"], side) == accuracy
    perplexity = scores.metrics["perplexity"]
    assert perplexity.drop == perplexity.quantized - perplexity.float


@pytest.mark.parametrize(("shift", "task"), [(1, "language modelling"), (0, None)])
def test_unlabelled_logits_over_the_vocabulary_are_causal_unless_they_repeat(tmp_path, shift, task):
    table = RNG.standard_normal((50, 32)).astype(np.float32)
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["vectors"]),
        helper.make_node("MatMul", ["vectors", "head"], ["logits"]),
    ]
    feeds, logits = text_feeds([6, 6], 6), np.zeros((2, 6, 50), np.float32)
    weights = {"table": table, "head": np.roll(table, shift, 0).T}
    model = load_model(save_model(tmp_path / "m.onnx", nodes, feeds, {"logits": logits}, weights))
    comparison = Comparison(model, open_dataset(feeds, model.inputs))
    assert score(comparison, comparison.run_float).task == task


def test_mae_and_rmse(tmp_path):
    labels = np.array([1.5, 2.5, 4.0])
    scores = Echo(tmp_path, labels[:, None] + 1, [[1.5], [5.5], [0.0]], labels).scores()
    mae, rmse = scores.metrics["mae"], scores.metrics["rmse"]
    assert (mae.float, mae.quantized, mae.drop) == pytest.approx((1, 7 / 3, 4 / 3))
    assert rmse.quantized == pytest.approx(np.sqrt(25 / 3))
    assert scores.outputs["out"].agreement is None


@pytest.mark.parametrize("pooling", ["mean", "cls", "last", "max"])
def test_embeddings_are_pooled_over_real_tokens(tmp_path, pooling):
    lengths = RNG.integers(1, 7, 40)
    before = RNG.standard_normal((40, 6, 8))
    after, gold = noisy(before, 0.4), np.arange(20) // 2 / 2
    feeds, name = text_feeds(lengths, 6), "last_hidden_state"
    scores = Echo(tmp_path, before, after, gold.repeat(2), output=name, feeds=feeds).scores(
        pooling=pooling
    )

    def units(states):
        pool = {"mean": lambda s: s.mean(0), "max": lambda s: s.max(0), "cls": lambda s: s[0]}
        pool = pool.get(pooling, lambda s: s[-1])
        vectors = np.array([pool(state[:n]) for state, n in zip(states, lengths, strict=True)])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    a, b = units(before), units(after)
    tied_ranks = np.arange(20) // 2
    spearman = np.corrcoef((b[::2] * b[1::2]).sum(1).argsort().argsort(), tied_ranks)[0, 1]
    nearest = [np.argsort(-v @ v.T)[:, 1:11] for v in (a, b)]
    recall = np.mean([len(set(x) & set(y)) / 10 for x, y in zip(*nearest, strict=True)])
    found = {name: metric.quantized for name, metric in scores.metrics.items()}
    cosine = (a * b).sum(1).mean()
    assert found == pytest.approx(
        {"spearman": spearman, "embedding_cosine": cosine, "neighbour_recall": recall}
    )
    assert scores.primary_metric == "spearman"
    assert scores.outputs[name].agreement == pytest.approx(cosine)


def test_neighbour_recall_keeps_a_bounded_subset(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.evaluation.metrics.embeddings.MAX_NEIGHBOUR_SAMPLES", 16)
    before = RNG.standard_normal((64, 8))
    after = np.where(np.arange(64)[:, None] % 4 == 0, before, RNG.standard_normal((64, 8)))
    scores = Echo(tmp_path, before, after, output="embedding").scores()
    assert scores.metrics["neighbour_recall"].quantized == 1


def test_a_users_metric_is_averaged_in_its_own_direction(tmp_path):
    hook = tmp_path / "mine.py"
    hook.write_text(
        "def misses(outputs, labels, inputs):\n"
        "    assert inputs['before'].shape == (1, 10)\n"
        "    return outputs['out'].argmax(1) != labels\n"
        "misses.higher_is_better = False\n"
    )
    scores = classifier(tmp_path).scores(metric=[f"{hook}:misses", "top1"])
    misses, top1 = scores.metrics["misses"], scores.metrics["top1"]
    assert (misses.float, misses.drop) == pytest.approx((1 - top1.float, top1.drop))
    assert scores.primary_metric == "misses"


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("perplexty", "Did you mean 'perplexity'"),
        ("perplexity", r"needs logits of shape \[samples, tokens"),
        ("map", "needs a YOLO head"),
        ("spearman", "needs pairs"),
        ("mae", "one number in the labels for each of the 10"),
        (lambda outputs, labels: "good", "returned a str"),
        (lambda outputs, labels: outputs["nothing"], "failed with KeyError"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused_before_the_run(tmp_path, metric, message):
    with pytest.raises(QtoolError, match=message):
        classifier(tmp_path).comparison(metric=metric)


def test_the_output_that_fits_the_labels_is_read(tmp_path):
    x = np.eye(4, dtype=np.float32)
    nodes = [
        helper.make_node("Neg", ["x"], ["features"]),
        helper.make_node("Relu", ["x"], ["logits"]),
    ]
    model = load_model(
        save_model(tmp_path / "m.onnx", nodes, {"x": x}, {"features": x, "logits": x})
    )
    dataset = open_dataset({"x": x, "labels": np.arange(4)}, model.inputs)

    def top1(**options):
        comparison = Comparison(model, dataset, EvalOptions(**options))
        return score(comparison, comparison.run_float).metrics["top1"].float

    assert (top1(), top1(metric="top1"), top1(metric="top1", metric_output="features")) == (1, 1, 0)


def test_scores_of_pairs_are_found_even_if_nearly_all_are_equal(tmp_path):
    vectors, scores = np.random.default_rng(0).standard_normal((96, 8)), np.zeros(48)
    scores[[1, 2]] = 0.4, 0.8
    found = Echo(tmp_path, vectors, vectors, scores.repeat(2), output="embedding").scores()
    assert found.primary_metric == "spearman"
