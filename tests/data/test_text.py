import json
import pickle

import pytest
from tokenizers import BertWordPieceTokenizer

from qtool.data.options import DataOptions
from qtool.data.sources import open_dataset
from qtool.errors import QtoolError
from tests.data.helpers import column, labels, names, opened, scores, spec, written

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "good", "bad", "film", '"', ",", ";"]
INPUTS = [
    spec(name, "n", "tokens", dtype="int64")
    for name in ("input_ids", "attention_mask", "token_type_ids")
]


@pytest.fixture
def read(tmp_path):
    vocabulary = written(tmp_path / "model" / "vocab.txt", "\n".join(WORDS))
    tokenizer = tmp_path / "model" / "tokenizer.json"
    BertWordPieceTokenizer(str(vocabulary)).save(str(tokenizer))

    def read(name, text, outputs=(), inputs=INPUTS, **options):
        options = {"tokenizer": tokenizer} | options
        return opened(written(tmp_path / name, text), inputs, outputs, **options)

    return read


def texts(data):
    return [" ".join(WORDS[i] for i in row if i > 4) for row in column(data, "input_ids")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.tsv", 'sentence\tlabel\n"good, film\t1\nbad"\t0\n'),
        ("d.tsv", 'label\tsentence\n1\t"good, film\n0\tbad"\n'),
        ("d.tsv", 'sentence\tlabel\n"""good, film"\t1\n"bad"""\t0\n'),
        ("d.tsv", 'sentence\tlabel\n"""good,\nfilm"\t1\n"bad"""\t0\n'),
        ("d.csv", 'Reviews\n\nidx,Text,Label\n0,"""good, film",1\n1,"bad""",0\n'),
        ("d.csv", '\ufeffcomment;label\r\n"""good, film";1\r\n"bad""";0\r\n'),
        ("d.jsonl", '{"text": "\\"good, film", "label": 1}\n\n{"label": 0, "text": "bad\\""}'),
        ("d.json", '[{"text": "\\"good, film", "label": 1}, {"label": 0, "text": "bad\\""}]'),
    ],
)
def test_quotes_survive_every_way_of_saving(read, name, text):
    data = read(name, text)
    assert texts(data) == ['" good , film', 'bad "']
    assert labels(data) == [1, 0]


def test_one_column_keeps_its_punctuation(read):
    assert texts(read("d.csv", "text\ngood; film\nbad; film\n")) == ["good ; film", "bad ; film"]


def test_lines_are_padded_to_the_longest_whatever_the_batch(read):
    data = pickle.loads(pickle.dumps(read("d.txt", "good\n\nbad bad film\n")))
    first = next(data.batches(1))
    assert first.feeds["input_ids"].tolist() == [[1, 5, 2, 3, 3]]
    assert first.feeds["attention_mask"].tolist() == first.token_mask.tolist() == [[1, 1, 1, 0, 0]]
    assert names(data) == ["line 1", "line 3"]


def test_max_length_keeps_the_closing_token(read):
    assert column(read("d.txt", "bad bad film", max_length=3), "input_ids").tolist() == [[1, 6, 2]]


def test_a_model_without_a_mask_gets_no_padding(read):
    data = read("d.txt", "good\nbad\nbad film\n", inputs=INPUTS[:1])
    assert [batch.feeds["input_ids"].shape for batch in data.batches(8)] == [(2, 3), (1, 4)]


def test_a_language_models_labels_are_its_tokens(read):
    data = read("d.txt", "good film", [spec("logits", "n", "tokens", len(WORDS))])
    assert labels(data) == [[1, 5, 7, 2]]


PAIRS = "sentence1;sentence2;score\ngood;film;2,5\nbad;good;4\n"


def test_a_classifier_reads_a_pair_as_one_sample(read):
    data = read("d.csv", PAIRS, scores(1))
    assert column(data, "token_type_ids").tolist() == [[0, 0, 0, 1, 1]] * 2
    assert labels(data) == [2.5, 4]


def test_an_embedder_reads_a_pair_as_two_samples(read):
    data = read("d.csv", PAIRS, [spec("hidden", "n", "tokens", 384)])
    assert (texts(data), labels(data)) == (["good", "film", "bad", "good"], [2.5, 2.5, 4, 4])
    one_pair = read("d.csv", PAIRS, pairs="separate", samples=2)
    assert texts(one_pair) in (["good", "film"], ["bad", "good"])


def test_a_hugging_face_folder_gives_vocabulary_and_classes(read, tmp_path):
    folder = tmp_path / "model"
    (folder / "tokenizer.json").unlink()
    written(folder / "tokenizer_config.json", '{"do_lower_case": true}')
    written(folder / "config.json", json.dumps({"id2label": {0: "POSITIVE", 1: "NEGATIVE"}}))
    data = read("d.csv", "text,label\nBAD,negative\ngood,Positive\n", scores(2), tokenizer=folder)
    assert (texts(data), labels(data)) == (["bad", "good"], [1, 0])


def test_calibration_needs_no_class_order(read, tmp_path):
    with pytest.raises(QtoolError, match="--classes"):
        read("d.csv", "text,label\nbad,negative\n", scores(2))
    options = DataOptions(tokenizer=tmp_path / "model")
    assert texts(open_dataset(tmp_path / "d.csv", INPUTS, options, with_labels=False)) == ["bad"]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("d.csv", "text,label\ngood,1\n", {"tokenizer": None}, "needs --tokenizer"),
        ("d.csv", "text,label\ngood, film,1\n", {}, "line 2 has 3 fields"),
        ("d.csv", "text,label\n,1\n", {}, "line 2.*text is missing"),
        ("d.csv", "good,1\nbad,0\n", {}, "no header.*--columns"),
        ("d.csv", "sentence1,score\ngood,1\n", {}, "--columns"),
        ("d.csv", "text,label\ngood,1\n", {"columns": ["txt"]}, "Did you mean 'text'"),
        ("d.csv", PAIRS, {}, "--pairs"),
        ("d.jsonl", '{"text": "good"}\n{"text": \n', {}, "line 2 is not valid JSON"),
        ("d.txt", "good", {"max_length": 2}, "no room"),
    ],
)
def test_doubtful_text_is_refused_with_the_cause(read, name, text, options, message):
    with pytest.raises(QtoolError, match=message):
        read(name, text, **options)


@pytest.mark.parametrize("word", ["review", "Text", "label"])
def test_a_text_that_is_a_column_name_does_not_become_the_header(read, word):
    rows = f"good,1\nbad,0\n{word},1\nfilm,0\n"
    assert len(read("d.csv", "comment,stars\n" + rows, columns=["1"])) == 4
    assert len(read("d.csv", rows, columns=["1"])) == 4
    unlabelled = f"comment,stars\n{word},\n{rows}"
    assert len(read("d.csv", unlabelled, columns=["1"], header=True, no_labels=True)) == 5


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("good; film; bad,1\nbad; film,0\n", {}),
        ("good; film,1\nbad; film,0\n", {}),
        ("comment,stars\ngood; film,1\nbad; film,0\n", {}),
        ("good; film\nbad; film\n", {"separator": "comma", "header": False}),
    ],
)
def test_semicolons_inside_texts_separate_nothing(read, text, options):
    assert texts(read("d.csv", text, columns=["1"], **options))[1] == "bad ; film"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.csv", "good; film\nbad; film\n", "--separator semicolon or --separator comma"),
        ("d.csv", "comment\ngood\nbad\n", "--header or --no-header"),
        ("d.jsonl", '{"text": ["good", "film"]}', "lists or objects"),
    ],
)
def test_text_with_two_readings_is_refused(read, name, text, message):
    with pytest.raises(QtoolError, match=message):
        read(name, text, columns=["1"])


def test_files_lists_the_tokenizer_and_its_settings(read, tmp_path):
    beside = [
        written(tmp_path / "model" / n, "{}") for n in ("tokenizer_config.json", "config.json")
    ]
    data = read("d.txt", "good")
    own = (tmp_path / "model" / name for name in ("tokenizer.json", "vocab.txt"))
    assert set(data.files) == {tmp_path / "d.txt", *own, *beside}
