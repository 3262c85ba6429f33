import csv
import json
import pickle

import numpy as np
import pytest

from qtool.errors import QtoolError
from tests.data.helpers import labels, written
from tests.folders import answerer, data_for, reranker, write_json, write_lines, write_parquet

POSITIVES, NEGATIVES = ["it's, w1", 'a "w2" }'], ["[w3]", "array(['w4'], dtype=object)"]
SQUAD = {"text": ["w1", "it's"], "answer_start": [0, 3]}


def write_csv(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def as_passages(texts):
    return [{"docid": 1, "text": text} for text in texts]


@pytest.mark.parametrize(
    "printed",
    [
        json.dumps,
        repr,
        lambda x: str(np.array(x, object)),
        lambda x: repr(as_passages(x)),
        lambda x: str(np.array(as_passages(x))),
    ],
    ids=["json", "python", "numpy", "passages", "numpy passages"],
)
def test_lists_of_documents_in_a_csv_file(tmp_path, printed):
    row = "w0", printed(POSITIVES), printed(NEGATIVES)
    path = write_csv(tmp_path / "d.csv", ("query", "positive", "negative"), row)
    data = pickle.loads(pickle.dumps(data_for(reranker(tmp_path / "m", {}), path)))
    assert [data.show(i).texts for i in range(4)] == [("w0", x) for x in POSITIVES + NEGATIVES]
    assert labels(data) == [1, 1, 0, 0]


def test_numbered_negatives_and_a_subset_of_whole_queries(tmp_path):
    columns = {name: ["w1"] * 10 for name in ("anchor", "positive", "negative_1", "negative_2")}
    path = write_parquet(tmp_path / "d.parquet", columns)
    assert labels(data_for(reranker(tmp_path / "m", {}), path, samples=7)) == [1, 0, 0] * 2


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("query pos neg", ("w0", "['it's', 'w1']", "w2"), "line 2, column 'pos' looks like a list"),
        ("query pos neg", ("w0", "[\u2019a\u2019]", "w2"), "looks like a list"),
        ("query pos neg", ("w0", "[]", ""), "line 2 has no documents"),
        ("positive negative", ("['w0']", "['w1']"), "Cannot tell which columns"),
    ],
)
def test_rankings_that_cannot_be_read(tmp_path, header, row, message):
    with pytest.raises(QtoolError, match=message):
        data_for(reranker(tmp_path / "m", {}), write_csv(tmp_path / "d.csv", header.split(), row))


def answers_in(folder, path):
    data = data_for(answerer(folder / "m", {}, {}), path)
    return [detail.answers for batch in data.batches(2) for detail in batch.details]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (SQUAD, ("w1", "it's")),
        (as_passages(SQUAD["text"]), ("w1", "it's")),
        (SQUAD["text"], ("w1", "it's")),
        (
            {key: np.array(x, object if key == "text" else "i4") for key, x in SQUAD.items()},
            ("w1", "it's"),
        ),
        ("w1", ("w1",)),
        ("[1]", ("[1]",)),
        (1455, ("1455",)),
        ({"text": [], "answer_start": []}, ()),
    ],
)
def test_the_forms_of_an_answer(tmp_path, cell, expected):
    row = {"question": "w0", "context": "w1 it's", "answers": cell}
    assert answers_in(tmp_path, write_csv(tmp_path / "d.csv", row, row.values())) == [expected]
    stored = write_parquet(tmp_path / "d.parquet", {key: [x] for key, x in row.items()})
    assert answers_in(tmp_path, stored) == [expected]


def test_squad_own_file(tmp_path):
    asked = [{"question": "w0", "answers": x} for x in (as_passages(["w1"]), [])]
    document = {"version": "v2.0", "data": [{"paragraphs": [{"context": "w1", "qas": asked}]}]}
    for indent in (None, 1):
        path = written(tmp_path / "d.json", json.dumps(document, indent=indent))
        assert answers_in(tmp_path, path) == [("w1",), ()]
    with pytest.raises(QtoolError, match="not laid out as SQuAD is"):
        answers_in(tmp_path, write_json(tmp_path / "d.json", {"data": [{"paragraphs": [{}]}]}))


def test_answers_without_their_text_are_refused(tmp_path):
    row = {"question": "w0", "context": "w1", "answers": {"answer_start": [0]}}
    with pytest.raises(QtoolError, match="line 1, column 'answers': cannot read the answers"):
        answers_in(tmp_path, write_lines(tmp_path / "d.jsonl", [row]))
