"""Text for a language model: running text in windows, and conversations through a template."""

import csv
import io
import json

import numpy as np
import pytest

from qtool.api.data import open_data_for
from qtool.data.options import DataOptions
from qtool.data.texts import windows
from qtool.errors import QtoolError
from qtool.evaluation.options import EvalOptions
from qtool.generation.model import open_model
from tests.data.helpers import written
from tests.folders import write_json, write_lines, write_parquet
from tests.generation.models import TEMPLATE, WORDS, llama

ASKED, ANSWERED = {"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}
CHAT = "<s> <user> w1 w2 </s> <assistant> w3 </s>"


@pytest.fixture
def model(tmp_path):
    return llama(tmp_path / "model")


def read(model, source, **options):
    data = open_data_for(open_model(model), source, DataOptions(**options), EvalOptions(threads=1))
    rows = (row for batch in data.batches(4) for row in batch.feeds["input_ids"])
    return [" ".join(WORDS[token] for token in row) for row in rows]


def words(start, end, between=" "):
    return between.join(f"w{i}" for i in range(start, end))


def as_csv(path, *rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return written(path, text.getvalue())


@pytest.mark.parametrize("between", [" ", "\n", "\r\n\r\n"])
def test_windows_run_across_lines_and_each_starts_as_a_text_does(model, tmp_path, between):
    source = written(tmp_path / "d.txt", words(0, 70, between).encode())
    assert read(model, source) == [f"<s> {words(0, 31)}", f"<s> {words(31, 62)}"]
    assert read(model, source, max_length=36) == [f"<s> {words(0, 35)}", f"<s> {words(35, 70)}"]


def test_a_text_shorter_than_a_window_is_kept(model, tmp_path):
    assert read(model, written(tmp_path / "d.txt", "w1 w2 w3")) == ["<s> w1 w2 w3"]


def test_a_tables_rows_are_joined(model, tmp_path):
    source = write_lines(tmp_path / "d.jsonl", [{"text": x} for x in ("w1 w2", "", "w3 w4 w5")])
    assert read(model, source, max_length=3) == ["<s> w1 w2", "<s> w3 w4"]


def test_a_long_corpus_is_sampled_and_not_read_to_its_end(model, tmp_path, monkeypatch):
    source = written(tmp_path / "d.txt", words(0, 150, "\n"))
    assert len(read(model, source, max_length=2)) == windows.USUAL_WINDOWS
    assert len(read(model, source, max_length=2, samples=100)) == 100
    monkeypatch.setattr(windows, "_CHUNK_CHARACTERS", 30)
    monkeypatch.setattr(windows, "MOST_TOKENS", 20)
    assert read(model, source, max_length=11) == [f"<s> {words(0, 10)}", f"<s> {words(10, 20)}"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWERED]},
        {"conversations": [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]},
        {"messages": [ASKED | {"role": " User"}, ANSWERED | {"role": "ASSISTANT"}]},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"prompt": "w1 w2", "response": "w3"},
        {"instruction": "w1", "input": "w2", "output": "w3"},
        {"instruction": "w1 w2", "input": "", "output": "w3"},
    ],
)
def test_each_layout_of_a_chat_goes_through_the_template(model, tmp_path, row):
    cells = [x if isinstance(x, str) else json.dumps(x) for x in row.values()]
    sources = (
        write_lines(tmp_path / "d.jsonl", [row, row]),
        write_parquet(tmp_path / "d.parquet", {name: [x, x] for name, x in row.items()}),
        as_csv(tmp_path / "d.csv", row, cells, cells),
    )
    assert [read(model, source) for source in sources] == [[CHAT, CHAT]] * 3


def test_a_csv_may_hold_a_chat_as_pandas_prints_it(model, tmp_path):
    cells = str([ASKED, ANSWERED]), str(np.array([ASKED, ANSWERED]))
    assert (
        read(model, as_csv(tmp_path / "d.csv", ["id", "messages"], *enumerate(cells))) == [CHAT] * 2
    )


def test_a_prompt_in_brackets_is_text(model, tmp_path):
    source = as_csv(tmp_path / "d.csv", ["prompt", "response"], ["[ w1 ]", "[ 1 ]"])
    expected = "<s> <user> <unk> w1 <unk> </s> <assistant> <unk> <unk> <unk> </s>"
    assert read(model, source) == [expected]


def test_a_question_asks_for_an_answer_and_a_long_chat_goes_on(model, tmp_path):
    source = write_lines(tmp_path / "d.jsonl", [{"messages": [ASKED]}] * 2)
    assert read(model, source, max_length=4) == ["<s> <user> w1 w2", "</s> <assistant>"] * 2


def test_columns_chooses_between_plain_text_and_a_chat(model, tmp_path):
    source = write_lines(tmp_path / "d.jsonl", [{"talk": [ASKED, ANSWERED], "note": "w7 w8"}])
    assert read(model, source, columns=("talk",)) == [CHAT]
    assert read(model, source, columns=("note",)) == ["<s> w7 w8"]


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE,
        [{"name": "tools", "template": "w9"}, {"name": "default", "template": TEMPLATE}],
        TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
    ],
)
def test_the_template_may_be_in_the_tokenizers_config(model, tmp_path, template):
    (model / "chat_template.jinja").unlink()
    config = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    write_json(model / "tokenizer_config.json", config)
    source = write_lines(tmp_path / "d.jsonl", [{"messages": [ASKED, ANSWERED]}])
    assert read(model, source) == [CHAT]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, [ASKED], "has no chat template"),
        ("{% for %}", [ASKED], "template is damaged"),
        ("{{ raise_exception('roles must alternate') }}", [ASKED], "line 1.*roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", [ASKED], "line 1.*refuses"),
        (TEMPLATE, [{"content": "w1"}], "line 1.*cannot read the conversation"),
        (TEMPLATE, [ASKED | {"role": None}], "line 1.*cannot read the conversation"),
        (TEMPLATE, [ASKED | {"role": ""}], "line 1.*cannot read the conversation"),
        (TEMPLATE, ["w1"], "line 1.*cannot read the conversation"),
    ],
)
def test_a_fault_is_named(model, tmp_path, template, messages, message):
    (model / "chat_template.jinja").unlink()
    if template:
        written(model / "chat_template.jinja", template)
    with pytest.raises(QtoolError, match=message):
        read(model, write_lines(tmp_path / "d.jsonl", [{"messages": messages}]))
