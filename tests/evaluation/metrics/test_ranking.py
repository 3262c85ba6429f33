from itertools import permutations

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

from tests.folders import Pair, embedder, reranker, write_lines

DOCUMENTS = [f"w{index}" for index in range(10, 60)]


@pytest.fixture
def ranked(tmp_path):
    """The models, and each model's scores, which have many ties."""
    rng = np.random.default_rng(0)
    before = rng.integers(6, size=len(DOCUMENTS))
    tables = [
        dict(zip(DOCUMENTS, x, strict=True)) for x in (before, before + rng.integers(3, size=50))
    ]
    return [reranker(tmp_path / str(n), table) for n, table in enumerate(tables)], tables


def queries(count, size, relevant):
    rng = np.random.default_rng(1)
    drawn = (rng.choice(DOCUMENTS, size, replace=False).tolist() for _ in range(count))
    return [
        {"query": f"w{number}", "positive": texts[:relevant], "negative": texts[relevant:]}
        for number, texts in enumerate(drawn)
    ]


def scores_in(rows, table):
    return np.array([[table[text] for text in x["positive"] + x["negative"]] for x in rows])


def test_ndcg_and_rank_correlation_match_their_libraries(tmp_path, ranked):
    (models, tables), rows = ranked, queries(8, 14, 3)
    pair = Pair(*models, write_lines(tmp_path / "d.jsonl", rows))
    found, scores = pair.values(), [scores_in(rows, table) for table in tables]
    truth = np.tile(np.arange(14) < 3, (8, 1))
    assert list(found) == ["ndcg", "mrr", "rank_correlation"]
    assert found["ndcg"] == pytest.approx([ndcg_score(truth, x, k=10) for x in scores])
    expected = spearmanr(*(x.ravel() for x in scores)).statistic
    assert found["rank_correlation"] == pytest.approx((1, expected))
    assert pair.scores().changes.answers == 8
    pair.check_shards_merge()


@pytest.mark.parametrize("depth", [2, 10])
def test_mrr_is_the_mean_over_every_order_of_the_ties(tmp_path, ranked, depth):
    (models, tables), rows = ranked, queries(6, 5, 2)

    def by_lot(scores):
        orders = (sorted(order, key=lambda i: -scores[i]) for order in permutations(range(5)))
        places = np.array([1 + min(order.index(0), order.index(1)) for order in orders])
        return np.mean((places <= depth) / places)

    found = Pair(*models, write_lines(tmp_path / "d.jsonl", rows), metric=[f"mrr{depth}"]).values()
    expected = [np.mean(list(map(by_lot, scores_in(rows, table)))) for table in tables]
    assert found[f"mrr{depth}"] == pytest.approx(expected)


def test_rows_that_repeat_a_query_are_ranked_by_their_grades(tmp_path, ranked):
    (models, tables), grades = ranked, np.random.default_rng(2).integers(4, size=(5, 10))
    rows = [
        {"query": f"w{index % 5}", "passage": text, "score": int(grades[index % 5, index // 5])}
        for index, text in enumerate(DOCUMENTS)
    ]
    pair = Pair(*models, write_lines(tmp_path / "d.jsonl", rows))
    scores = [np.reshape(list(table.values()), (10, 5)).T for table in tables]
    assert pair.values()["ndcg"] == pytest.approx([ndcg_score(grades, x) for x in scores])
    pair.check_shards_merge()


def test_scored_pairs_get_spearman_and_not_mae(tmp_path, ranked):
    (models, tables), truth = ranked, np.random.default_rng(3).integers(9, size=50) / 2
    rows = [
        {"sentence1": "w0", "sentence2": text, "score": score}
        for text, score in zip(DOCUMENTS, truth, strict=True)
    ]
    found = Pair(*models, write_lines(tmp_path / "d.jsonl", rows)).values()
    assert list(found) == ["spearman", "rank_correlation"]
    expected = [spearmanr(truth, list(table.values())).statistic for table in tables]
    assert found["spearman"] == pytest.approx(expected)


def test_equal_scores_do_not_win_by_the_order_of_the_file(tmp_path):
    models = reranker(tmp_path / "a", {"w10": 1}), reranker(tmp_path / "b", {})
    rows = [{"query": "w0", "positive": ["w10"], "negative": ["w11"]}] * 4
    found = Pair(*models, write_lines(tmp_path / "d.jsonl", rows)).values()
    assert (found["mrr"], found["rank_correlation"]) == ((1, 0.75), (1, 0))


def test_an_embedder_ranks_by_the_cosine_with_the_query(tmp_path):
    rows = [{"query": x, "positive": [x], "negative": ["w0", "w1"]} for x in DOCUMENTS[:5]]
    models = embedder(tmp_path / "a"), embedder(tmp_path / "b", seed=1)
    pair = Pair(*models, write_lines(tmp_path / "d.jsonl", rows))
    assert (len(pair.data), pair.values()["ndcg"]) == (20, (1, 1))
    pair.check_shards_merge()
